//! DescribeConfigs and ListConfigResources.

use ferry_metadata::ClusterImage;
use ferry_metadata::config::{
    BROKER_CONFIGS, Definition, Resource, Setting, Source, TOPIC_CONFIGS,
};
use ferry_metadata::names::check_topic_name;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, text};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    DescribeConfigsRequest, DescribeConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse,
};

use super::configs::local_resource;
use super::{Context, Handler, invalid, outcome};

/// Each resource's answer takes some 10 KB, from a few bytes of request.
const MAX_RESOURCES: usize = 20_000;

impl Handler for DescribeConfigsRequest {
    async fn handle(self, context: &Context) -> DescribeConfigsResponse {
        let image = context.services.metadata.image();
        let limit = MAX_RESOURCES.max(image.topics().count() + 2);
        let results = self.resources.into_iter().enumerate().map(|(index, asked)| {
            let configs = if index < limit {
                describe(context, &image, &asked, self.include_synonyms)
            } else {
                let message = format!("Describe at most {limit} resources in one request.");
                Err(invalid(message))
            };
            let (code, message) = outcome(&configs);
            DescribeConfigsResult::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name)
                .with_error_code(code)
                .with_error_message(message)
                .with_configs(configs.unwrap_or_default())
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }
}

fn describe(
    context: &Context,
    image: &ClusterImage,
    asked: &DescribeConfigsResource,
    with_synonyms: bool,
) -> Result<Vec<DescribeConfigsResourceResult>, ApiError> {
    let resource = local_resource(
        context,
        Operation::DescribeConfigs,
        asked.resource_type,
        &asked.resource_name,
    )?;
    let broker = context.services.settings.layers(image);
    let (layers, definitions) = match &resource {
        Resource::Topic(name) => {
            check_topic_name(name)?;
            (broker.for_topic(&image.existing_topic(name)?.configs), TOPIC_CONFIGS)
        }
        _ => (broker, &BROKER_CONFIGS[..]),
    };
    let keys = asked.configuration_keys.as_deref().unwrap_or_default();
    let wanted =
        definitions.iter().filter(|one| keys.is_empty() || keys.iter().any(|key| key == one.name));
    let configs = wanted.filter_map(|definition| {
        let mut settings = layers.settings(definition);
        if resource == Resource::AllBrokers {
            settings.retain(|setting| setting.source == Source::AllBrokers);
            settings.first()?;
        }
        Some(entry(definition, &settings, with_synonyms))
    });
    Ok(configs.collect())
}

fn entry(
    definition: &Definition,
    settings: &[Setting<'_>],
    with_synonyms: bool,
) -> DescribeConfigsResourceResult {
    let synonyms = settings.iter().filter(|_| with_synonyms).map(|setting| {
        DescribeConfigsSynonym::default()
            .with_name(setting.name.into())
            .with_value(Some(text(setting.text)))
            .with_source(setting.source as i8)
    });
    let in_force = settings.first();
    DescribeConfigsResourceResult::default()
        .with_name(definition.name.into())
        .with_value(in_force.map(|setting| text(setting.value())))
        .with_config_source(in_force.map_or(Source::Default, |setting| setting.source) as i8)
        .with_read_only(!definition.dynamic)
        .with_config_type(definition.wire_type())
        .with_documentation(None)
        .with_synonyms(synonyms.collect())
}

impl Handler for ListConfigResourcesRequest {
    async fn handle(self, context: &Context) -> ListConfigResourcesResponse {
        let image = context.services.metadata.image();
        let topics = image.topics().map(|topic| Resource::Topic(topic.name.to_string()));
        let resources = (topics
            .chain(image.live_brokers().map(|broker| Resource::Broker(broker.id))))
        .map(|resource| resource.to_wire())
        .filter(|(kind, _)| self.resource_types.is_empty() || self.resource_types.contains(kind))
        .map(|(kind, name)| {
            ConfigResource::default().with_resource_type(kind).with_resource_name(text(name))
        });
        ListConfigResourcesResponse::default().with_config_resources(resources.collect())
    }
}
