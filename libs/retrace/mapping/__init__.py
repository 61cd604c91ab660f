"""Mapping, exploration, and adapting a pose estimate by the consistency of its maps."""
