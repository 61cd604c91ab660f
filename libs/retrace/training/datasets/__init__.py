"""Recorded drives in the GNM layout: reading and checking them, and making them."""
