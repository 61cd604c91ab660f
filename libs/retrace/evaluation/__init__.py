"""Closed-loop evaluation: trials, their metrics, and the report."""
