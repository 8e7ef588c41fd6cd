# Prometheus rules for one Ferry cluster.
groups:
  - name: ferry
    rules:
      - alert: FerryNoController
        expr: 'sum(ferry_active_controller) != 1'
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The quorum has no leader. Start a majority of the controllers."
      - alert: FerryOfflinePartitions
        expr: 'ferry_offline_partitions > 0'
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A log is unusable. The broker's log names the disk error."
      - alert: FerryStorageErrors
        expr: 'rate(ferry_refused_writes_total{error="KafkaStorageError"}[5m]) > 0'
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "Writes are refused. The disk is probably full."
      - alert: FerryUnderReplicated
        expr: 'ferry_under_replicated_partitions > 0'
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A replica is down or behind."
      - alert: FerryMirrorFailed
        expr: 'ferry_mirror_needs_operator > 0'
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "kafka-cluster-mirrors --describe --failed gives the cause and the remedy."
      - alert: FerryMirrorBehind
        expr: 'ferry_mirror_lag_seconds > 300'
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A failover now would lose more than five minutes of records."
      - alert: FerryMirrorBlind
        expr: 'ferry_mirror_state{state=~"MIRRORING|FAILED"} unless ignoring(state) ferry_mirror_lag_records'
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The source does not answer, so the lag is unknown."
      - alert: FerryMirrorSyncStale
        expr: 'ferry_mirror_sync_age_seconds > 600'
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: "Group offsets and configs have not been synced for ten minutes."
