//! The levels of one node's loggers. As in Kafka, they last until its process ends.

use ferry_metadata::ConfigChange;
use ferry_metadata::config::Source;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;

use crate::api::access::On;
use crate::api::{Context, invalid};
use crate::logging::{self, LevelChange};

pub(super) const RESOURCE_TYPE: i8 = 8;

fn check(context: &Context, operation: Operation, node: &str) -> Result<(), ApiError> {
    context.check(operation, On::Cluster)?;
    let id = context.services.id();
    if node.parse() == Ok(id.0) {
        return Ok(());
    }
    Err(invalid(format!("This is node {id}: ask node {node:?} about its loggers.")))
}

pub(super) fn describe(
    context: &Context,
    node: &str,
) -> Result<Vec<DescribeConfigsResourceResult>, ApiError> {
    check(context, Operation::DescribeConfigs, node)?;
    let entries = logging::levels().into_iter().map(|(name, level)| {
        DescribeConfigsResourceResult::default()
            .with_name(text(name))
            .with_value(Some(text(level)))
            .with_config_source(Source::Logger as i8)
            .with_documentation(None)
    });
    Ok(entries.collect())
}

/// Makes all of the changes or none.
pub(super) fn alter(
    context: &Context,
    node: &str,
    changes: Vec<(String, ConfigChange)>,
    is_trial: bool,
) -> Result<(), ApiError> {
    check(context, Operation::AlterConfigs, node)?;
    let parse = |(logger, change): &(String, ConfigChange)| {
        let level = match change {
            ConfigChange::Set(level) => Some(level.as_str()),
            ConfigChange::Delete if logger != logging::ROOT => None,
            _ => return Err(invalid(format!("The level of {logger} can only be set."))),
        };
        LevelChange::new(logger, level)
            .map_err(|message| ApiError::new(ResponseError::InvalidConfig, message))
    };
    let changes = changes.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    if !is_trial {
        changes.into_iter().for_each(LevelChange::apply);
    }
    Ok(())
}
