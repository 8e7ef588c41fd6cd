//! Made-up events, and raw writes: far quicker than a client library at filling a cluster.

use anyhow::{Result, ensure};
use bytes::Bytes;
use ferry_client::Connection;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Now, TopicPartition, topic_name};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use rand::Rng;
use rand::rngs::SmallRng;

/// The newest that Kafka 2.1 speaks.
const VERSION: i16 = 7;

/// Writes one batch to each partition, with `acks=all`. The broker must lead them all.
pub async fn produce(leader: &Connection, batches: &[(&TopicPartition, Bytes)]) -> Result<()> {
    let topics = batches.chunk_by(|a, b| a.0.topic == b.0.topic).map(|run| {
        let partitions = run.iter().map(|(name, batch)| {
            let data = PartitionProduceData::default().with_index(name.partition);
            data.with_records(Some(batch.clone()))
        });
        let topic = TopicProduceData::default().with_name(topic_name(&run[0].0.topic));
        topic.with_partition_data(partitions.collect())
    });
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000);
    let response = leader.send_at(&request.with_topic_data(topics.collect()), VERSION).await?;
    for answer in response.responses.iter().flat_map(|topic| &topic.partition_responses) {
        ensure!(answer.error_code == 0, "a write was refused: {answer:?}");
    }
    Ok(())
}

pub fn batch_of_one(value: &str) -> Bytes {
    BatchBuilder::new(Now::read().wall).push(None, Some(value.as_bytes())).finish().into()
}

/// About 500 bytes of JSON, which zstd shrinks to about a third.
pub fn event(random: &mut SmallRng) -> String {
    const KINDS: [&str; 4] = ["page_view", "add_to_cart", "checkout", "search"];
    const COUNTRIES: [&str; 5] = ["DE", "US", "BR", "IN", "JP"];
    let [id, session, trace, device, token, signature] = random.random::<[u128; 6]>();
    format!(
        "{{\"id\":\"{id:032x}\",\"type\":\"{}\",\"time\":{},\"user\":{},\"country\":\"{}\",\
         \"session\":\"{session:032x}\",\"trace\":\"{trace:032x}\",\"device\":\"{device:032x}\",\
         \"path\":\"/catalog/items/{}?token={token:032x}\",\"price_cents\":{},\"quantity\":{},\
         \"agent\":\"Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/{}.0\",\
         \"signature\":\"{signature:032x}\"}}",
        KINDS[random.random_range(0..KINDS.len())],
        random.random_range(1_700_000_000_000_u64..1_700_100_000_000),
        random.random_range(0..10_000_000),
        COUNTRIES[random.random_range(0..COUNTRIES.len())],
        random.random_range(0..1_000_000),
        random.random_range(0..100_000),
        random.random_range(1..10),
        random.random_range(100..140),
    )
}
