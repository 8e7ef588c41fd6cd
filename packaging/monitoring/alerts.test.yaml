# Run with: promtool test rules alerts.test.yaml
# Each case lists every alert that fires, so it also shows that the others stay quiet.
rule_files: [alerts.yaml]
tests:
  - name: a sound cluster
    interval: 1m
    input_series:
      - { series: 'up{job="ferry", instance="a"}', values: 1x20 }
      - { series: 'up{job="other", instance="b"}', values: 0x20 }
      - { series: 'ferry_active_controller{job="ferry", instance="a"}', values: 1x20 }
      - { series: 'ferry_fenced_brokers{job="ferry", instance="a"}', values: 0x20 }
      - { series: 'ferry_leaderless_partitions{job="ferry", instance="a"}', values: 0x20 }
      - { series: 'ferry_mirror_state{mirror="m", state="MIRRORING"}', values: 1x20 }
      - { series: 'ferry_mirror_lag_records{mirror="m"}', values: 0x20 }
      - { series: 'ferry_mirror_sync_age_seconds{mirror="m"}', values: 30x20 }
    promql_expr_test:
      - expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples: []

  - name: every node is down
    interval: 1m
    input_series:
      - { series: 'up{job="ferry", instance="a"}', values: 1 1 0x18 }
      - { series: 'up{job="ferry", instance="b"}', values: 1 1 0x18 }
      - { series: 'ferry_active_controller{job="ferry", instance="a"}', values: 1 1 stale }
      - { series: 'ferry_active_controller{job="ferry", instance="b"}', values: 0 0 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="FerryNoController"}', value: 1 }
          - { labels: '{alertname="FerryNodeDown"}', value: 2 }

  - name: no node was ever up
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="FerryNoController"}', value: 1 }

  - name: a broker has left service discovery, with the only copy of a partition
    interval: 1m
    input_series:
      - { series: ferry_active_controller, values: 1x20 }
      - { series: ferry_fenced_brokers, values: 0 1x19 }
      - { series: ferry_leaderless_partitions, values: 0 1x19 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="FerryBrokerFenced"}', value: 1 }
          - { labels: '{alertname="FerryLeaderlessPartitions"}', value: 1 }

  - name: mirrors whose lag and sync age are absent
    interval: 1m
    input_series:
      - { series: ferry_active_controller, values: 1x20 }
      - { series: 'ferry_mirror_state{mirror="m", topic="a", state="MIRRORING"}', values: 1x20 }
      - { series: 'ferry_mirror_state{mirror="m", topic="b", state="STOPPING"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="FerryMirrorBlind"}', value: 1 }
          - { labels: '{alertname="FerryMirrorNeverSynced"}', value: 1 }
          - { labels: '{alertname="FerryMirrorStuck"}', value: 1 }

  - name: connections and their memory run out
    interval: 1m
    input_series:
      - { series: ferry_active_controller, values: 1x20 }
      - { series: 'ferry_refused_connections_total{limit="ulimit -n"}', values: 0x18 350 350 }
      - { series: 'ferry_refused_connections_total{limit="max.connections"}', values: 0x20 }
      - { series: ferry_network_memory_waiters, values: 3x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="FerryConnectionsRefused"}', value: 1 }
          - { labels: '{alertname="FerryNetworkMemoryShort"}', value: 1 }

  - name: a node waits for the disk of its metadata log
    interval: 1m
    input_series:
      - { series: 'up{job="ferry", instance="a"}', values: 1x20 }
      - { series: 'up{job="ferry", instance="b"}', values: 1x20 }
      - { series: 'ferry_active_controller{job="ferry", instance="a"}', values: 0 0 stale }
      - { series: 'ferry_active_controller{job="ferry", instance="b"}', values: 1x20 }
      - { series: 'ferry_offline_log_dirs{job="ferry", instance="a"}', values: 0 0 1x18 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="FerryLogDirOffline"}', value: 1 }
          - { labels: '{alertname="FerryNodeDown"}', value: 1 }

  - name: one replica is mended, and another has no sound copy
    interval: 1m
    input_series:
      - { series: ferry_active_controller, values: 1x20 }
      - { series: ferry_offline_log_dirs, values: 0x20 }
      - { series: ferry_repaired_partitions_total, values: 0 0 1x18 }
      - { series: ferry_damaged_partitions, values: 0 2 1x18 }
      - { series: ferry_partitions_beyond_repair, values: 0 1x19 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="FerryRecordsLost"}', value: 1 }
          - { labels: '{alertname="FerryReplicaDamaged"}', value: 1 }
          - { labels: '{alertname="FerryReplicaRepaired"}', value: 1 }

  - name: a wave fails, another waits, the source dies, and then status ends
    interval: 1m
    input_series:
      - { series: 'ferry_active_controller{job="ferry", instance="a"}', values: 1x70 }
      - { series: 'migrate_stale{name="m"}', values: 0x50 stale }
      - { series: 'migrate_health{name="m"}', values: 0x10 2x39 stale }
      - { series: 'migrate_cluster_up{name="m", side="source"}', values: 1x30 0x19 stale }
      - { series: 'migrate_cluster_up{name="m", side="destination"}', values: 1x50 stale }
      - { series: 'migrate_wave_health{name="m", wave="a"}', values: 0x10 2x39 stale }
      - { series: 'migrate_wave_health{name="m", wave="b"}', values: 0x30 2x19 stale }
      - { series: 'migrate_wave_awaiting_approval{name="m", wave="b"}', values: 0x10 1x19 0x19 stale }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="MigrateWaveCritical"}', value: 1 }
          - { labels: '{alertname="MigrateAwaitsApproval"}', value: 1 }
      - expr: *firing
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="MigrateCritical"}', value: 1 }]
      - expr: *firing
        eval_time: 60m
        exp_samples: [{ labels: '{alertname="MigrateStatusStale"}', value: 1 }]
