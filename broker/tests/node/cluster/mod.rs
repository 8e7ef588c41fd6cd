//! Several embedded nodes.

mod admin;
mod coordinators;
pub mod damage;
mod quorum;
mod read_replica;
mod replication;
mod voters;

use kafka_protocol::ResponseError;

use crate::support::{TestCluster, batch, eventually};

const TOPIC: &str = "orders";

/// Writes to partition 0 with `acks=all`, at whichever broker leads it.
async fn write(cluster: &TestCluster, value: &str) -> i64 {
    eventually("a write is acknowledged", async || {
        let leader = cluster.client(cluster.leader_of(TOPIC, 0).await).await;
        let answer = leader.produce(TOPIC, 0, batch(&[value])).await;
        let error = ResponseError::try_from_code(answer.error_code);
        assert!(error.is_none_or(|error| error.is_retriable()), "{answer:?}");
        error.is_none().then_some(answer.base_offset)
    })
    .await
}

/// Waits until the leader of partition 0 serves exactly these values. A retry may have repeated one.
async fn wait_for_values(cluster: &TestCluster, expected: &[&str]) {
    use ferry_client::Isolation::ReadUncommitted;
    let (admin, partition) = (cluster.admin(), ferry_wire::TopicPartition::new(TOPIC, 0));
    eventually(&format!("the leader serves {expected:?}"), async || {
        let fetched =
            admin.fetch(&partition, ferry_wire::Offset(0), 1 << 20, ReadUncommitted).await;
        let mut values = crate::support::values(&fetched.ok()?.records);
        values.dedup();
        (values == expected).then_some(())
    })
    .await;
}

/// Waits until these brokers have the same, non-empty first segment of partition 0.
async fn wait_for_equal_logs(cluster: &TestCluster, ids: &[usize]) {
    let segment = format!("{TOPIC}-0/00000000000000000000.log");
    let read = |id: &usize| std::fs::read(cluster.folder(*id).join(&segment)).ok();
    eventually("the replicas are equal", async || {
        let logs: Vec<_> = ids.iter().map(read).collect::<Option<_>>()?;
        logs.iter().all(|log| !log.is_empty() && *log == logs[0]).then_some(())
    })
    .await;
}
