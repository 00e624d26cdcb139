groups:
  - name: paramd
    rules:
      - alert: ParamdShardDown
        expr: up{job="paramd"} == 0 or paramd_serving == 0 unless on (instance) paramd_role{role!="primary"}
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not serving, so training waits."
      - alert: ParamdStandbyMissing
        expr: max(paramd_unprotected_shards) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} shards have no standby that can take over."
      - alert: ParamdEtcdAway
        expr: paramd_etcd_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use etcd, so no fault can be mended."
      - alert: ParamdStateAtRisk
        expr: paramd_problem{kind=~"disk|stop_room|standby"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has a problem of the kind {{ $labels.kind }}. `paramctl status` says why."
      - alert: ParamdProblem
        expr: paramd_problem{kind!~"disk|stop_room|standby"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a problem of the kind {{ $labels.kind }}. `paramctl status` says why."
      - alert: ParamdDataLost
        expr: paramd_lost_tensors > 0
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.paramd_job }} has lost tensors. Restore, assign or remove them."
      - alert: ParamdPushesLost
        expr: max by (paramd_job) (paramd_loss_timestamp_seconds > 0) > time() - 3600
        labels: { severity: warning }
        annotations:
          summary: "A shard has crashed, and job {{ $labels.paramd_job }} has lost its latest pushes there."
      - alert: ParamdSnapshotsFailing
        expr: increase(paramd_snapshot_failures_total[15m]) > 1
        labels: { severity: warning }
        annotations:
          summary: Automatic snapshots fail. `paramctl status` says why.
      - alert: ParamdSnapshotOld
        expr: >-
          time() - max by (paramd_job) (paramd_snapshot_timestamp_seconds) > 3600
          and sum by (paramd_job) (rate(paramd_pushes_total[5m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.paramd_job }} trains, and has no snapshot from the last hour."
      - alert: ParamdMemoryNearlyFull
        expr: paramd_memory_bytes / paramd_memory_limit_bytes > 0.9 or paramd_job_memory_bytes / paramd_job_quota_bytes > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} will soon leave new rows out."
      - alert: ParamdRowsSkipped
        expr: increase(paramd_skipped_rows_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.paramd_job }} is out of memory on {{ $labels.instance }}, and new ids are not trained."
      - alert: ParamdTrainersWaiting
        expr: max by (paramd_job) (paramd_longest_wait_seconds) > 60
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.paramd_job }} waits for a trainer. `paramctl status` says which."
      - alert: ParamdCallersRefused
        expr: rate(paramd_refusals_total{cause=~"connections|unauthenticated|permission_denied"}[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing callers: {{ $labels.cause }}."
