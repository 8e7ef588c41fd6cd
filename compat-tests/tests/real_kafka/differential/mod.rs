//! Sends the same requests to Apache Kafka 4.4 and to Ferry, and compares the answers field by field.

mod admin;
mod apis;
mod dynamic_configs;
mod groups;
mod probe;
mod records;
mod transactions;

use anyhow::Result;
use ferry_compat_tests::{Client, Ferry, KAFKA_4_4, Kafka};
use probe::Probe;

/// The requests that Ferry answers differently on purpose. Each must still differ.
const ON_PURPOSE: &[(&str, &str)] = &[
    ("the topic config max.decompressed.message.bytes", "256 MiB by default, not 2 GiB"),
    ("write it again", "Kafka gives a retry a log append time even on a CreateTime topic"),
];

async fn transcript(client: Client) -> Result<Vec<(String, String)>> {
    let mut probe = Probe::new(&client).await?;
    admin::topics(&mut probe).await?;
    admin::configs(&mut probe).await?;
    records::writes(&mut probe).await?;
    records::reads(&mut probe).await?;
    groups::offsets(&mut probe).await?;
    groups::classic(&mut probe).await?;
    groups::consumer_protocol(&mut probe).await?;
    transactions::run(&mut probe).await?;
    Ok(probe.transcript)
}

#[tokio::test]
async fn ferry_answers_as_kafka_does() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_4_4).set("auto.create.topics.enable", "false").start().await?;
    let like_kafka = [
        ("auto.create.topics.enable", "false"),
        ("node.id", "0"),
        ("controller.quorum.voters", ""),
    ];
    let ferry = Ferry::start_with(&like_kafka).await?;
    let (expected, found) =
        tokio::try_join!(transcript(kafka.client()), transcript(ferry.client()))?;
    assert_eq!(expected.len(), found.len());

    let mut report = String::new();
    for ((request, kafka), (_, ferry)) in expected.iter().zip(&found) {
        let on_purpose = ON_PURPOSE.iter().any(|(listed, _)| listed == request);
        if (kafka != ferry) != on_purpose {
            report += &format!(
                "\n{request}\n  Kafka: {}\n  Ferry: {}",
                excerpt(kafka, ferry),
                excerpt(ferry, kafka)
            );
        }
    }
    assert!(report.is_empty(), "the answers do not differ as listed:{report}");
    println!("compared the answers to {} requests", expected.len());
    Ok(())
}

/// The part of `answer` around its first difference from `other`.
fn excerpt(answer: &str, other: &str) -> String {
    let same = answer.chars().zip(other.chars()).take_while(|(a, b)| a == b).count();
    answer.chars().skip(same.saturating_sub(70)).take(260).collect()
}
