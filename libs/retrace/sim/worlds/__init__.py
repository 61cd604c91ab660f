"""Generated worlds: the same seed always gives the same furnished building."""
