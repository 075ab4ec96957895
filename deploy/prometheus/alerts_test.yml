# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: a stalled run alerts; one that learns, warms up briefly or has ended does not
    interval: 30s
    input_series:
      - { series: 'matinee_updates_total{run="stalled"}', values: 0+100x10 1000x30 } # stalls at minute 5
      - { series: 'matinee_updates_total{run="learning"}', values: 0+100x40 }
      - { series: 'matinee_updates_total{run="warming"}', values: 0x8 0+100x32 }
      - { series: 'matinee_updates_total{run="ended"}', values: 0+100x10 1000x12 stale }
    alert_rule_test:
      - { eval_time: 6m, alertname: MatineeNoUpdates }
      - { eval_time: 11m, alertname: MatineeNoUpdates }
      - eval_time: 12m30s
        alertname: MatineeNoUpdates
        exp_alerts:
          - exp_labels: { run: stalled, severity: critical }
            exp_annotations:
              summary: stalled has made no update for 5 minutes.
              description: Read the run's log. If no steps arrive either, it has no actors or cannot reach Redis.

  - name: repeated restarts alert; one lost node with eight actors does not
    interval: 10s
    input_series:
      - { series: 'matinee_actor_restarts_total{run="crashing"}', values: 0x8 1x17 2x17 3x140 } # 1:30, 4:30, 7:30
      - { series: 'matinee_actor_restarts_total{run="preempted"}', values: 0x8 8x180 }
    alert_rule_test:
      - { eval_time: 7m, alertname: MatineeActorsRestarting }
      - eval_time: 9m
        alertname: MatineeActorsRestarting
        exp_alerts:
          - exp_labels: { run: crashing, severity: warning }
            exp_annotations:
              summary: crashing restarted actors in 3 of the last 15 minutes.
              description: The run's log gives each cause. Look for a crashing environment or nodes short of memory.
      - { eval_time: 20m, alertname: MatineeActorsRestarting }

  - name: Redis alerts above nine tenths of its limit, and not where the limit is unknown
    interval: 1m
    input_series:
      - { series: 'matinee_redis_memory_bytes{run="full"}', values: 800 890 950x5 }
      - { series: 'matinee_redis_memory_limit_bytes{run="full"}', values: 1000x7 }
      - { series: 'matinee_redis_memory_bytes{run="unknown"}', values: 950x7 }
      - { series: 'matinee_redis_memory_limit_bytes{run="unknown"}', values: 0x7 }
    alert_rule_test:
      - { eval_time: 2m30s, alertname: MatineeRedisNearLimit }
      - eval_time: 4m
        alertname: MatineeRedisNearLimit
        exp_alerts:
          - exp_labels: { run: full, severity: warning }
            exp_annotations:
              summary: Redis of full is at 95% of its memory limit.
              description: Give Redis more memory, or resume with a smaller --capacity.

  - name: a checkpoint older than half an hour alerts
    interval: 1m
    input_series:
      - { series: 'matinee_checkpoint_age_seconds{run="unsaved"}', values: 0+60x40 }
      - { series: 'matinee_checkpoint_age_seconds{run="saved"}', values: 0+60x19 0+60x20 }
    alert_rule_test:
      - { eval_time: 30m, alertname: MatineeCheckpointOld }
      - eval_time: 33m
        alertname: MatineeCheckpointOld
        exp_alerts:
          - exp_labels: { run: unsaved, severity: warning }
            exp_annotations:
              summary: unsaved has saved no checkpoint for 30 minutes.
              description: Check the free space in the run directory, and --checkpoint-seconds.
