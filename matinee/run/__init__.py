"""Runs: the driver, the three modes, and the run directory."""
