use ferry_client::CommittedOffset;
use ferry_wire::fields::Writer;
use ferry_wire::{LeaderEpoch, Offset, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::*;

use crate::mock::{Broker, KAFKA_2_1, KAFKA_4, metadata};

const OFFSETS: &str = "__consumer_offsets";

fn id(group: &str) -> GroupId {
    GroupId(text(group))
}

fn names(groups: &[&str]) -> Vec<String> {
    groups.iter().map(|group| group.to_string()).collect()
}

/// Answers one look-up, of either layout, with the broker itself.
async fn coordinate(broker: &Broker) {
    let call = broker.expect::<FindCoordinatorRequest>().await;
    let MetadataResponse { brokers, .. } = metadata(&[broker], &[]);
    let (host, port) = (&brokers[0].host, brokers[0].port);
    let found = |key: &_| {
        Coordinator::default().with_key(Clone::clone(key)).with_host(host.clone()).with_port(port)
    };
    let reply = FindCoordinatorResponse::default();
    let reply = match call.version {
        4.. => reply.with_coordinators(call.request.coordinator_keys.iter().map(found).collect()),
        _ => reply.with_host(host.clone()).with_port(port),
    };
    call.reply(&reply).await;
}

/// Answers a round of probes with `code` for the last one and NONE for the rest.
async fn answer_probes(broker: &Broker, code: i16) -> usize {
    let call = broker.expect::<DescribeGroupsRequest>().await;
    let mut groups: Vec<_> = (call.request.groups.iter())
        .map(|id| DescribedGroup::default().with_group_id(id.clone()))
        .collect();
    groups.last_mut().unwrap().error_code = code;
    call.reply(&DescribeGroupsResponse::default().with_groups(groups)).await.groups.len()
}

/// Returns how many probes came.
async fn answer_listing(broker: &Broker, codes: [i16; 3], groups: &[&str]) -> usize {
    let groups = groups.iter().map(|group| ListedGroup::default().with_group_id(id(group)));
    let listed = ListGroupsResponse::default().with_groups(groups.collect());
    answer_probes(broker, codes[0]).await;
    broker.answer::<ListGroupsRequest>(&listed.with_error_code(codes[1])).await;
    answer_probes(broker, codes[2]).await
}

fn hidden(broker: &Broker) -> MetadataResponse {
    let mut hidden = metadata(&[broker], &[(OFFSETS, &[])]);
    hidden.topics[0].error_code = TopicAuthorizationFailed.code();
    hidden
}

#[tokio::test]
async fn listing_waits_for_leaderless_loading_and_moving_coordinators() {
    let broker = Broker::start(KAFKA_2_1).await;
    let (loading, elsewhere) = (CoordinatorLoadInProgress.code(), NotCoordinator.code());
    let visible = metadata(&[&broker], &[(OFFSETS, &[0, 0])]);
    for (offsets, probes) in [(visible, 2), (hidden(&broker), 961)] {
        let cluster = broker.cluster();
        let call = tokio::spawn(async move { cluster.list_groups().await });
        broker.answer::<MetadataRequest>(&metadata(&[&broker], &[(OFFSETS, &[0, -1])])).await;
        answer_probes(&broker, 0).await;
        answer_listing(&broker, [0; 3], &["a"]).await;
        for codes in
            [[elsewhere, 0, elsewhere], [0, loading, 0], [loading, 0, 0], [0, 0, elsewhere]]
        {
            broker.answer::<MetadataRequest>(&offsets).await;
            answer_probes(&broker, 0).await;
            answer_listing(&broker, codes, &["a"]).await;
        }
        broker.answer::<MetadataRequest>(&offsets).await;
        answer_probes(&broker, 0).await;
        assert_eq!(answer_listing(&broker, [0; 3], &["a", "b"]).await, probes);
        assert!(call.await.unwrap().unwrap().into_iter().eq(["a", "b"]));
    }
}

#[tokio::test]
async fn a_listing_that_no_right_can_prove_names_the_right_to_grant() {
    let broker = Broker::start(KAFKA_2_1).await;
    let denied = GroupAuthorizationFailed.code();
    for on_a_longer_name in [0, denied] {
        let cluster = broker.cluster();
        let call = tokio::spawn(async move { cluster.list_groups().await });
        broker.answer::<MetadataRequest>(&hidden(&broker)).await;
        assert_eq!(answer_probes(&broker, denied).await, 1);
        let listed = vec![ListedGroup::default().with_group_id(id("app-a"))];
        broker
            .answer::<ListGroupsRequest>(&ListGroupsResponse::default().with_groups(listed))
            .await;
        assert_eq!(answer_probes(&broker, on_a_longer_name).await, 1);
        if on_a_longer_name == denied {
            let error = call.await.unwrap().unwrap_err().to_string();
            assert!(error.contains("Describe on topic __consumer_offsets"), "{error}");
        } else {
            answer_listing(&broker, [0; 3], &["app-a"]).await;
            assert!(call.await.unwrap().unwrap().into_iter().eq(["app-a"]));
        }
    }
}

#[tokio::test]
async fn members_of_either_protocol_show_their_topics() {
    let broker = Broker::start(KAFKA_4).await;
    let cluster = broker.cluster();
    let groups = names(&["classic", "gone", "modern", "rebalancing"]);
    let call = tokio::spawn(async move { cluster.describe_groups(&groups).await.all() });
    coordinate(&broker).await;

    let group = |name| {
        DescribedGroup::default().with_group_id(id(name)).with_protocol_type(text("consumer"))
    };
    let subscription = Writer::new(false).put(&3i16).put(&names(&["t"])).raw(b"more").take();
    let member = DescribedGroupMember::default();
    let described = vec![
        group("classic").with_members(vec![member.clone().with_member_metadata(subscription)]),
        group("rebalancing").with_members(vec![member]),
        group("gone").with_error_code(GroupIdNotFound.code()),
        group("modern").with_group_state(text("Dead")),
    ];
    broker
        .answer::<DescribeGroupsRequest>(&DescribeGroupsResponse::default().with_groups(described))
        .await;

    let group =
        |name| consumer_group_describe_response::DescribedGroup::default().with_group_id(id(name));
    let member = consumer_group_describe_response::Member::default()
        .with_subscribed_topic_names(vec![topic_name("u")]);
    let described = vec![
        group("gone").with_error_code(GroupIdNotFound.code()),
        group("modern").with_members(vec![member]),
    ];
    broker
        .answer::<ConsumerGroupDescribeRequest>(
            &ConsumerGroupDescribeResponse::default().with_groups(described),
        )
        .await;

    let groups = call.await.unwrap().unwrap();
    let reads = |group: &str| ["t", "u"].map(|topic| groups[group].may_consume(topic));
    assert_eq!(reads("classic"), [true, false]);
    assert_eq!(reads("modern"), [false, true]);
    assert_eq!(reads("rebalancing"), [true, true]);
    assert_eq!((reads("gone"), groups["gone"].state.as_str()), ([false, false], "Dead"));
}

#[tokio::test]
async fn offsets_come_with_epoch_and_metadata_from_an_old_coordinator() {
    let broker = Broker::start(KAFKA_2_1).await;
    let cluster = broker.cluster();
    let call = tokio::spawn(async move { cluster.committed_offsets(&names(&["g"])).await.all() });
    let committed = OffsetFetchResponsePartition::default()
        .with_committed_offset(7)
        .with_committed_leader_epoch(2)
        .with_metadata(Some(text("note")));
    let never =
        OffsetFetchResponsePartition::default().with_partition_index(1).with_committed_offset(-1);
    let topic = OffsetFetchResponseTopic::default()
        .with_name(topic_name("t"))
        .with_partitions(vec![committed, never]);
    let empty = OffsetFetchResponse::default();
    for reply in
        [empty.clone().with_error_code(NotCoordinator.code()), empty.with_topics(vec![topic])]
    {
        coordinate(&broker).await;
        assert_eq!(broker.answer::<OffsetFetchRequest>(&reply).await.topics, None);
    }
    let expected = CommittedOffset {
        offset: Offset(7),
        leader_epoch: Some(LeaderEpoch(2)),
        metadata: "note".into(),
    };
    assert_eq!(call.await.unwrap().unwrap()["g"], [(TopicPartition::new("t", 0), expected)].into());
}

#[tokio::test]
async fn one_refused_group_does_not_hide_the_others() {
    let broker = Broker::start(KAFKA_4).await;
    let cluster = broker.cluster();
    let call = tokio::spawn(async move { cluster.committed_offsets(&names(&["a", "b"])).await });
    coordinate(&broker).await;
    let group = |name| OffsetFetchResponseGroup::default().with_group_id(id(name));
    let groups = vec![group("a").with_error_code(GroupAuthorizationFailed.code()), group("b")];
    broker.answer::<OffsetFetchRequest>(&OffsetFetchResponse::default().with_groups(groups)).await;
    let answers = call
        .await
        .unwrap()
        .into_iter()
        .map(|(_, answer)| answer.map(|found| found.len()).map_err(|e| e.kind()));
    assert!(answers.eq([Err(Some(GroupAuthorizationFailed)), Ok(0)]));
}

#[tokio::test]
async fn a_commit_succeeds_only_if_every_partition_is_confirmed() {
    let broker = Broker::start(KAFKA_4).await;
    let cluster = broker.cluster();
    let offsets =
        [0, 1].map(|index| (TopicPartition::new("t", index), CommittedOffset::default())).into();
    let call = tokio::spawn(async move { cluster.commit_offsets("g", &offsets).await });
    coordinate(&broker).await;
    let topic = OffsetCommitResponseTopic::default().with_name(topic_name("t"));
    let topic = topic.with_partitions(vec![OffsetCommitResponsePartition::default()]);
    broker
        .answer::<OffsetCommitRequest>(&OffsetCommitResponse::default().with_topics(vec![topic]))
        .await;
    assert!(call.await.unwrap().unwrap_err().to_string().contains("leaves out t-1"));
}
