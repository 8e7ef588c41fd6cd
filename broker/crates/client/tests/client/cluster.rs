use std::time::Duration;

use ferry_client::{ClientConfig, ClientError, Cluster, ConfigResource, Isolation, OffsetSpec};
use ferry_wire::security::{Acl, Operation, ResourceType};
use ferry_wire::{Offset, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::*;
use tokio::join;
use tokio::net::TcpSocket;

use crate::mock::{Broker, KAFKA_2_1, KAFKA_4, metadata};

fn partitions(count: i32) -> Vec<TopicPartition> {
    (0..count).map(|index| TopicPartition::new("t", index)).collect()
}

fn offsets(answers: &[(i32, Result<i64, ResponseError>)]) -> ListOffsetsResponse {
    let answers = answers.iter().map(|(index, answer)| {
        ListOffsetsPartitionResponse::default()
            .with_partition_index(*index)
            .with_offset(answer.unwrap_or(-1))
            .with_error_code(answer.err().map_or(0, |error| error.code()))
    });
    let topic = ListOffsetsTopicResponse::default().with_name(topic_name("t"));
    ListOffsetsResponse::default().with_topics(vec![topic.with_partitions(answers.collect())])
}

fn asked(request: &ListOffsetsRequest) -> Vec<i32> {
    request.topics[0].partitions.iter().map(|partition| partition.partition_index).collect()
}

/// An address that refuses connections for as long as the socket lives.
fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

#[tokio::test]
async fn an_unreachable_cluster_is_named() {
    let (_socket, address) = closed_port();
    let mut config = ClientConfig::new(&address).unwrap();
    config.api_timeout = Duration::from_millis(300);
    let error = Cluster::connect(config).await.unwrap_err();
    assert!(error.to_string().contains(&address), "{error}");
}

#[tokio::test]
async fn metadata_survives_a_dead_bootstrap_server_a_hang_up_and_a_starting_broker() {
    let broker = Broker::start(KAFKA_2_1).await;
    let (_socket, dead) = closed_port();
    let mut config = broker.config();
    config.bootstrap_servers.insert(0, dead);
    // Spawning also shows that the call can move between threads.
    let call = tokio::spawn(async { Cluster::new(config).metadata().await });
    broker.expect::<MetadataRequest>().await.hang_up().await;
    broker.answer::<MetadataRequest>(&metadata(&[], &[])).await;
    let request = broker.answer::<MetadataRequest>(&metadata(&[&broker], &[("t", &[0, -1])])).await;
    assert!(!request.allow_auto_topic_creation);
    let found = call.await.unwrap().unwrap();
    assert_eq!(found.partitions_of("t"), partitions(2));
    let topic = &found.topics["t"];
    assert_eq!((topic.id, topic.partitions[1].leader, found.reliable_epochs), (None, None, false));
}

#[tokio::test]
async fn a_topic_is_absent_only_if_the_cluster_says_so() {
    let broker = Broker::start(KAFKA_4).await;
    let cluster = broker.cluster();
    let look_up = async |error: Option<ResponseError>| {
        let mut reply = metadata(&[&broker], &[("t", &[])]);
        match error {
            Some(error) => reply.topics[0].error_code = error.code(),
            None => reply.topics.clear(),
        }
        let names = ["t".to_owned()];
        join!(cluster.metadata_for(&names), broker.answer::<MetadataRequest>(&reply)).0
    };
    assert!(look_up(Some(UnknownTopicOrPartition)).await.unwrap().topics.is_empty());
    let denied = look_up(Some(TopicAuthorizationFailed)).await.unwrap_err();
    assert_eq!(denied.kind(), Some(TopicAuthorizationFailed));
    assert!(look_up(None).await.unwrap_err().to_string().contains("leaves out topic t"));
}

#[tokio::test]
async fn each_leader_gets_one_request_and_only_what_moved_is_asked_again() {
    let (first, second) = (Broker::start(KAFKA_2_1).await, Broker::start(KAFKA_4).await);
    let cluster = first.cluster();
    let call =
        tokio::spawn(
            async move { cluster.list_offsets(&partitions(3), OffsetSpec::LastStable).await },
        );
    let all_report = async |leaders: &[i32]| {
        let view = metadata(&[&first, &second], &[("t", leaders)]);
        join!(first.answer::<MetadataRequest>(&view), second.answer::<MetadataRequest>(&view));
    };
    all_report(&[0, 1, 0]).await;
    let request = first
        .answer::<ListOffsetsRequest>(&offsets(&[(0, Ok(10)), (2, Err(NotLeaderOrFollower))]))
        .await;
    assert_eq!(
        (asked(&request), request.replica_id.0, request.isolation_level),
        (vec![0, 2], -1, 1)
    );
    assert_eq!(asked(&second.answer::<ListOffsetsRequest>(&offsets(&[(1, Ok(11))])).await), [1]);
    all_report(&[0, 1, 1]).await;
    assert_eq!(asked(&second.answer::<ListOffsetsRequest>(&offsets(&[(2, Ok(12))])).await), [2]);
    assert!(call.await.unwrap().all().unwrap().into_values().eq([10, 11, 12].map(Offset)));
}

#[tokio::test]
async fn offsets_come_from_the_newest_leader_though_the_last_one_still_answers() {
    let (stale, elected) = (Broker::start(KAFKA_2_1).await, Broker::start(KAFKA_2_1).await);
    let (cluster, wanted) = (stale.cluster(), partitions(1));
    let before = metadata(&[&stale, &elected], &[("t", &[0])]);
    let mut after = metadata(&[&stale, &elected], &[("t", &[1])]);
    after.topics[0].partitions[0].leader_epoch = 1;
    for (view, leader, end) in [(&before, &stale, 10), (&after, &elected, 25)] {
        let (found, _) = join!(cluster.list_offsets(&wanted, OffsetSpec::Latest), async {
            stale.answer::<MetadataRequest>(&before).await;
            elected.answer::<MetadataRequest>(view).await;
            leader.answer::<ListOffsetsRequest>(&offsets(&[(0, Ok(end))])).await
        });
        assert_eq!(found.all().unwrap()[&wanted[0]], Offset(end));
    }
}

#[tokio::test]
async fn a_silent_broker_holds_up_only_one_call() {
    let (sound, silent) = (Broker::start(KAFKA_4).await, Broker::start(KAFKA_4).await);
    let (cluster, view) = (sound.cluster(), metadata(&[&sound, &silent], &[("t", &[0])]));
    let look = async || join!(cluster.metadata(), sound.answer::<MetadataRequest>(&view)).0;
    assert_eq!(look().await.unwrap().brokers.len(), 2);
    // Waiting for it each time would take 100 seconds.
    let many = async {
        for _ in 0..50 {
            assert!(look().await.unwrap().topics.contains_key("t"));
        }
    };
    tokio::time::timeout(Duration::from_secs(30), many).await.unwrap();
}

#[tokio::test]
async fn an_empty_fetch_is_believed_only_of_a_compacted_log_on_the_leaders_disk() {
    let broker = Broker::start(KAFKA_4).await;
    let (cluster, wanted) = (broker.cluster(), partitions(1));
    let empty = PartitionData::default().with_high_watermark(9);
    let empty = FetchableTopicResponse::default().with_partitions(vec![empty]);
    let empty = FetchResponse::default().with_responses(vec![empty]);
    // The local log start, the cleanup policy, and what a search by time finds.
    let attempts = [(5, "", 0), (0, "delete", 0), (0, "compact", 6), (0, "compact", 2)];
    let (fetched, ()) =
        join!(cluster.fetch(&wanted[0], Offset(4), 100, Isolation::ReadUncommitted), async {
            for (local_start, policy, by_time) in attempts {
                broker.answer::<MetadataRequest>(&metadata(&[&broker], &[("t", &[0])])).await;
                broker.answer::<FetchRequest>(&empty).await;
                let start = offsets(&[(0, Ok(local_start))]);
                let asked = broker.answer::<ListOffsetsRequest>(&start).await;
                assert_eq!(asked.topics[0].partitions[0].timestamp, -4);
                if local_start == 0 {
                    broker.answer::<MetadataRequest>(&metadata(&[&broker], &[])).await;
                    broker.answer::<DescribeConfigsRequest>(&cleanup_policy(policy)).await;
                }
                if policy == "compact" {
                    broker.answer::<ListOffsetsRequest>(&offsets(&[(0, Ok(by_time))])).await;
                }
            }
        });
    assert_eq!(fetched.unwrap().high_watermark, Offset(9));
}

fn cleanup_policy(policy: &str) -> DescribeConfigsResponse {
    let config = DescribeConfigsResourceResult::default()
        .with_name(text("cleanup.policy"))
        .with_value(Some(text(policy)));
    let result =
        DescribeConfigsResult::default().with_resource_type(2).with_resource_name(text("t"));
    DescribeConfigsResponse::default().with_results(vec![result.with_configs(vec![config])])
}

#[tokio::test]
async fn a_partition_left_out_of_a_reply_is_an_error() {
    let broker = Broker::start(KAFKA_2_1).await;
    let (cluster, wanted) = (broker.cluster(), partitions(2));
    let (answers, _) = join!(cluster.list_offsets(&wanted, OffsetSpec::Latest), async {
        broker.answer::<MetadataRequest>(&metadata(&[&broker], &[("t", &[0, 0])])).await;
        broker.answer::<ListOffsetsRequest>(&offsets(&[(0, Ok(10))])).await
    });
    assert!(answers.clone().into_iter().map(|(_, answer)| answer.is_ok()).eq([true, false]));
    assert!(answers.all().unwrap_err().to_string().contains("leaves out t-1"));
}

#[tokio::test]
async fn an_acl_left_out_of_a_reply_is_an_error() {
    let broker = Broker::start(KAFKA_4).await;
    let cluster = broker.cluster();
    let acls =
        ["a", "b"].map(|name| Acl::deny("User:*", Operation::Write, ResourceType::Topic, name));
    let reply = CreateAclsResponse::default().with_results(vec![Default::default()]);
    let (created, _) =
        join!(cluster.create_acls(&acls), broker.answer::<CreateAclsRequest>(&reply));
    let error = created.unwrap_err().to_string();
    assert!(error.contains(&format!("leaves out {}", acls[1])), "{error}");
}

#[tokio::test]
async fn a_user_left_out_of_a_reply_is_an_error() {
    let broker = Broker::start(KAFKA_4).await;
    let (cluster, empty) = (broker.cluster(), Default::default());
    let mechanism = ferry_wire::security::ScramMechanism::from_code(1);
    let (set, _) = join!(
        cluster.set_scram_password("a", mechanism, "secret"),
        broker.answer::<AlterUserScramCredentialsRequest>(&empty)
    );
    assert!(set.unwrap_err().to_string().contains("leaves out user a"));
}

#[tokio::test]
async fn the_deadline_reports_the_cause_of_the_retries() {
    let broker = Broker::start(KAFKA_4).await;
    let mut config = broker.config();
    // No time is left after one attempt, however slow the machine.
    config.retry_backoff = config.api_timeout;
    let (cluster, wanted) = (Cluster::new(config), partitions(1));
    let leaderless = metadata(&[&broker], &[("t", &[-1])]);
    let (answers, _) = join!(
        cluster.list_offsets(&wanted, OffsetSpec::Latest),
        broker.answer::<MetadataRequest>(&leaderless)
    );
    assert_eq!(answers.all().unwrap_err().kind(), Some(LeaderNotAvailable));
}

#[tokio::test]
async fn a_throttled_fetch_is_repeated_rather_than_taken_for_the_end() {
    let broker = Broker::start(KAFKA_4).await;
    let (cluster, wanted) = (broker.cluster(), partitions(1));
    let (fetched, ()) =
        join!(cluster.fetch(&wanted[0], Offset(4), 100, Isolation::ReadUncommitted), async {
            let data = PartitionData::default().with_records(Some("batch".into()));
            let topic = FetchableTopicResponse::default().with_partitions(vec![data]);
            let empty = FetchResponse::default();
            for reply in [empty.clone().with_throttle_time_ms(1), empty.with_responses(vec![topic])]
            {
                broker.answer::<MetadataRequest>(&metadata(&[&broker], &[("t", &[0])])).await;
                assert_eq!(
                    broker.answer::<FetchRequest>(&reply).await.topics[0].topic,
                    topic_name("t")
                );
            }
        });
    assert_eq!(fetched.unwrap().records, "batch");
}

/// Sets `new` and removes `old` on Kafka 2.1, whose topic has these (name, value, source).
async fn alter_on_old_broker(
    current: &[(&str, Option<&str>, i8)],
) -> Result<Vec<String>, ClientError> {
    let broker = Broker::start(KAFKA_2_1).await;
    let changes = [("new".to_owned(), Some("1".to_owned())), ("old".to_owned(), None)].into();
    let (cluster, changes) =
        (broker.cluster(), [(ConfigResource::Topic("t".into()), changes)].into());
    let mut call = tokio::spawn(async move { cluster.alter_configs(&changes).await.all() });
    broker.answer::<MetadataRequest>(&metadata(&[&broker], &[])).await;
    let configs = current.iter().map(|&(name, value, source)| {
        DescribeConfigsResourceResult::default()
            .with_name(text(name))
            .with_value(value.map(text))
            .with_config_source(source)
    });
    let result =
        DescribeConfigsResult::default().with_resource_type(2).with_resource_name(text("t"));
    let reply = DescribeConfigsResponse::default()
        .with_results(vec![result.with_configs(configs.collect())]);
    broker.answer::<DescribeConfigsRequest>(&reply).await;
    let done =
        AlterConfigsResourceResponse::default().with_resource_type(2).with_resource_name(text("t"));
    let done = AlterConfigsResponse::default().with_responses(vec![done]);
    let request = tokio::select! {
        biased;
        request = broker.answer::<AlterConfigsRequest>(&done) => request,
        refused = &mut call => return Err(refused.unwrap().unwrap_err()),
    };
    call.await.unwrap()?;
    Ok(request.resources[0].configs.iter().map(|config| config.name.to_string()).collect())
}

#[tokio::test]
async fn altering_on_an_old_broker_keeps_the_other_overrides_or_refuses() {
    let current = [("old", Some("1"), 1), ("kept", Some("2"), 1), ("inherited", Some("3"), 4)];
    assert_eq!(alter_on_old_broker(&current).await.unwrap(), ["new", "kept"]);
    let error = alter_on_old_broker(&[("hidden", None, 1)]).await.unwrap_err();
    assert!(error.to_string().contains("would lose the hidden value"), "{error}");
}
