//! `mode=sync` between two clusters: what waits, what a failover keeps, and what it says.

use ferry_client::{CommittedOffset, ConfigResource};
use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    CreatePartitionsRequest, FindCoordinatorRequest, OffsetCommitRequest,
};

use super::cli::tool;
use super::old_source::{Log, OldSource};
use super::*;
use crate::transactions::Producer;

const SYNC: [(&str, &str); 1] = [("mode", "sync")];
const NOTHING_LOST: &str = "acknowledged for them before the stop was left behind";
const MAY_HAVE_LOST: &str = "the failover may have lost records";

impl Client {
    /// Waits until the mirror has so many partitions, and they and the commits are synchronous.
    pub async fn until_synchronous(&self, count: usize) {
        eventually("the mirror is synchronous", async || {
            let topics = self.cluster.describe_mirrors(Some("m")).await.ok()?.remove(0).topics;
            let partitions = topics.iter().flat_map(|topic| &topic.partitions);
            let found = partitions.filter(|it| it.synchronous_since.if_set().is_some()).count();
            topics.first()?.sync.commits_since.if_set().filter(|_| found == count)
        })
        .await;
    }

    /// Returns the error of a write that gives up at once if it has to wait.
    async fn try_write(&self, value: &str) -> (Option<ResponseError>, String) {
        let request = produce_request("t", 0, batch(&[value])).with_timeout_ms(200);
        let answer = self.send(&request, 9).await.responses.remove(0).partition_responses.remove(0);
        let message = answer.error_message.unwrap_or_default().to_string();
        (ResponseError::try_from_code(answer.error_code), message)
    }

    async fn offset_of(&self, group: &str, topic: &str) -> Option<i64> {
        let mut all = self.cluster.committed_offsets(&[group.into()]).await.all().unwrap();
        Some(all.remove(group)?.remove(&TopicPartition::new(topic, 0))?.offset.0)
    }

    async fn prints(&self, arguments: &str) -> String {
        let (code, printed) = tool(self, arguments).await;
        assert_eq!(code, 0, "{arguments}: {printed}");
        printed
    }
}

/// A node that keeps its port across crashes. No refresh comes to its help after the first.
async fn single_node() -> TestCluster {
    let settings =
        [("offsets.commit.timeout.ms", "3000"), ("mirror.metadata.refresh.interval.ms", "3600000")];
    TestCluster::with_roles(&[BOTH], &settings).await
}

/// The source has the topic "t" with one record, and its mirror is synchronous.
async fn pair() -> (TestCluster, TestCluster) {
    let (source, mirror) = tokio::join!(single_node(), single_node());
    source.create_topic("t", 1).await;
    source.client(0).await.write("t", 0, &["first"]).await;
    let client = mirror.client(0).await;
    client.mirror(&source.address(0), "t.*", &SYNC).await;
    client.until_synchronous(1).await;
    (source, mirror)
}

#[tokio::test]
async fn writes_and_commits_wait_for_the_mirror_until_the_operator_detaches_it() {
    let (mut source, mut mirror) = pair().await;
    let described = mirror.client(0).await.prints("--describe").await;
    assert!(
        described.contains("STATE      SYNCHRONOUS\n") && described.contains("MIRRORING  yes\n"),
        "{described}"
    );
    assert!(
        described.contains("Transactions and group commits of m: synchronous since"),
        "{described}"
    );
    mirror.crash_node(0).await;
    source.stop_node(0).await;
    source.start_node(0).await;

    let client = source.client(0).await;
    let (error, message) = client.try_write("waiting").await;
    assert_eq!(error, Some(ResponseError::RequestTimedOut));
    assert!(message.contains("--detach --mirror m"), "{message}");
    assert_eq!(client.read("t", 0, 0).await, ["first"]);
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(1);
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name("t"))
        .with_partitions(vec![partition]);
    let commit =
        OffsetCommitRequest::default().with_group_id(text("g").into()).with_topics(vec![topic]);
    let code = client.send(&commit, 8).await.topics[0].partitions[0].error_code;
    assert_eq!(code, ResponseError::CoordinatorNotAvailable.code());
    assert!(
        client
            .prints("--list")
            .await
            .contains("7 partition(s) here wait for the synchronous mirror m")
    );

    assert!(client.prints("--detach --mirror m").await.contains("7 partition(s) go on without it"));
    assert!(client.prints("--list").await.contains("It was detached at"));
    client.write("t", 0, &["alone"]).await;
    assert_eq!(client.read("t", 0, 0).await, ["first", "waiting", "alone"]);

    mirror.start_node(0).await;
    eventually("the source waits again", async || {
        client.cluster.awaited_mirror().await.unwrap().filter(|it| it.partition_count == 7)
    })
    .await;
    mirror.client(0).await.until_synchronous(1).await;
    let printed = mirror.client(0).await.prints("--stop --mirror m").await;
    assert!(
        printed.contains(&format!("{NOTHING_LOST}. The source waits for this mirror no more")),
        "{printed}"
    );
    assert_eq!(client.write("t", 0, &["free"]).await, 3);
    assert_eq!(client.cluster.awaited_mirror().await, Ok(None));
}

#[tokio::test]
async fn a_failover_keeps_the_last_commit_and_the_source_stays_fenced_until_the_failback() {
    let (mut source, mut mirror) = pair().await;
    let client = source.client(0).await;
    for end in 2..=4 {
        client.write("t", 0, &["more"]).await;
        let offset = CommittedOffset { offset: Offset(end), ..Default::default() };
        client
            .cluster
            .commit_offsets("g", &[(TopicPartition::new("t", 0), offset)].into())
            .await
            .unwrap();
    }
    mirror.crash_node(0).await;
    assert!(client.try_write("never acknowledged").await.0.is_some());
    source.crash_node(0).await;
    mirror.start_node(0).await;

    let standby = mirror.client(0).await;
    let printed = standby.prints("--stop --mirror m").await;
    assert!(printed.contains(&format!("{NOTHING_LOST}, unless --detach was run")), "{printed}");
    assert!(
        printed.contains("could not be told of the stop") && !printed.contains("last sync"),
        "{printed}"
    );
    assert_eq!(standby.offset_of("g", "t").await, Some(4));
    assert_eq!(standby.write("t", 0, &["standby"]).await, 4);

    source.start_node(0).await;
    let client = source.client(0).await;
    let forgotten = source.client(0).await;
    let fail_back = async {
        let name = [TopicPartition::new("t", 0)];
        eventually("the write is in the log", async || {
            let ends = client.cluster.list_offsets(&name, OffsetSpec::LogEnd).await.all().ok()?;
            (ends[&name[0]] == Offset(6)).then_some(())
        })
        .await;
        client.mirror(&mirror.address(0), "t", &SYNC).await;
    };
    let (answer, ()) = tokio::join!(forgotten.produce("t", 0, batch(&["forgotten"])), fail_back);
    assert_eq!(answer.error_code, ResponseError::NotLeaderOrFollower.code());
    client.until_synchronous(1).await;
    assert_eq!(client.read("t", 0, 3).await, ["more", "standby"]);
}

#[tokio::test]
async fn a_failover_admits_a_loss_if_it_has_heard_of_the_detachment() {
    let (mut source, mut mirror) = pair().await;
    // The throttle keeps the mirror from catching up again.
    let rate = [("mirror.replication.throttled.rate".to_owned(), Some("1".to_owned()))];
    let client = mirror.client(0).await;
    let changes = [(ConfigResource::BrokerDefaults, rate.into())].into();
    client.cluster.alter_configs(&changes).await.all().unwrap();
    mirror.crash_node(0).await;
    let client = source.client(0).await;
    client.prints("--detach --mirror m").await;
    for _ in 0..20 {
        client.write("t", 0, &[&"x".repeat(500_000)]).await;
    }
    mirror.start_node(0).await;
    let standby = mirror.client(0).await;
    standby
        .until("t", |it| {
            it.state == MirrorState::Mirroring && it.synchronous_since.if_set().is_none()
        })
        .await;
    assert!(standby.prints("--describe").await.contains("  no\n"));
    source.crash_node(0).await;
    let printed = standby.prints("--stop --force --mirror m").await;
    assert!(printed.contains(MAY_HAVE_LOST) && !printed.contains(NOTHING_LOST), "{printed}");
}

#[tokio::test]
async fn an_acknowledged_transaction_commits_everywhere_though_a_marker_was_never_written() {
    let mut source = TestCluster::stopped(&[BOTH, "broker"], &[]);
    // The coordinators' topics are made while only the first node runs.
    source.start_node(0).await;
    let first = source.client(0).await;
    for key_type in [0, 1] {
        let request =
            FindCoordinatorRequest::default().with_key(text("any")).with_key_type(key_type);
        assert_eq!(first.send(&request, 3).await.error_code, 0);
    }
    source.start_node(1).await;
    source.create_topic_on("orders", &[&[0], &[1]], &[]).await;
    source.leader_of("orders", 1).await;
    let (second, mirror) = (source.client(1).await, single_node().await);
    let standby = mirror.client(0).await;
    standby.mirror(&source.address(0), "orders", &SYNC).await;
    standby.until_synchronous(2).await;

    let (decided, open) =
        (Producer::start(&first, "decided").await, Producer::start(&first, "open").await);
    // Its earlier transaction has the same id and epoch, and must not decide the one that is open.
    open.add(&first, 0).await;
    open.write(&first, 0, 0, 9).await.unwrap();
    open.end(&first, true, 3).await.unwrap();
    for (producer, leader, partition, sequence) in
        [(&decided, &first, 0, 0), (&decided, &second, 1, 0), (&open, &first, 0, 1)]
    {
        producer.add(&first, partition).await;
        producer.write(leader, partition, sequence, 9).await.unwrap();
    }
    decided.send_offset(&first, "decided", 1).await;
    open.send_offset(&first, "open", 1).await;
    source.crash_node(1).await;
    assert_eq!(first.send(&decided.end_request(true), 3).await.error_code, 0);
    source.crash_node(0).await;

    let printed = standby.prints("--stop --mirror m").await;
    assert!(printed.contains(NOTHING_LOST), "{printed}");
    let log = async |partition| crate::transactions::log(&standby, partition).await.join(" ");
    assert_eq!(log(1).await, "data@0 commit@0");
    let name = TopicPartition::new("orders", 0);
    let fetched =
        standby.cluster.fetch(&name, Offset(0), 1 << 20, Isolation::ReadCommitted).await.unwrap();
    let aborted = Vec::from_iter(fetched.aborted.iter().map(|it| it.first_offset));
    assert_eq!((aborted, fetched.last_stable), (vec![Offset(3)], Offset(6)), "{}", log(0).await);
    assert_eq!(standby.offset_of("decided", "orders").await, Some(1));
    assert_eq!(standby.offset_of("open", "orders").await, None);
}

#[tokio::test]
async fn new_topics_and_partitions_become_synchronous_and_nothing_leaves_the_source_waiting() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    mirror.mirror(&source.address, ".*", &[]).await;
    let set_mode = async |mode| {
        mirror.cluster.alter_mirror("m", &settings(&source.address, &[("mode", mode)])).await
    };
    mirror.pause().await;
    assert!(set_mode("sync").await.unwrap_err().to_string().contains("paused topic"));
    mirror.cluster.steer_mirror("m", SteerAction::Resume, None).await.unwrap();
    set_mode("sync").await.unwrap();
    mirror.until_synchronous(1).await;
    source.create_topic("later", 2, &[]).await;
    let grown = CreatePartitionsTopic::default();
    let grown = grown.with_name(topic_name("t")).with_count(2).with_assignments(None);
    let request = CreatePartitionsRequest::default().with_topics(vec![grown]);
    assert_eq!(source.send(&request, 3).await.results[0].error_code, 0);
    mirror.until_synchronous(4).await;

    for (arguments, expected) in [
        ("--pause --mirror m", "paused topic and mode=sync"),
        ("--stop --force --mirror m --topics t", "stops all its topics at once"),
        ("--forward --mirror m", "both forward and have mode=sync"),
        ("--delete --mirror m", "stop it first"),
    ] {
        let (code, printed) = tool(&mirror, arguments).await;
        assert!(code == 1 && printed.contains(expected), "{arguments}: {printed}");
    }
    assert!(source.cluster.awaited_mirror().await.unwrap().is_some());
    set_mode("async").await.unwrap();
    assert_eq!(source.cluster.awaited_mirror().await, Ok(None));
    mirror.pause().await;
    source.write("t", 0, &["free"]).await;
    assert!(!mirror.prints("--stop --force --mirror m").await.contains("synchronous"));
}

#[tokio::test]
async fn a_source_that_is_out_of_reach_is_named_when_the_mode_ends_or_the_mirror_is_deleted() {
    let (mut source, mirror) = pair().await;
    let (client, address) = (mirror.client(0).await, source.address(0));
    source.crash_node(0).await;
    let asynchronous = settings(&address, &[("mode", "async")]);
    let failure = client.cluster.alter_mirror("m", &asynchronous).await.unwrap_err().to_string();
    assert!(
        failure.contains("mode=async now") && failure.contains("--detach --mirror m"),
        "{failure}"
    );
    client.stop("t").await;
    assert!(client.prints("--delete --mirror m").await.contains("--detach --mirror m"));
}

#[tokio::test]
async fn a_topic_that_is_made_again_is_not_synchronous() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    mirror.mirror(&source.address, "t", &SYNC).await;
    mirror.until_synchronous(1).await;
    source.cluster.delete_topics(&["t".into()]).await.unwrap();
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["only on the source"]).await;
    let failed = mirror.until("t", |it| it.needs_operator).await;
    assert_eq!(failed[0].synchronous_since.if_set(), None);
    let printed = mirror.prints("--stop --mirror m").await;
    assert!(printed.contains(MAY_HAVE_LOST) && !printed.contains(NOTHING_LOST), "{printed}");
}

#[tokio::test]
async fn every_repeat_of_a_stop_tells_of_the_detachment() {
    let (mut source, mut mirror) = pair().await;
    mirror.crash_node(0).await;
    source.client(0).await.prints("--detach --mirror m").await;
    source.crash_node(0).await;
    mirror.start_node(0).await;
    let standby = mirror.client(0).await;
    standby.prints("--stop --mirror m").await;
    assert!(!standby.prints("--describe").await.contains("SYNCHRONOUS"));
    source.start_node(0).await;
    eventually("the standby asks the source", async || {
        standby.prints("--stop --mirror m").await.contains(MAY_HAVE_LOST).then_some(())
    })
    .await;
    assert!(standby.prints("--stop --mirror m").await.contains(MAY_HAVE_LOST));
    assert!(source.client(0).await.prints("--list").await.contains("It was detached at"));
}

#[tokio::test]
async fn a_planned_stop_takes_what_no_refresh_has_found_yet() {
    let (source, mirror) = pair().await;
    source.create_topic("too", 1).await;
    let client = source.client(0).await;
    client.cluster.add_partitions("t", 2).await.unwrap();
    source.leader_of("t", 1).await;
    client.write("t", 1, &["late"]).await;
    client.write("too", 0, &["later"]).await;
    let standby = mirror.client(0).await;
    standby.prints("--stop --mirror m").await;
    assert_eq!(standby.read("t", 1, 0).await, ["late"]);
    assert_eq!(standby.read("too", 0, 0).await, ["later"]);
}

#[tokio::test]
async fn a_source_that_cannot_wait_is_refused() {
    let (source, mirror) = (OldSource::start(Log::default()).await, destination().await);
    let synchronous = settings(&source.address, &SYNC);
    let refusal = mirror.cluster.create_mirror("m", &synchronous).await.unwrap_err().to_string();
    assert!(
        refusal.contains("needs a Ferry cluster") && refusal.contains("--forward"),
        "{refusal}"
    );
    mirror.mirror(&source.address, "t", &[]).await;
    assert_eq!(
        mirror.cluster.alter_mirror("m", &synchronous).await.unwrap_err().to_string(),
        refusal
    );
}
