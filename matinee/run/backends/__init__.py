"""Where a run's workers and its store execute: in this process, on a local Ray, or on a cluster."""
