//! The manual's table of APIs says what Kafka 4.4 and Ferry advertise.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Ferry, Java, KAFKA_4_4, Kafka};
use kafka_protocol::messages::ApiVersionsRequest;

const MANUAL: &str = include_str!("../../../../docs/compatibility.md");

/// The versions of each API on any of the listeners.
async fn advertised(addresses: [&str; 2]) -> Result<BTreeMap<i16, String>> {
    let mut apis = BTreeMap::new();
    for address in addresses {
        let connection = Client::new(address.into()).connect().await?;
        for api in connection.send_at(&ApiVersionsRequest::default(), 0).await?.api_keys {
            let (min, max) = (api.min_version, api.max_version);
            apis.entry(api.api_key).or_insert(if min == max {
                min.to_string()
            } else {
                format!("{min} to {max}")
            });
        }
    }
    Ok(apis)
}

#[tokio::test]
async fn the_manual_lists_each_api_of_kafka_as_served_or_not() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_4_4).await?, Ferry::start().await?);
    let config = ferry_client::read_properties(ferry.config_file())?;
    let controller = config["controller.quorum.voters"].trim_start_matches("1@");
    let ours = advertised([&ferry.bootstrap(), controller]).await?;
    let theirs = advertised([&kafka.bootstrap(), &kafka.metadata_address()]).await?;
    let names = Java::new(KAFKA_4_4, "NameApis.java").run().await?.success()?.stdout;
    let mut table = String::new();
    for (key, versions) in &theirs {
        let name = names
            .lines()
            .find_map(|line| line.strip_prefix(&format!("{key} ")))
            .context("no name")?;
        table += &format!(
            "| {key} | {name} | {versions} | {} |\n",
            ours.get(key).map_or("not served", |it| it)
        );
    }
    let served = theirs.keys().filter(|key| ours.contains_key(key)).count();
    let count = format!("Ferry serves {served} of the {} APIs", theirs.len());
    ensure!(MANUAL.contains(&table) && MANUAL.contains(&count), "it should say:\n{count}\n{table}");
    Ok(())
}
