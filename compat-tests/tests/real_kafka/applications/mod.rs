//! Whole applications that promise exactly-once results keep that promise on Ferry.

mod connect;
mod copier;
mod streams;

use anyhow::Result;
use ferry_compat_tests::{Client, Isolation};

/// The values in a topic, by partition and offset.
pub async fn values(client: &Client, topic: &str, isolation: Isolation) -> Result<Vec<String>> {
    let records = client.read(&[topic], isolation).await?;
    Ok(records.into_iter().map(|record| record.value.unwrap_or_default()).collect())
}

/// The sum of a topic's end offsets, which tells how far its writer has come.
async fn progress(client: &Client, topic: &str) -> Result<i64> {
    let mut sum = 0;
    for partition in client.partitions(&[topic]).await? {
        sum += client.offsets(&partition).await?.end.0;
    }
    Ok(sum)
}
