"""Collect a run's metrics, and show them."""
