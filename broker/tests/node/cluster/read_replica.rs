//! Consumers that read from a follower in their rack.

use ferry_metadata::config::keys::RACK_AWARE_SELECTOR;
use ferry_wire::text;
use kafka_protocol::ResponseError::NotLeaderOrFollower;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::*;
use crate::support::{fetch_request, produce_request, values};

/// Broker 0 leads. Each broker is in a rack of its own.
async fn in_racks(selector: &str) -> TestCluster {
    let settings = [("broker.rack", "r{id}"), ("replica.selector.class", selector)];
    let roles = ["broker", "broker", "broker", "controller"];
    let cluster = TestCluster::with_roles(&roles, &settings).await;
    cluster.create_topic_on(TOPIC, &[&[0, 1, 2]], &[("min.insync.replicas", "3")]).await;
    write(&cluster, "a").await;
    cluster
}

async fn fetch(cluster: &TestCluster, broker: usize, rack: &str, offset: i64) -> PartitionData {
    let request = fetch_request(TOPIC, &[(0, offset)]).with_rack_id(text(rack));
    cluster.client(broker).await.send(&request, 12).await.responses.remove(0).partitions.remove(0)
}

fn read(data: &PartitionData) -> Vec<String> {
    values(data.records.as_deref().unwrap_or_default())
}

#[tokio::test]
async fn the_leader_names_a_follower_in_the_rack_which_serves_only_what_is_committed() {
    let mut cluster = in_racks(RACK_AWARE_SELECTOR).await;
    let sent_on = fetch(&cluster, 0, "r1", 0).await;
    assert_eq!((sent_on.preferred_read_replica.0, read(&sent_on).len()), (1, 0));
    for rack in ["r0", "elsewhere", ""] {
        let served = fetch(&cluster, 0, rack, 0).await;
        assert_eq!((served.preferred_read_replica.0, read(&served)), (-1, vec!["a".into()]));
    }
    let has_it = async || (read(&fetch(&cluster, 1, "r1", 0).await) == ["a"]).then_some(());
    eventually("the follower serves the record", has_it).await;
    for (rack, offset) in [("", 0), ("r1", 99)] {
        assert_eq!(fetch(&cluster, 1, rack, offset).await.error_code, NotLeaderOrFollower.code());
    }

    cluster.stop_node(2).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1]).await;
    assert_eq!(read(&fetch(&cluster, 0, "r2", 0).await), ["a"]);
    let uncommitted = produce_request(TOPIC, 0, batch(&["b"])).with_acks(1);
    cluster.client(0).await.send(&uncommitted, 9).await;
    wait_for_equal_logs(&cluster, &[0, 1]).await;
    assert_eq!(read(&fetch(&cluster, 1, "r1", 0).await), ["a"]);
}

#[tokio::test]
async fn without_the_selector_only_the_leader_serves() {
    let cluster = in_racks("com.example.Selector").await;
    assert_eq!(read(&fetch(&cluster, 0, "r1", 0).await), ["a"]);
    assert_eq!(fetch(&cluster, 1, "r1", 0).await.error_code, NotLeaderOrFollower.code());
}
