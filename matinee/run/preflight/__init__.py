"""Resolve, check and size a job before its workers start."""
