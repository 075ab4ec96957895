"""What is made from runs: videos, exported models, reports, and sweeps of many runs."""
