"""Evaluation of a policy, during a run and after it."""
