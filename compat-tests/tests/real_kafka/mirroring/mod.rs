//! Cluster mirroring from real sources, steered with `kafka-cluster-mirrors`.

mod changing_source;
mod disaster;
mod elections;
mod following;
mod matrix;
mod old_data;
mod quota;
mod racks;
mod sessions;
mod tiered;
mod topologies;

use anyhow::Result;
use ferry_compat_tests::{Client, Ferry, Isolation, eventually};
use ferry_wire::mirror::FailureKind;

/// Refreshes and retries come soon, and outlast a source's restart.
const BRISK: [(&str, &str); 3] = [
    ("mirror.metadata.refresh.interval.ms", "500"),
    ("mirror.failed.retry.max.backoff.ms", "500"),
    ("mirror.failed.retry.max.attempts", "1000"),
];

/// Creates the mirror "m" and starts topics.
async fn mirror(ferry: &Ferry, source: &str, topics: &str, more: &[(&str, &str)]) -> Result<()> {
    ferry.create_mirror("m", source, more).await?;
    ferry.mirrors(&["--start", "--mirror", "m", "--topics", topics]).await?.success().map(drop)
}

/// An action on all topics of the mirror "m".
async fn steer(ferry: &Ferry, action: &str) -> Result<()> {
    ferry.mirrors(&[action, "--mirror", "m"]).await?.success().map(drop)
}

/// Waits for a failure that is not retried, and returns its message.
async fn failure(ferry: &Ferry, topic: &str, kind: FailureKind) -> Result<String> {
    let failed = ferry.mirrored(topic, |it| it.needs_operator).await?;
    assert_eq!(failed.failure, kind, "{failed:?}");
    Ok(failed.error_message.unwrap_or_default())
}

/// Waits until a `read_committed` consumer gets exactly these values.
async fn comes_to_hold(client: &Client, topic: &str, expected: &[impl AsRef<str>]) -> Result<()> {
    eventually(&format!("the values of {topic}"), async || {
        let found = client.values(topic, Isolation::ReadCommitted).await?;
        anyhow::ensure!(found.iter().eq(expected.iter().map(AsRef::as_ref)), "it has {found:?}");
        Ok(())
    })
    .await
}
