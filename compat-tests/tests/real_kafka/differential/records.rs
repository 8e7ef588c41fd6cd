//! Writing and reading records.

use anyhow::Result;
use ferry_wire::batch::{Compression, mirror_pid_reset};
use ferry_wire::{Offset, ProducerEpoch, ProducerId, Timestamp, topic_name};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::*;

use super::probe::{Probe, at, list_offsets, one, produce};

pub async fn writes(probe: &mut Probe) -> Result<()> {
    probe.topic("w", &[("retention.ms", "-1"), ("max.message.bytes", "500")]).await?;
    probe.topic("compacted", &[("cleanup.policy", "compact")]).await?;
    probe.topic("stamped", &[("message.timestamp.type", "LogAppendTime")]).await?;
    let mut damaged = one(at(1));
    damaged[65] ^= 1;
    let numbered =
        |epoch, sequence| one(at(1).producer(ProducerId(7), ProducerEpoch(epoch), sequence));
    for (label, request, version) in [
        ("a record", produce("w", one(at(1))), 9),
        ("to a missing topic", produce("missing", one(at(1))), 9),
        ("with acks=2", produce("w", one(at(1))).with_acks(2), 9),
        ("a bad checksum", produce("w", damaged), 9),
        ("half a batch", produce("w", one(at(1))[..65].to_vec()), 9),
        ("no batch", produce("w", Vec::new()), 9),
        ("an empty batch", produce("w", at(1).finish()), 9),
        ("two batches", produce("w", one(at(1)).repeat(2)), 9),
        ("a base offset", produce("w", one(at(1).base_offset(Offset(5)))), 9),
        ("a control batch", produce("w", mirror_pid_reset(Timestamp(1))), 9),
        ("a large batch", produce("w", at(1).push(None, Some(&[0; 600])).finish()), 9),
        ("from the future", produce("w", one(at(i64::MAX / 2))), 9),
        ("zstd in version 6", produce("w", one(at(1).compression(Compression::Zstd))), 6),
        (
            "no key to a compacted topic",
            produce("compacted", at(1).push(None, Some(b"v")).finish()),
            9,
        ),
        ("to a topic that stamps", produce("stamped", one(at(1))), 9),
        ("to an unknown id", produce("", one(at(1))), 13),
        ("a first sequence", produce("w", numbered(1, 0)), 9),
        ("it again", produce("w", numbered(1, 0)), 9),
        ("past a gap", produce("w", numbered(1, 5)), 9),
        ("in an old epoch", produce("w", numbered(0, 1)), 9),
        ("in a new epoch from 3", produce("w", numbered(2, 3)), 9),
        ("in a new epoch from 0", produce("w", numbered(2, 0)), 9),
    ] {
        let mut request = request;
        request.topic_data[0].topic_id = uuid::Uuid::from_u128(404);
        let mut answer = probe
            .connection
            .send_at(&request, version)
            .await?
            .responses
            .remove(0)
            .partition_responses
            .remove(0);
        if answer.error_code != 0 {
            // Kafka fills this in for some refusals, and no client reads it then.
            answer.log_start_offset = -1;
        }
        probe.note(&format!("write {label}"), &answer);
    }
    Ok(())
}

pub async fn reads(probe: &mut Probe) -> Result<()> {
    let id = probe.topic("r", &[("retention.ms", "-1")]).await?;
    for time in [100, 300, 200] {
        probe.ask("write a record to read", &produce("r", one(at(time))), 9).await?;
    }
    let fetch = |partition: FetchPartition| {
        let topic = FetchTopic::default().with_topic(topic_name("r")).with_topic_id(id);
        FetchRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
    };
    let from = |offset| {
        FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
    };
    for version in [4, 11, 12, 17] {
        for (label, request) in [
            ("all", fetch(from(0))),
            ("committed", fetch(from(1)).with_isolation_level(1)),
            ("one byte", fetch(from(1).with_partition_max_bytes(1))),
            ("at the end", fetch(from(3))),
            ("committed at the end", fetch(from(3)).with_isolation_level(1)),
            ("past the end", fetch(from(4))),
            ("before the start", fetch(from(-5))),
            ("a missing partition", fetch(from(0).with_partition(9))),
            ("in a later epoch", fetch(from(0).with_current_leader_epoch(5))),
        ] {
            probe.ask(&format!("fetch v{version} {label}"), &request, version).await?;
        }
    }
    probe.ask("fetch past an epoch's end", &fetch(from(9).with_last_fetched_epoch(0)), 12).await?;
    probe
        .ask("fetch after an unknown epoch", &fetch(from(1).with_last_fetched_epoch(4)), 12)
        .await?;
    let session =
        probe.ask("open a session", &fetch(from(3)).with_session_epoch(0), 12).await?.session_id;
    for (id, epoch) in [(session, 1), (session, 7), (session, -1), (session, 2)] {
        let request = FetchRequest::default().with_session_id(id).with_session_epoch(epoch);
        probe.ask(&format!("fetch in a session at epoch {epoch}"), &request, 12).await?;
    }

    for (version, timestamp) in [1, 7, 10]
        .into_iter()
        .flat_map(|version| [-9, -5, -4, -3, -2, -1, 0, 150, 301].map(|at| (version, at)))
    {
        probe
            .ask(
                &format!("list v{version} offsets at {timestamp}"),
                &list_offsets("r", 0, timestamp),
                version,
            )
            .await?;
    }
    probe.ask("list a missing partition", &list_offsets("r", 9, -1), 7).await?;
    for (current, asked) in [(0, 0), (0, 1), (0, -1), (1, 0)] {
        let partition = OffsetForLeaderPartition::default()
            .with_current_leader_epoch(current)
            .with_leader_epoch(asked);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(topic_name("r"))
            .with_partitions(vec![partition]);
        let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        probe.ask(&format!("the end of epoch {asked} in epoch {current}"), &request, 4).await?;
    }
    for (topic, offset) in
        [("r", 1), ("r", 0), ("r", 9), ("r", -2), ("r", -1), ("compacted", 0), ("missing", 0)]
    {
        let partition = DeleteRecordsPartition::default().with_offset(offset);
        let asked = DeleteRecordsTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![partition]);
        let request =
            DeleteRecordsRequest::default().with_timeout_ms(60_000).with_topics(vec![asked]);
        probe.ask(&format!("delete the records of {topic} before {offset}"), &request, 2).await?;
    }
    probe.ask("list the start of an emptied log", &list_offsets("r", 0, -2), 7).await.map(drop)
}
