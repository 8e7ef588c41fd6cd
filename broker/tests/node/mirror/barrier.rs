//! Readers that come from the source while the copy is behind it.

use ferry_wire::{Now, topic_name};
use kafka_protocol::ResponseError::{LeaderNotAvailable, OffsetNotAvailable, OffsetOutOfRange};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{ListOffsetsRequest, OffsetForLeaderEpochRequest};

use super::old_source::{Log, OldSource};
use super::*;
use crate::maintenance::aged;

const LATEST: i64 = -1;

/// As a consumer asks about "t". An error is its code.
impl Client {
    async fn offset_at(&self, timestamp: i64, version: i16) -> Result<i64, i16> {
        let partition = ListOffsetsPartition::default().with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default().with_name(topic_name("t"));
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        let answer = self.send(&request, version).await.topics.remove(0).partitions.remove(0);
        if answer.error_code == 0 { Ok(answer.offset) } else { Err(answer.error_code) }
    }

    async fn end_of_epoch_0(&self) -> Result<i64, i16> {
        let topic = OffsetForLeaderTopic::default()
            .with_topic(topic_name("t"))
            .with_partitions(vec![OffsetForLeaderPartition::default().with_leader_epoch(0)]);
        let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        let answer = self.send(&request, 3).await.topics.remove(0).partitions.remove(0);
        if answer.error_code == 0 { Ok(answer.end_offset) } else { Err(answer.error_code) }
    }

    async fn poll(&self, offset: i64, max_wait_ms: i32) -> Result<Vec<String>, i16> {
        let request = fetch_request("t", &[(0, offset)]).with_min_bytes(1);
        let mut response = self.send(&request.with_max_wait_ms(max_wait_ms), 11).await;
        let answer = response.responses.remove(0).partitions.remove(0);
        if answer.error_code != 0 {
            return Err(answer.error_code);
        }
        Ok(values(&answer.records.unwrap_or_default()))
    }

    async fn own_end(&self) -> i64 {
        let name = [TopicPartition::new("t", 0)];
        self.cluster.list_offsets(&name, OffsetSpec::Latest).await.all().unwrap()[&name[0]].0
    }
}

#[tokio::test]
async fn no_reader_of_a_chain_is_told_that_the_log_ends_where_a_copy_does() {
    let (source, first, second) = tokio::join!(TestNode::start(), destination(), destination());
    source.create_topic("t", 1, &[]).await;
    source.put("t", aged(2), "k", Some("a")).await;
    first.mirror(&source.address, "t", &[]).await;
    second.mirror(&first.address, "t", &[]).await;
    second.copied_up_to("t", 1).await;
    first.pause().await;
    assert_eq!(first.offset_at(LATEST, 7).await, Ok(1), "a pause alone holds nobody up");
    let recently = Now::read().wall.0 - 60_000;
    for value in ["b", "c"] {
        source.write("t", 0, &[value]).await;
    }

    for copy in [&first, &second] {
        assert_eq!(copy.poll(3, 10).await, Ok(vec![]));
        assert_eq!(copy.poll(4, 10).await, Err(OffsetOutOfRange.code()));
        assert_eq!(copy.offset_at(LATEST, 7).await, Err(OffsetNotAvailable.code()));
        assert_eq!(copy.end_of_epoch_0().await, Ok(3));
        assert_eq!((copy.own_end().await, copy.offset_at(0, 7).await), (1, Ok(0)));
    }
    assert_eq!(first.offset_at(recently, 4).await, Err(LeaderNotAvailable.code()));

    let (poller, asker) =
        tokio::join!(Client::connect(&first.address), Client::connect(&second.address));
    let resume = first.cluster.steer_mirror("m", SteerAction::Resume, None);
    let latest = eventually("an answer", async || asker.offset_at(LATEST, 7).await.ok());
    let (polled, latest, _) = tokio::join!(poller.poll(2, 60_000), latest, resume);
    assert_eq!((polled, latest), (Ok(vec!["c".into()]), 3));
    assert_eq!(second.offset_at(recently, 4).await, Ok(1));

    first.stop("t").await;
    source.write("t", 0, &["late"]).await;
    assert_eq!(first.poll(4, 10).await, Err(OffsetOutOfRange.code()));
    assert_eq!(first.offset_at(LATEST, 7).await, Ok(3));
}

#[tokio::test]
async fn without_the_source_no_position_is_given_up_and_the_copy_stays_readable() {
    let stored = finish(aged(0).leader_epoch(ferry_wire::LeaderEpoch(0)), &["a"]);
    let (source, mirror) = tokio::join!(OldSource::start(Log::of([stored.into()])), destination());
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    source.change(|script| script.down = true);

    assert_eq!(mirror.offset_at(LATEST, 7).await, Err(OffsetNotAvailable.code()));
    assert_eq!((mirror.own_end().await, mirror.poll(0, 10).await), (1, Ok(vec!["a".into()])));
    let given_up = async || mirror.offset_at(LATEST, 7).await.ok();
    assert_eq!(eventually("the source is taken for lost", given_up).await, 1);
    assert_eq!(mirror.poll(9, 10).await, Ok(vec![]));
    assert_eq!(mirror.end_of_epoch_0().await, Err(LeaderNotAvailable.code()));
}
