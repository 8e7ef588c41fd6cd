//! The configs of topics, groups, brokers and their loggers.

mod alter;
mod describe;
mod documentation;
mod loggers;

use ferry_metadata::config::Resource;
use ferry_wire::ApiError;
use ferry_wire::security::Operation;

use super::access::On;
use super::{Context, invalid};
use crate::config::ListenerKind;

/// A resource whose configs this broker can speak for, and on which `operation` is allowed.
fn local_resource(
    context: &Context,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<Resource, ApiError> {
    let resource = Resource::from_wire(kind, name)?;
    let on = match resource {
        Resource::Topic(_) => On::Topic(name),
        Resource::Group(_) => On::Group(name),
        Resource::Broker(_) | Resource::AllBrokers => On::Cluster,
    };
    context.check(operation, on)?;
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
