//! AlterConfigs and IncrementalAlterConfigs.

use ferry_metadata::ConfigChange;
use ferry_metadata::config::{Overrides, Resource};
use ferry_wire::ApiError;
use ferry_wire::security::Operation;
use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::access::On;
use super::{Context, Handler, duplicates, invalid, outcome};
use crate::config::ListenerKind;

/// A resource whose configs this broker can speak for, and on which `operation` is allowed.
pub(super) fn local_resource(
    context: &Context,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<Resource, ApiError> {
    let resource = Resource::from_wire(kind, name)?;
    let is_topic = matches!(resource, Resource::Topic(_));
    context.check(operation, if is_topic { On::Topic(name) } else { On::Cluster })?;
    match resource {
        Resource::Broker(id)
            if id != context.services.id() && context.peer.kind == ListenerKind::Broker =>
        {
            Err(invalid(format!(
                "This is broker {}: send the request to broker {id}.",
                context.services.id()
            )))
        }
        resource => Ok(resource),
    }
}

/// Resolves each (type, name, keys) of a request, refusing whatever it names twice.
fn resolve<'a>(
    context: &Context,
    asked: Vec<(i8, &str, Vec<&'a StrBytes>)>,
) -> Vec<Result<Resource, ApiError>> {
    let repeated = duplicates(asked.iter().map(|(kind, name, _)| (*kind, *name)));
    let resolve_one = |(kind, name, keys): (i8, &str, Vec<&'a StrBytes>)| {
        let resource = local_resource(context, Operation::AlterConfigs, kind, name)?;
        if repeated.contains(&(kind, name)) {
            return Err(invalid(format!("The request names {resource} more than once.")));
        }
        match duplicates(keys).first() {
            Some(key) => Err(invalid(format!("The request names {key} more than once."))),
            None => Ok(resource),
        }
    };
    asked.into_iter().map(resolve_one).collect()
}

fn required(name: &str, value: &Option<StrBytes>) -> Result<String, ApiError> {
    value.as_deref().map(String::from).ok_or_else(|| invalid(format!("{name} needs a value.")))
}

fn change(config: &AlterableConfig) -> Result<(String, ConfigChange), ApiError> {
    let value = || required(&config.name, &config.value);
    let change = match config.config_operation {
        0 => ConfigChange::Set(value()?),
        1 => ConfigChange::Delete,
        2 => ConfigChange::Append(value()?),
        3 => ConfigChange::Subtract(value()?),
        other => return Err(invalid(format!("Config operation {other} is unknown."))),
    };
    Ok((config.name.to_string(), change))
}

/// The two APIs have types of the same shape and the same names, but no trait in common.
macro_rules! alter_handler {
    ($request:ty => $response:ty, $module:ident, $parse:expr, $apply:expr) => {
        impl Handler for $request {
            async fn handle(self, context: &Context) -> $response {
                let asked = self.resources.iter().map(|asked| {
                    let keys = asked.configs.iter().map(|config| &config.name).collect();
                    (asked.resource_type, asked.resource_name.as_str(), keys)
                });
                let wanted: Vec<Result<_, ApiError>> = (resolve(context, asked.collect())
                    .into_iter())
                .zip(&self.resources)
                .map(|(resource, asked)| {
                    Ok((
                        resource?,
                        asked.configs.iter().map($parse).collect::<Result<Vec<_>, _>>()?,
                    ))
                })
                .collect();
                let results = context
                    .services
                    .controller
                    .decide_each(wanted, self.validate_only, $apply)
                    .await;
                let responses = self.resources.into_iter().zip(results).map(|(asked, result)| {
                    let (code, message) = outcome(&result);
                    $module::AlterConfigsResourceResponse::default()
                        .with_resource_type(asked.resource_type)
                        .with_resource_name(asked.resource_name)
                        .with_error_code(code)
                        .with_error_message(message)
                });
                <$response>::default().with_responses(responses.collect())
            }
        }
    };
}

alter_handler!(
    IncrementalAlterConfigsRequest => IncrementalAlterConfigsResponse,
    incremental_alter_configs_response,
    change,
    |controller, wanted| wanted.and_then(|(resource, changes)| controller.alter_configs(&resource, changes))
);

alter_handler!(
    AlterConfigsRequest => AlterConfigsResponse,
    alter_configs_response,
    |config| required(&config.name, &config.value).map(|value| (config.name.to_string(), value)),
    |controller, wanted| {
        let (resource, configs) = wanted?;
        controller.replace_configs(&resource, &Overrides::from_iter(configs))
    }
);
