//! Going back to an old cluster at the same offsets, and keeping it warm.

mod mirror_back;
mod rollback;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferry_client::ConfigResource;
use ferry_compat_tests::{Client, Isolation, eventually};
use ferry_mirror::replay::VERIFICATION;
use ferry_wire::{NodeId, TopicPartition};

use crate::equality::check_equal;

const CUTOVER: [&str; 5] = [
    "create_mirror",
    "discover_topics",
    "fence_source: { method: size_limit, quiet_for: 0s }",
    "wait_for_zero_lag: { quiet_for: 0s }",
    "stop_mirror",
];

/// Readers of either kind get the same from both sides: offsets, keys, values, headers and times.
async fn check_same_records(old: &Client, new: &Client, topics: &[&str]) -> Result<()> {
    for partition in new.partitions(topics).await? {
        let ends = (old.offsets(&partition).await?.end, new.offsets(&partition).await?.end);
        ensure!(ends.0 == ends.1, "{partition} ends at {ends:?}");
    }
    for isolation in [Isolation::ReadUncommitted, Isolation::ReadCommitted] {
        check_equal(&new.read(topics, isolation).await?, &old.read(topics, isolation).await?)?;
    }
    Ok(())
}

/// Two transactions overlap, with plain records between theirs, and every other one is aborted.
async fn write_transactions(
    client: &Client,
    partition: &TopicPartition,
    rounds: usize,
) -> Result<()> {
    let brisk =
        [("linger.ms", "0"), ("retry.backoff.ms", "5"), ("reconnect.backoff.max.ms", "500")];
    let plain = client.writer(&[&brisk[..], &[("enable.idempotence", "true")]].concat())?;
    let tills = [
        client.transactor_with("left", &brisk).await?,
        client.transactor_with("right", &brisk).await?,
    ];
    for round in 0..rounds {
        for (side, till) in tills.iter().enumerate() {
            till.begin()?;
            till.write(partition, (0..3).map(|n| format!("{round} {side} {n}"))).await?;
            plain.write(partition, [format!("{round} between")]).await?;
        }
        for (side, till) in tills.iter().enumerate() {
            if (round >> side) % 2 == 0 { till.commit().await? } else { till.abort().await? }
        }
    }
    // A transaction ends before its marker is written.
    eventually("the last markers", async || {
        let log = client.raw_log(partition).await?;
        let open = log.batches().filter(|it| it.is_transactional());
        let last = BTreeMap::from_iter(open.map(|it| (it.producer_id(), it.is_control())));
        ensure!(last.values().all(|has_ended| *has_ended));
        Ok(())
    })
    .await
}

/// It is `None` before Kafka 3.6.
async fn verification(client: &Client) -> Result<Option<String>> {
    let broker = ConfigResource::Broker(NodeId(client.metadata().await?.brokers[0].node_id.0));
    let mut configs =
        client.cluster()?.describe_configs(std::slice::from_ref(&broker)).await.all()?;
    Ok(configs.remove(&broker).and_then(|mut it| it.remove(VERIFICATION)?.value))
}

async fn await_verification(client: &Client, wanted: Option<String>) -> Result<()> {
    eventually("the source's own setting", async || {
        ensure!(verification(client).await? == wanted);
        Ok(())
    })
    .await
}
