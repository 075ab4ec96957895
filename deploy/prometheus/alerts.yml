groups:
  - name: matinee
    rules:
      - alert: MatineeNoUpdates
        # The second clause is false as soon as a run has ended, while rate() still returns a value.
        expr: rate(matinee_updates_total[2m]) == 0 and matinee_updates_total
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} has made no update for 5 minutes."
          description: Read the run's log. If no steps arrive either, it has no actors or cannot reach Redis.

      - alert: MatineeActorsRestarting
        # One lost node restarts all its actors at once, so count the minutes that had a restart, not the restarts.
        expr: >-
          count_over_time((increase(matinee_actor_restarts_total[1m]) > 0)[15m:1m]) >= 3
          and matinee_actor_restarts_total
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} restarted actors in {{ $value }} of the last 15 minutes."
          description: The run's log gives each cause. Look for a crashing environment or nodes short of memory.

      - alert: MatineeRedisNearLimit
        expr: matinee_redis_memory_bytes / (matinee_redis_memory_limit_bytes > 0) > 0.9
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Redis of {{ $labels.run }} is at {{ $value | humanizePercentage }} of its memory limit."
          description: Give Redis more memory, or resume with a smaller --capacity.

      - alert: MatineeCheckpointOld
        expr: matinee_checkpoint_age_seconds > 1800
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} has saved no checkpoint for 30 minutes."
          description: Check the free space in the run directory, and --checkpoint-seconds.
