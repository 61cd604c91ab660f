"""The store that services share, and the model versions kept in it."""
