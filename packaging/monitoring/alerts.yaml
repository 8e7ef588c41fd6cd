# Prometheus rules for one Ferry cluster. A node that is down has no series, so a rule must not
# count on them. alerts.test.yaml has the cases, for `promtool test rules`.
groups:
  - name: ferry
    rules:
      - alert: FerryNoController
        expr: '(sum(ferry_active_controller) or vector(0)) != 1'
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The quorum has no leader, or no node answers. Start a majority of the controllers."
      - alert: FerryNodeDown
        expr: '(up unless on (job, instance) ferry_active_controller) and on (job, instance) last_over_time(ferry_active_controller[7d])'
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The node is down or still starting, so its own alerts cannot fire. Read its log."
      - alert: FerryBrokerFenced
        expr: 'max(ferry_fenced_brokers) > 0'
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A broker is out of the cluster. Start it, or unregister it if it is gone for good."
      - alert: FerryLeaderlessPartitions
        expr: 'max(ferry_leaderless_partitions) > 0'
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Partitions serve nobody. kafka-topics --describe --unavailable-partitions names their brokers."
      - alert: FerryOfflinePartitions
        expr: 'ferry_offline_partitions > 0'
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A log is unusable. The broker's log names the disk error."
      - alert: FerryLogDirOffline
        expr: 'max_over_time(ferry_offline_log_dirs[2m]) > 0'
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "A disk is full, fails or hangs; the node's log says which. Mend it, and the folder comes back by itself."
      - alert: FerryRecordsLost
        expr: 'ferry_partitions_beyond_repair > 0'
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "No replica has a sound copy of some records, and consumers fail there. The node's log names them, and what to do."
      - alert: FerryReplicaDamaged
        expr: 'ferry_damaged_partitions > 0'
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A repair does not end. The node's log says what it waits for."
      - alert: FerryReplicaRepaired
        expr: 'increase(ferry_repaired_partitions_total[1h]) > 0'
        for: 0m
        labels: { severity: info }
        annotations:
          summary: "A replica was damaged, and is sound again. Check the disk, and remove the .damaged files."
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
      - alert: FerryConnectionsRefused
        expr: 'rate(ferry_refused_connections_total[5m]) > 0 or rate(ferry_evicted_connections_total[5m]) > 0'
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: "Clients find no place. Look for one that leaks connections, or raise the limit that the log names."
      - alert: FerryNetworkMemoryShort
        expr: 'ferry_network_memory_waiters > 0'
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Large requests and replies wait. The log names clients that stall; if none do, raise queued.max.request.bytes."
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
      - alert: FerryMirrorBackDiverged
        expr: 'ferry_mirror_back_diverged > 0'
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "Someone has written to the old cluster. migrate verify names the record, which the new cluster lacks."
      - alert: FerryMirrorBackFailing
        expr: 'ferry_mirror_back_failing > ferry_mirror_back_diverged'
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The old cluster is falling behind, so a rollback would take longer. kafka-cluster-mirrors --describe says why."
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
      - alert: FerryMirrorNeverSynced
        expr: 'count by (mirror) (ferry_mirror_state{state="MIRRORING"}) unless on (mirror) ferry_mirror_sync_age_seconds'
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No sync of group offsets and configs has succeeded. kafka-cluster-mirrors --describe gives the cause."
      - alert: FerryMirrorStuck
        expr: 'count by (mirror, topic) (ferry_mirror_state{state!~"MIRRORING|FAILED|PAUSED|STOPPED"})'
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A partition has been between states for ten minutes. Check its replicas and those of __mirror_state."
  # These need a scrape of `migrate status --serve`, and are silent without one.
  - name: migrate
    rules:
      - alert: MigrateStatusStale
        expr: 'migrate_stale == 1 or (last_over_time(migrate_stale[1h]) unless migrate_stale)'
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "migrate status has ended, hangs, or cannot use its playbook or journal. Open its page, or start it again."
      - alert: MigrateWaveCritical
        expr: 'migrate_wave_health == 2 and on (name) (min by (name) (migrate_cluster_up) == 1) and on (name) migrate_stale == 0'
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The wave has halted, or its copy or its fence is broken. migrate status --wave says which."
      - alert: MigrateCritical
        expr: 'migrate_health == 2 unless on (name) (migrate_stale == 1 or (migrate_wave_health == 2 and on (name) (min by (name) (migrate_cluster_up) == 1)))'
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "A cluster does not answer, or the migration is broken outside its waves. migrate status says what."
      - alert: MigrateAwaitsApproval
        expr: 'migrate_wave_awaiting_approval == 1 or migrate_awaiting_approval == 1'
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A confirm waits. migrate status shows its question, and the command that answers it."
