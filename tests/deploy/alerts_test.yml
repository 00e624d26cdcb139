rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'paramd_serving{instance="a"}', values: 1 1 0x10 }
      - { series: 'paramd_serving{instance="b"}', values: 0x12 }
      - { series: 'paramd_role{instance="b",role="standby"}', values: 1x12 }
      - { series: 'paramd_snapshot_timestamp_seconds{paramd_job="busy"}', values: 60x120 }
      - { series: 'paramd_snapshot_timestamp_seconds{paramd_job="idle"}', values: 60x120 }
      - { series: 'paramd_pushes_total{paramd_job="busy"}', values: 0+10x120 }
      - { series: 'paramd_pushes_total{paramd_job="idle"}', values: 5x120 }
    alert_rule_test:
      - { eval_time: 4m, alertname: ParamdShardDown, exp_alerts: [] }
      - eval_time: 8m
        alertname: ParamdShardDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a is not serving, so training waits." }
      - eval_time: 100m
        alertname: ParamdSnapshotOld
        exp_alerts:
          - exp_labels: { severity: warning, paramd_job: busy }
            exp_annotations: { summary: "Job busy trains, and has no snapshot from the last hour." }
  - interval: 1m
    input_series:
      - { series: 'paramd_problem{instance="a",kind="disk"}', values: 0 1x10 }
      - { series: 'paramd_problem{instance="a",kind="backup"}', values: 0 1x10 }
      - { series: 'paramd_problem{instance="a",kind="etcd"}', values: 0 1 1 0x8 }
    alert_rule_test:
      - eval_time: 3m
        alertname: ParamdStateAtRisk
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, kind: disk }
            exp_annotations: { summary: "a has a problem of the kind disk. `paramctl status` says why." }
      - { eval_time: 3m, alertname: ParamdProblem, exp_alerts: [] }
      - eval_time: 8m
        alertname: ParamdProblem
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, kind: backup }
            exp_annotations: { summary: "a has a problem of the kind backup. `paramctl status` says why." }
