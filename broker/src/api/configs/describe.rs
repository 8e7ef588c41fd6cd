//! DescribeConfigs and ListConfigResources.

use std::collections::BTreeSet;

use ferry_metadata::ClusterImage;
use ferry_metadata::config::{
    BROKER_CONFIGS, Definition, GROUP_CONFIGS, IDLE_CONFIGS, Resource, Setting, Source,
    TOPIC_CONFIGS, is_dynamic_listener_key,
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

use super::{documentation, local_resource, loggers};
use crate::api::{Context, Handler, invalid, outcome};
use crate::config::{is_listener_key, listener_keys, may_show};

/// The codes of these types in DescribeConfigs.
const STRING: i8 = 2;
const PASSWORD: i8 = 9;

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
            let mut configs = configs.unwrap_or_default();
            for config in configs.iter_mut().filter(|_| self.include_documentation) {
                config.documentation = documentation::of(&config.name).map(Into::into);
            }
            DescribeConfigsResult::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name)
                .with_error_code(code)
                .with_error_message(message)
                .with_configs(configs)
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
    let keys = asked.configuration_keys.as_deref().unwrap_or_default();
    let is_wanted = |name: &str| keys.is_empty() || keys.iter().any(|key| key == name);
    if asked.resource_type == loggers::RESOURCE_TYPE {
        let mut levels = loggers::describe(context, &asked.resource_name)?;
        levels.retain(|logger| is_wanted(&logger.name));
        return Ok(levels);
    }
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
        Resource::Group(_) => (broker.for_group(image.configs(&resource)), GROUP_CONFIGS),
        _ => (broker, &BROKER_CONFIGS[..]),
    };
    let is_broker = matches!(resource, Resource::Broker(_) | Resource::AllBrokers);
    let idle = IDLE_CONFIGS.iter().filter(|it| is_broker && !layers.settings(it).is_empty());
    let wanted = definitions.iter().chain(idle).filter(|one| is_wanted(one.name));
    let mut configs = Vec::from_iter(wanted.filter_map(|definition| {
        let mut settings = layers.settings(definition);
        if resource == Resource::AllBrokers {
            settings.retain(|setting| setting.source == Source::AllBrokers);
            settings.first()?;
        }
        Some(entry(definition, &settings, with_synonyms))
    }));
    if let Resource::Broker(_) = resource {
        let secure = security_entries(context, image, with_synonyms);
        configs.extend(secure.into_iter().filter(|it| is_wanted(&it.name)));
    }
    Ok(configs)
}

/// The keys of TLS and logins, as they were written. Secrets have no value here.
fn security_entries(
    context: &Context,
    image: &ClusterImage,
    with_synonyms: bool,
) -> Vec<DescribeConfigsResourceResult> {
    let config = &context.services.config;
    let layers = [
        (Source::ThisBroker, image.configs(&Resource::Broker(config.node_id))),
        (Source::File, &config.origin.merged),
    ];
    let is_secure = |key: &&str| {
        let tails = key.match_indices('.').map(|(place, _)| &key[place + 1..]);
        key.starts_with("listener.name.") && tails.into_iter().any(is_listener_key)
    };
    let set = layers.iter().flat_map(|(_, layer)| layer.keys().map(String::as_str));
    let mut names = BTreeSet::from_iter(set.filter(is_secure));
    listener_keys().for_each(|key| _ = names.insert(key));
    let entries = names.into_iter().map(|name| {
        let found = layers.iter().filter_map(|(source, layer)| Some((*source, layer.get(name)?)));
        let found = Vec::from_iter(found);
        let is_sensitive = !may_show(name, "") || found.iter().any(|it| !may_show(name, it.1));
        let shown = |value: &String| (!is_sensitive).then(|| text(value));
        let synonyms = found.iter().filter(|_| with_synonyms).map(|(source, value)| {
            DescribeConfigsSynonym::default()
                .with_name(text(name))
                .with_value(shown(value))
                .with_source(*source as i8)
        });
        DescribeConfigsResourceResult::default()
            .with_name(text(name))
            .with_value(found.first().and_then(|(_, value)| shown(value)))
            .with_config_source(found.first().map_or(Source::Default, |it| it.0) as i8)
            .with_read_only(!is_dynamic_listener_key(name))
            .with_is_sensitive(is_sensitive)
            .with_config_type(if is_sensitive { PASSWORD } else { STRING })
            .with_documentation(None)
            .with_synonyms(synonyms.collect())
    });
    entries.collect()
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
        let brokers = image.live_brokers().map(|broker| Resource::Broker(broker.id));
        let groups = image.group_configs().map(|(name, _)| Resource::Group(name.into()));
        let loggers = image.live_brokers().map(|it| (loggers::RESOURCE_TYPE, it.id.to_string()));
        let resources = (topics.chain(brokers).chain(groups))
            .map(|resource| resource.to_wire())
            .chain(loggers)
            .filter(|(kind, _)| {
                self.resource_types.is_empty() || self.resource_types.contains(kind)
            })
            .map(|(kind, name)| {
                ConfigResource::default().with_resource_type(kind).with_resource_name(text(name))
            });
        ListConfigResourcesResponse::default().with_config_resources(resources.collect())
    }
}
