//! The calls that move leaders, replicas and brokers, each at every version and through a broker
//! that must forward it.

use ferry_wire::{text, topic_name};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::*;

use super::*;
use crate::support::{Client, registration};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

async fn start() -> TestCluster {
    let settings = [("auto.leader.rebalance.enable", "false")];
    TestCluster::with_roles(&["broker", "broker", "broker", "controller"], &settings).await
}

async fn elect(client: &Client, kind: i8, version: i16) -> Option<ResponseError> {
    let partitions = elect_leaders_request::TopicPartitions::default()
        .with_topic(topic_name(TOPIC))
        .with_partitions(vec![0]);
    let request = ElectLeadersRequest::default()
        .with_election_type(kind)
        .with_topic_partitions(Some(vec![partitions]));
    let response = client.send(&request, version).await;
    ResponseError::try_from_code(
        response.replica_election_results[0].partition_result[0].error_code,
    )
}

/// `None` cancels.
async fn reassign(
    client: &Client,
    replicas: Option<&[i32]>,
    version: i16,
) -> Option<ResponseError> {
    let replicas = replicas.map(|ids| ids.iter().map(|id| BrokerId(*id)).collect());
    let topic = ReassignableTopic::default()
        .with_name(topic_name(TOPIC))
        .with_partitions(vec![ReassignablePartition::default().with_replicas(replicas)]);
    let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
    let response = client.send(&request, version).await;
    ResponseError::try_from_code(response.responses[0].partitions[0].error_code)
}

#[tokio::test]
async fn elections_by_request_at_every_version() {
    let mut cluster = start().await;
    cluster.create_topic_on(TOPIC, &[&[0, 1]], &[]).await;
    let client = cluster.client(2).await;
    for version in client.versions::<ElectLeadersRequest>().await {
        cluster.stop_node(0).await;
        cluster.start_node(0).await;
        cluster.wait_for(TOPIC, 0, |now| now.leader == Some(1) && now.isr == [0, 1]).await;
        assert_eq!(elect(&client, PREFERRED, version).await, None);
        assert_eq!(cluster.leader_of(TOPIC, 0).await, 0);
        assert_eq!(
            elect(&client, PREFERRED, version).await,
            Some(ResponseError::ElectionNotNeeded)
        );
    }

    write(&cluster, "on both").await;
    cluster.stop_node(1).await;
    write(&cluster, "given up").await;
    cluster.stop_node(0).await;
    cluster.start_node(1).await;
    cluster.wait_for(TOPIC, 0, |now| now.leader.is_none()).await;
    assert_eq!(elect(&client, UNCLEAN, 2).await, None);
    write(&cluster, "next").await;
    cluster.start_node(0).await;
    wait_for_values(&cluster, &["on both", "next"]).await;
    wait_for_equal_logs(&cluster, &[0, 1]).await;
}

#[tokio::test]
async fn a_partition_moves_with_its_records_at_every_version() {
    let mut cluster = start().await;
    cluster.create_topic_on(TOPIC, &[&[0]], &[]).await;
    write(&cluster, "moved").await;
    let client = cluster.client(0).await;
    for version in client.versions::<AlterPartitionReassignmentsRequest>().await {
        let (from, to) = (version as usize, version as usize + 1);
        assert_eq!(reassign(&client, Some(&[to as i32]), version).await, None);
        cluster.wait_for(TOPIC, 0, |now| now.replicas == [to] && now.leader == Some(to)).await;
        wait_for_values(&cluster, &["moved"]).await;
        assert!(!cluster.folder(from).join(format!("{TOPIC}-0")).exists());
    }

    cluster.stop_node(1).await;
    assert_eq!(
        reassign(&client, Some(&[7]), 1).await,
        Some(ResponseError::InvalidReplicaAssignment)
    );
    assert_eq!(reassign(&client, Some(&[1]), 1).await, None);
    let listed =
        client.send(&ListPartitionReassignmentsRequest::default().with_topics(None), 0).await;
    let moving = &listed.topics[0].partitions[0];
    assert_eq!(
        (&moving.adding_replicas[..], &moving.removing_replicas[..]),
        (&[BrokerId(1)][..], &[BrokerId(2)][..])
    );
    assert_eq!(reassign(&client, None, 1).await, None);
    cluster.wait_for(TOPIC, 0, |now| now.replicas == [2]).await;
    assert_eq!(reassign(&client, None, 1).await, Some(ResponseError::NoReassignmentInProgress));
}

#[tokio::test]
async fn a_throttle_holds_a_move_back_until_it_is_lifted() {
    let cluster = TestCluster::with_roles(
        &["broker", "broker", "controller"],
        &[("replica.fetch.max.bytes", "1"), ("follower.replication.throttled.rate", "1")],
    )
    .await;
    cluster
        .create_topic_on(TOPIC, &[&[0]], &[("follower.replication.throttled.replicas", "0:1")])
        .await;
    let values = ["a", "b", "c", "d"];
    for value in values {
        write(&cluster, &value.repeat(1000)).await;
    }
    let client = cluster.client(0).await;
    assert_eq!(reassign(&client, Some(&[0, 1]), 1).await, None);
    let size = |id| {
        std::fs::metadata(cluster.folder(id).join(format!("{TOPIC}-0/{:020}.log", 0)))
            .map_or(0, |file| file.len())
    };
    eventually("the first batch is copied", async || (size(1) > 0).then_some(())).await;
    // A partition that is not throttled passes through the same fetcher meanwhile.
    cluster.create_topic_on("free", &[&[0, 1]], &[]).await;
    for value in values {
        client.write("free", 0, &[value]).await;
    }
    assert_eq!(size(1), size(0) / 4);

    let lift = incremental_alter_configs_request::AlterableConfig::default()
        .with_name(text("follower.replication.throttled.replicas"))
        .with_config_operation(1);
    let topic = incremental_alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(text(TOPIC))
        .with_configs(vec![lift]);
    client.send(&IncrementalAlterConfigsRequest::default().with_resources(vec![topic]), 1).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1]).await;
    wait_for_equal_logs(&cluster, &[0, 1]).await;
}

#[tokio::test]
async fn a_stopped_broker_is_listed_until_it_is_unregistered() {
    let mut cluster = start().await;
    cluster.stop_node(2).await;
    let client = cluster.client(0).await;
    let listed = async || {
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
        Vec::from_iter(
            client.send(&request, 2).await.brokers.iter().map(|it| (it.broker_id.0, it.is_fenced)),
        )
    };
    eventually("it shows as fenced", async || listed().await.contains(&(2, true)).then_some(()))
        .await;
    let unregister = UnregisterBrokerRequest::default().with_broker_id(BrokerId(2));
    assert_eq!(client.send(&unregister, 0).await.error_code, 0);
    assert_eq!(listed().await.len(), 2);
    assert_eq!(
        client.send(&unregister, 0).await.error_code,
        ResponseError::BrokerIdNotRegistered.code()
    );
}

#[tokio::test]
async fn a_feature_is_never_raised_past_what_ferry_has_at_any_version() {
    let cluster = start().await;
    let client = cluster.client(0).await;
    for version in client.versions::<UpdateFeaturesRequest>().await {
        for (level, error) in [(1, None), (2, Some(ResponseError::InvalidUpdateVersion))] {
            let update = update_features_request::FeatureUpdateKey::default()
                .with_feature(text("group.version"))
                .with_max_version_level(level);
            let response = client
                .send(&UpdateFeaturesRequest::default().with_feature_updates(vec![update]), version)
                .await;
            assert_eq!(ResponseError::try_from_code(response.error_code), error);
        }
    }
}

#[tokio::test]
async fn the_controller_answers_a_broker_at_every_version() {
    let cluster = start().await;
    cluster.create_topic_on(TOPIC, &[&[0]], &[]).await;
    let cluster_id =
        cluster.client(0).await.send(&DescribeClusterRequest::default(), 0).await.cluster_id;
    let controller = cluster.client(3).await;
    let mut epoch = 0;
    for version in controller.versions::<BrokerRegistrationRequest>().await {
        let request = registration(9);
        let refused =
            controller.send(&request.clone().with_cluster_id(text("other")), version).await;
        assert_eq!(refused.error_code, ResponseError::InconsistentClusterId.code());
        let response = controller.send(&request.with_cluster_id(cluster_id.clone()), version).await;
        assert_eq!(response.error_code, 0);
        epoch = response.broker_epoch;
    }
    for version in controller.versions::<BrokerHeartbeatRequest>().await {
        let beat = BrokerHeartbeatRequest::default().with_broker_id(BrokerId(9));
        let response = controller.send(&beat.clone().with_broker_epoch(epoch), version).await;
        assert_eq!(
            (response.error_code, response.is_fenced, response.is_caught_up),
            (0, true, false)
        );
        let stale = controller.send(&beat.with_broker_epoch(epoch - 1), version).await;
        assert_eq!(stale.error_code, ResponseError::StaleBrokerEpoch.code());
    }
    let topic = alter_partition_request::TopicData::default()
        .with_topic_id(cluster.client(0).await.topic_id(TOPIC).await)
        .with_partitions(vec![Default::default()]);
    for version in controller.versions::<AlterPartitionRequest>().await {
        let request =
            AlterPartitionRequest::default().with_broker_id(BrokerId(9)).with_broker_epoch(epoch);
        let response = controller.send(&request.with_topics(vec![topic.clone()]), version).await;
        let not_the_leader = ResponseError::InvalidRequest.code();
        assert_eq!(response.topics[0].partitions[0].error_code, not_the_leader);
    }
    let request =
        AllocateProducerIdsRequest::default().with_broker_id(BrokerId(9)).with_broker_epoch(epoch);
    let (first, second) = (controller.send(&request, 0).await, controller.send(&request, 0).await);
    assert_eq!(
        second.producer_id_start.0,
        first.producer_id_start.0 + i64::from(first.producer_id_len)
    );
}
