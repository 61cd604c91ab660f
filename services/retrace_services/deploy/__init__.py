"""Putting Retrace on a Jetson through its Docker engine, and copying back what it has made.

This package needs only the base install and the `deploy` extra.
"""
