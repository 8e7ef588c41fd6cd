//! Whole applications that promise exactly-once results keep that promise on Ferry.

mod connect;
mod copier;
mod flink;
mod streams;
mod text;

use anyhow::Result;
use ferry_compat_tests::{Client, Playbook};

/// The sum of a topic's end offsets, which tells how far its writer has come.
async fn progress(client: &Client, topic: &str) -> Result<i64> {
    let mut sum = 0;
    for partition in client.partitions(&[topic]).await? {
        sum += client.offsets(&partition).await?.end.0;
    }
    Ok(sum)
}

/// Moves everything, once the applications have stopped.
async fn migrate_at_rest(source: &Client, destination: &Client) -> Result<()> {
    let steps = [
        "create_mirror",
        "discover_topics",
        "wait_for_zero_lag",
        "verify_data",
        "stop_mirror: { timeout: 4m }",
        "verify_offsets",
        "verify_groups",
    ];
    let playbook = Playbook::new(source.bootstrap(), destination.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success().map(drop)
}
