//! `kafka-consumer-groups`.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, Jvm};
use ferry_wire::{Offset, TopicPartition};

use super::{check_says, columns, printed, tool};

const GROUPS: &str = "consumer.group.ConsumerGroupCommand";
const PLACES: &[&str] = &["GROUP", "TOPIC", "PARTITION", "CURRENT-OFFSET", "LOG-END-OFFSET", "LAG"];

#[tokio::test]
async fn live_groups_of_both_protocols_are_described_and_protected() -> Result<()> {
    let ferry = Ferry::start().await?;
    write_orders(&ferry.client()).await?;
    let _members = (member(&ferry, "classic").await?, member(&ferry, "consumer").await?);

    let listed = printed(&ferry, GROUPS, "--list --state --type").await?;
    let expected = ["classic Classic Stable", "consumer Consumer Stable"];
    assert_eq!(columns(&listed, &["GROUP", "TYPE", "STATE"]), expected);

    for group in ["classic", "consumer"] {
        let described = printed(&ferry, GROUPS, &format!("--describe --group {group}")).await?;
        let expected = [format!("{group} orders 0 10 10 0"), format!("{group} orders 1 4 4 0")];
        assert_eq!(columns(&described, PLACES), expected);
        let owners = columns(&described, &["HOST", "CLIENT-ID"]);
        assert_eq!(owners, ["/127.0.0.1 console-consumer"; 2]);
    }

    let delete = "--delete --group classic --group consumer";
    let output = tool(&ferry, GROUPS, delete).run().await?;
    assert_eq!(output.text().matches("GroupNotEmptyException").count(), 2, "{output}");
    Ok(())
}

#[tokio::test]
async fn an_idle_group_is_reset_and_deleted() -> Result<()> {
    let ferry = Ferry::start().await?;
    let client = ferry.client();
    write_orders(&client).await?;
    client.read_as_group("billing", &["orders"], "earliest", 100).await?;

    let reset = "--reset-offsets --group billing --topic orders --shift-by -6 --execute";
    let moved = printed(&ferry, GROUPS, reset).await?;
    assert_eq!(columns(&moved, &["PARTITION", "NEW-OFFSET"]), ["0 4", "1 0"]);
    let forget = "--delete-offsets --group billing --topic orders:1";
    check_says(&ferry, GROUPS, forget, "Successful").await?;
    let described = printed(&ferry, GROUPS, "--describe --group billing").await?;
    let table = &described[described.find("GROUP").unwrap_or(0)..];
    assert_eq!(columns(table, PLACES), ["billing orders 0 4 10 6"]);

    check_says(&ferry, GROUPS, "--delete --group billing", "('billing') was successful").await?;
    assert_eq!(client.committed("billing", &TopicPartition::new("orders", 0)).await?, None);
    Ok(())
}

async fn write_orders(client: &Client) -> Result<()> {
    client.create_topic("orders", 2, &[]).await?;
    for (number, length) in [(0, 10), (1, 4)] {
        let orders = (0..length).map(|n| format!("order-{n}"));
        client.writer(&[])?.write(&TopicPartition::new("orders", number), orders).await?;
    }
    Ok(())
}

/// A console consumer that has read all orders, in a group that is named after its protocol.
async fn member(ferry: &Ferry, protocol: &str) -> Result<Jvm> {
    let consume = format!(
        "--topic orders --from-beginning --group {protocol} \
         --command-property group.protocol={protocol} \
         --command-property auto.commit.interval.ms=200"
    );
    let member = tool(ferry, "consumer.ConsoleConsumer", &consume).spawn().await?;
    for (number, end) in [(0, 10), (1, 4)] {
        let has_committed = async || {
            let partition = TopicPartition::new("orders", number);
            let place = ferry.client().committed(protocol, &partition).await?;
            ensure!(place == Some(Offset(end)), "it is at {place:?}");
            Ok(())
        };
        member.until("the orders to be consumed", has_committed).await?;
    }
    Ok(member)
}
