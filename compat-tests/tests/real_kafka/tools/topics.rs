//! `kafka-topics` and `kafka-configs`.

use anyhow::Result;
use ferry_compat_tests::Ferry;

use super::{check_says, printed};

const TOPICS: &str = "TopicCommand";
const CONFIGS: &str = "ConfigCommand";

#[tokio::test]
async fn a_topic_from_creation_to_deletion() -> Result<()> {
    let ferry = Ferry::start().await?;
    ferry.client().create_topic("other", 1, &[]).await?;
    let create = "--create --topic orders --partitions 2 --config retention.ms=60000";
    assert_eq!(printed(&ferry, TOPICS, create).await?, "Created topic orders.\n");
    check_says(&ferry, TOPICS, create, "Topic 'orders' already exists").await?.exited(1)?;
    printed(&ferry, TOPICS, "--alter --topic orders --partitions 3").await?;

    let description = printed(&ferry, TOPICS, "--describe --topic orders").await?;
    let lines: Vec<_> = description.lines().collect();
    assert_eq!(lines.len(), 4, "{description}");
    assert!(lines[0].contains("PartitionCount: 3\tReplicationFactor: 1"), "{description}");
    assert!(lines[0].contains("retention.ms=60000"), "{description}");
    for (number, line) in lines[1..].iter().enumerate() {
        let expected = format!("Partition: {number}\tLeader: 1\tReplicas: 1\tIsr: 1");
        assert!(line.contains(&expected), "{description}");
    }

    printed(&ferry, TOPICS, "--delete --topic orders").await?;
    assert_eq!(printed(&ferry, TOPICS, "--list").await?, "other\n");
    Ok(())
}

#[tokio::test]
async fn configs_of_topics_and_brokers() -> Result<()> {
    let ferry = Ferry::start().await?;
    let client = ferry.client();
    client.create_topic("orders", 1, &[("retention.ms", "60000")]).await?;

    let alter = "--alter --topic orders --delete-config retention.ms \
                 --add-config cleanup.policy=[compact,delete]";
    check_says(&ferry, CONFIGS, alter, "Completed updating config for topic orders").await?;
    let nonsense = "--alter --topic orders --add-config retention.ms=soon";
    check_says(&ferry, CONFIGS, nonsense, "InvalidConfigurationException").await?.exited(1)?;
    let described = printed(&ferry, CONFIGS, "--describe --topic orders").await?;
    let expected = "cleanup.policy=compact,delete sensitive=false synonyms={DYNAMIC_TOPIC_CONFIG:\
                    cleanup.policy=compact,delete, DEFAULT_CONFIG:log.cleanup.policy=delete}";
    assert_eq!(Vec::from_iter(described.lines().skip(1).map(str::trim)), [expected]);

    let alter = "--alter --broker-defaults --add-config log.retention.ms=7200000";
    check_says(&ferry, CONFIGS, alter, "Completed updating default config for brokers").await?;
    let inherited = "synonyms={DYNAMIC_DEFAULT_BROKER_CONFIG:log.retention.ms=7200000";
    check_says(&ferry, CONFIGS, "--describe --broker 1 --all", inherited).await?.success()?;
    assert_eq!(client.topic_configs("orders").await?["retention.ms"], "7200000");
    Ok(())
}
