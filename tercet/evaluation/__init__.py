"""Held-out measures, their intervals, and the report of a run."""
