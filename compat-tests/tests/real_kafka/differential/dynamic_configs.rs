//! Ferry takes the configs that Kafka 4.4 lets an operator change while it runs.

use anyhow::Result;
use ferry_compat_tests::{Ferry, KAFKA_4_4, Kafka};
use ferry_wire::text;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

const BROKER: i8 = 4;

#[tokio::test]
async fn every_dynamic_config_of_kafka_is_taken_with_the_value_that_kafka_has() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_4_4).await?, Ferry::start().await?);
    let id = kafka.client().metadata().await?.brokers[0].node_id.0;
    let resource = DescribeConfigsResource::default()
        .with_resource_type(BROKER)
        .with_resource_name(text(id.to_string()))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let mut dynamic =
        kafka.client().connect().await?.send(&request).await?.results.remove(0).configs;
    dynamic.retain(|config| !config.read_only);
    assert!(dynamic.len() > 80, "{}", dynamic.len());

    let file = ferry_client::read_properties(ferry.config_file())?;
    let own_listeners = text(&file["listeners"]);
    let (connection, mut refused) = (ferry.client().connect().await?, Vec::new());
    for config in dynamic {
        let name = config.name.to_string();
        let is_store = name.starts_with("ssl.key") || name.starts_with("ssl.trust");
        let prefix = if is_store { "listener.name.plaintext." } else { "" };
        let is_text = is_store || config.is_sensitive || [2, 7, 8].contains(&config.config_type);
        let value = match &*name {
            // Both take it only for all brokers at once.
            "min.insync.replicas" => continue,
            // It names the broker's own ports.
            "listeners" => own_listeners.clone(),
            _ => config.value.unwrap_or(text(if is_text { "" } else { "1000" })),
        };
        let change = AlterableConfig::default().with_name(text(format!("{prefix}{name}")));
        let resource = AlterConfigsResource::default()
            .with_resource_type(BROKER)
            .with_resource_name(text("1"))
            .with_configs(vec![change.with_value(Some(value))]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let answer = connection.send(&request.with_validate_only(true)).await?.responses.remove(0);
        refused.extend((answer.error_code != 0).then_some((name, answer.error_message)));
    }
    assert!(refused.is_empty(), "{refused:#?}");
    Ok(())
}
