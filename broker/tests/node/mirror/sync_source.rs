//! The source's side of `mode=sync`, with the test in the mirror's place.

use ferry_wire::synchronous::*;
use ferry_wire::{LeaderEpoch, TopicId};
use kafka_protocol::ResponseError;

use super::*;

struct Source {
    node: TestNode,
    partition: PartitionId,
    request: AttachMirrorRequest,
}

impl Source {
    async fn start() -> Self {
        let small =
            [("offsets.topic.num.partitions", "1"), ("transaction.state.log.num.partitions", "1")];
        // Each change of the metadata is followed by a snapshot, from which a restart begins.
        let often = ("metadata.log.max.record.bytes.between.snapshots", "1");
        let node = TestNode::with(&[small[0], small[1], often]).await;
        node.create_topic("t", 1, &[]).await;
        let partition = PartitionId { topic_id: TopicId(node.topic_id("t").await), partition: 0 };
        let request = AttachMirrorRequest {
            mirror: "m".into(),
            cluster_id: "standby".into(),
            source_cluster_id: node.cluster.metadata().await.unwrap().cluster_id,
            partitions: vec![partition],
            ..Default::default()
        };
        Self { node, partition, request }
    }

    async fn attach(&self, term: i64, withdraws_through: i64) -> AttachMirrorResponse {
        let (term, withdraws_through) = (Offset(term), Offset(withdraws_through));
        self.node
            .send(&AttachMirrorRequest { term, withdraws_through, ..self.request.clone() }, 0)
            .await
    }

    /// Also returns how many records a consumer then sees.
    async fn confirm(&self, term: i64, end: i64, last_epoch: i32) -> (Confirmation, usize) {
        let log = ConfirmedLog {
            id: self.partition,
            end: Offset(end),
            last_epoch: LeaderEpoch(last_epoch),
        };
        let request = ConfirmMirrorRequest {
            cluster_id: "standby".into(),
            term: Offset(term),
            partitions: vec![log],
        };
        let confirmation = self.node.send(&request, 0).await.partitions[0].confirmation;
        (confirmation, self.node.read("t", 0, 0).await.len())
    }

    async fn append(&self, value: &str) {
        let response =
            self.node.send(&produce_request("t", 0, batch(&[value])).with_acks(1), 9).await;
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    }

    async fn is_waiting(&self) -> bool {
        self.node.cluster.awaited_mirror().await.unwrap().is_some_and(|it| it.partition_count > 0)
    }
}

#[tokio::test]
async fn only_a_confirmation_of_this_very_log_commits_also_after_a_restart() {
    use Confirmation::{Behind, CaughtUp, NotAwaited};
    let mut source = Source::start().await;
    source.append("before").await;
    assert_eq!(source.confirm(5, 1, 0).await, (NotAwaited, 1));
    source.attach(5, 0).await.status.result().unwrap();
    assert_eq!(source.confirm(5, 0, -1).await, (Behind, 1));
    source.append("old epoch").await;
    assert_eq!(source.confirm(4, 2, 0).await, (NotAwaited, 1));
    assert_eq!(source.confirm(5, 1, 0).await, (CaughtUp, 1));

    source.node = source.node.restart().await;
    source.append("new epoch").await;
    assert_eq!(source.confirm(5, 1, 0).await, (Behind, 1), "the last leader may have shown more");
    assert_eq!(source.confirm(5, 3, 77).await, (Behind, 1), "an epoch that this log never had");
    // After an unclean election, the mirror has more of the old epoch than the source.
    assert_eq!(source.confirm(5, 3, 0).await, (CaughtUp, 2));
    let metadata = source.node.cluster.metadata().await.unwrap();
    let epoch = metadata.topics["t"].partitions[0].leader_epoch.unwrap();
    assert_eq!(source.confirm(5, 3, epoch.0).await, (CaughtUp, 3));
}

#[tokio::test]
async fn a_late_call_neither_frees_the_source_nor_holds_it_again() {
    let source = Source::start().await;
    source.attach(5, 0).await;
    assert_eq!(source.attach(5, 9).await.attachment, Attachment::Attached);
    assert!(source.attach(5, 0).await.status.result().is_err() && !source.is_waiting().await);

    source.attach(10, 0).await;
    source.attach(5, 9).await;
    assert!(source.is_waiting().await);
    let other =
        AttachMirrorRequest { mirror: "other".into(), term: Offset(99), ..source.request.clone() };
    let refusal = source.node.send(&other, 0).await.status.result().unwrap_err();
    assert!(refusal.message.contains("can wait for only one"), "{refusal}");
    let withdrawal = AttachMirrorRequest { withdraws_through: Offset(99), ..other };
    source.node.send(&withdrawal, 0).await;
    let unknown = source.node.cluster.detach_mirror("other").await.unwrap_err();
    assert_eq!(unknown.kind(), Some(ResponseError::ResourceNotFound));

    assert_eq!(source.node.cluster.detach_mirror("m").await, Ok(1));
    assert_eq!(source.attach(10, 0).await.attachment, Attachment::Detached);
    assert!(!source.is_waiting().await);
}
