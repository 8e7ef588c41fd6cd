//! Whole applications that promise exactly-once results keep that promise on Ferry.

mod connect;
mod copier;
mod streams;

use anyhow::Result;
use ferry_compat_tests::Client;

/// The sum of a topic's end offsets, which tells how far its writer has come.
async fn progress(client: &Client, topic: &str) -> Result<i64> {
    let mut sum = 0;
    for partition in client.partitions(&[topic]).await? {
        sum += client.offsets(&partition).await?.end.0;
    }
    Ok(sum)
}
