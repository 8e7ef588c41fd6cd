//! Coordinators whose writes cannot commit: of groups, of transactions and of mirrors' states.

use ResponseError::{CoordinatorLoadInProgress, CoordinatorNotAvailable, UnstableOffsetCommit};
use ferry_mirror::calls::{KeyedState, ReadMirrorStatesRequest, WriteMirrorStatesRequest};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};

use super::*;
use crate::support::TestCluster;

const LEADER: usize = 0;
const FOLLOWER: usize = 1;
const CONTROLLER: usize = 2;
const INTERNAL: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__mirror_state"];
const REFUSED: Option<ResponseError> = Some(CoordinatorNotAvailable);

/// Each internal topic has one partition, which needs both brokers.
async fn start_cluster(commit_timeout_ms: &str) -> (TestCluster, Client) {
    let settings = [
        ("offsets.commit.timeout.ms", commit_timeout_ms),
        ("transaction.partition.verification.enable", "false"),
    ];
    let cluster = TestCluster::with_roles(&["broker", "broker", "controller"], &settings).await;
    for topic in INTERNAL.into_iter().chain([TOPIC]) {
        cluster
            .create_topic_on(topic, &[&[LEADER, FOLLOWER]], &[("min.insync.replicas", "2")])
            .await;
    }
    cluster.leader_of(TOPIC, 0).await;
    let client = cluster.client(LEADER).await;
    eventually("the follower copies all three", async || {
        let errors = [
            try_commit(&client, "billing", 1).await,
            error_of(client.send(&init_request("till"), 4).await.error_code),
            store_state(&client, 1).await,
        ];
        (errors == [None; 3]).then_some(())
    })
    .await;
    (cluster, client)
}

async fn wait_for_isr(cluster: &TestCluster, isr: &[usize]) {
    for topic in INTERNAL {
        cluster.wait_for(topic, 0, |now| now.isr == isr && now.leader == Some(LEADER)).await;
    }
}

async fn try_commit(client: &Client, group: &str, offset: i64) -> Option<ResponseError> {
    let response = client.send(&commit_request(group, &[0], offset), 9).await;
    error_of(response.topics[0].partitions[0].error_code)
}

fn init_request(name: &str) -> InitProducerIdRequest {
    let request = InitProducerIdRequest::default().with_transaction_timeout_ms(900_000);
    request.with_transactional_id(Some(text(name).into()))
}

async fn transactional_ids(client: &Client) -> Vec<String> {
    let listed = client.send(&ListTransactionsRequest::default(), 0).await;
    assert_eq!(listed.error_code, 0);
    listed.transaction_states.iter().map(|it| it.transactional_id.to_string()).collect()
}

/// A later run replaces an earlier one.
async fn store_state(client: &Client, run: i64) -> Option<ResponseError> {
    let mut keyed = KeyedState::default();
    keyed.state.run = ferry_wire::Offset(i64::from(i32::MAX) + run);
    let request = WriteMirrorStatesRequest { mirror: "m".into(), states: vec![keyed] };
    error_of(client.send(&request, 0).await.status.error_code)
}

async fn stored_run(client: &Client) -> i64 {
    let request = ReadMirrorStatesRequest { mirror: "m".into(), keys: vec![Default::default()] };
    client.send(&request, 0).await.states[0].state.run.0 - i64::from(i32::MAX)
}

/// A stable group of each protocol.
struct Members {
    classic: HeartbeatRequest,
    consumer: ConsumerGroupHeartbeatRequest,
}

impl Members {
    async fn join(client: &Client) -> Self {
        let classic = heartbeat_request("classic", &start_classic(client, "classic").await);
        let joined = client.send(&consumer_join_request("modern", "first"), 1).await;
        let consumer = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(id("modern"))
            .with_member_id(text("first"))
            .with_member_epoch(joined.member_epoch);
        Self { classic, consumer }
    }

    /// All that only reads gives what was committed before the trouble.
    async fn assert_reads_go_on(&self, client: &Client) {
        assert_eq!(committed(client, "billing").await, Ok(1));
        assert_eq!(loaded(client).await, ["billing", "classic", "modern"]);
        assert_eq!(client.send(&self.classic, 4).await.error_code, 0);
        let beat = client.send(&self.consumer, 1).await;
        assert_eq!((beat.error_code, beat.member_epoch), (0, self.consumer.member_epoch));
        let describe = DescribeGroupsRequest::default().with_groups(vec![id("classic")]);
        assert_eq!(client.send(&describe, 5).await.groups[0].group_state.as_str(), "Stable");
        let describe = ConsumerGroupDescribeRequest::default().with_group_ids(vec![id("modern")]);
        assert_eq!(client.send(&describe, 0).await.groups[0].members.len(), 1);
        let found = client.send(&FindCoordinatorRequest::default().with_key(text("any")), 3).await;
        assert_eq!((found.error_code, found.node_id.0), (0, LEADER as i32));
        assert_eq!(transactional_ids(client).await, ["till"]);
        assert_eq!(stored_run(client).await, 1);
    }
}

#[tokio::test]
async fn under_the_min_isr_writes_are_refused_for_good_and_reads_go_on() {
    // A write that waited instead of being refused would outlast the client's patience.
    let (mut cluster, client) = start_cluster("600000").await;
    let members = Members::join(&client).await;
    cluster.stop_node(FOLLOWER).await;
    wait_for_isr(&cluster, &[LEADER]).await;

    assert_eq!(try_commit(&client, "billing", 2).await, REFUSED);
    let resubscribe = members.consumer.clone().with_subscribed_topic_names(Some(Vec::new()));
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![id("billing")]);
    let codes = [
        client.send(&join_request("classic"), 3).await.error_code,
        client.send(&consumer_join_request("modern", "second"), 1).await.error_code,
        client.send(&resubscribe, 1).await.error_code,
        client.send(&delete, 2).await.results[0].error_code,
        client.send(&init_request("other"), 4).await.error_code,
    ];
    assert_eq!(codes.map(error_of), [REFUSED; 5]);
    assert_eq!(store_state(&client, 2).await, REFUSED);
    members.assert_reads_go_on(&client).await;

    cluster.start_node(FOLLOWER).await;
    wait_for_isr(&cluster, &[LEADER, FOLLOWER]).await;
    members.assert_reads_go_on(&client).await;
    commit(&client, "billing", 3).await;
    assert_eq!(committed(&client, "billing").await, Ok(3));
    assert_eq!(client.send(&init_request("other"), 4).await.error_code, 0);
    assert_eq!(store_state(&client, 3).await, None);
}

#[tokio::test]
async fn a_write_that_no_follower_copies_times_out_and_shows_only_once_it_commits() {
    let (mut cluster, client) = start_cluster("3000").await;
    let members = Members::join(&client).await;
    let producer = client.send(&init_request("till"), 4).await;
    // Without a controller, the dead follower stays in the ISR.
    cluster.crash_node(CONTROLLER).await;
    cluster.crash_node(FOLLOWER).await;

    let offset = TxnOffsetCommitRequestPartition::default().with_committed_offset(9);
    let topic = TxnOffsetCommitRequestTopic::default().with_name(topic_name(TOPIC));
    let in_transaction = TxnOffsetCommitRequest::default()
        .with_transactional_id(text("till").into())
        .with_producer_id(producer.producer_id)
        .with_producer_epoch(producer.producer_epoch)
        .with_group_id(id("streams"))
        .with_topics(vec![topic.with_partitions(vec![offset])]);
    let own = async || cluster.client(LEADER).await;
    let errors = tokio::join!(
        async { try_commit(&own().await, "billing", 2).await },
        async {
            error_of(own().await.send(&in_transaction, 3).await.topics[0].partitions[0].error_code)
        },
        async {
            error_of(own().await.send(&consumer_join_request("new", "a"), 1).await.error_code)
        },
        async { error_of(own().await.send(&init_request("other"), 4).await.error_code) },
        async { store_state(&own().await, 2).await },
        members.assert_reads_go_on(&client),
    );
    assert_eq!(errors, (REFUSED, REFUSED, REFUSED, REFUSED, REFUSED, ()));
    members.assert_reads_go_on(&client).await;
    assert_eq!(committed(&client, "streams").await, Err(UnstableOffsetCommit));

    cluster.start_node(CONTROLLER).await;
    wait_for_isr(&cluster, &[LEADER]).await;
    members.assert_reads_go_on(&client).await;

    // After a restart the leader cannot tell whether its last writes were acknowledged.
    cluster.stop_node(LEADER).await;
    cluster.start_node(LEADER).await;
    wait_for_isr(&cluster, &[LEADER]).await;
    let client = cluster.client(LEADER).await;
    assert_eq!(committed(&client, "billing").await, Err(CoordinatorLoadInProgress));
    assert_eq!(committed(&client, "classic").await, Ok(-1));

    cluster.start_node(FOLLOWER).await;
    wait_for_isr(&cluster, &[LEADER, FOLLOWER]).await;
    eventually("the write commits", async || {
        (committed(&client, "billing").await == Ok(2) && stored_run(&client).await == 2)
            .then_some(())
    })
    .await;
    commit(&client, "billing", 3).await;
}
