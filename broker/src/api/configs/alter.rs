//! AlterConfigs and IncrementalAlterConfigs. As in Kafka, the broker that is asked first does what
//! only it can, and passes the rest on to the active controller.

use ferry_env::{blocking, net};
use ferry_metadata::config::{
    self, GroupTimes, Overrides, Resource, idle_definition, keys, list_items,
};
use ferry_metadata::{ConfigChange, Controller};
use ferry_wire::ApiError;
use ferry_wire::security::Operation;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::{local_resource, loggers};
use crate::api::{Context, Handler, duplicates, invalid, outcome};
use crate::config::{Listener, ListenerKind, bears_on_rules, rule_overrides};

/// One resource of a request.
struct Asked<'a> {
    kind: i8,
    name: &'a str,
    changes: Result<Vec<(String, ConfigChange)>, ApiError>,
    /// The changes start from no overrides at all.
    replaces: bool,
}

#[derive(Clone)]
struct Alteration {
    resource: Resource,
    changes: Vec<(String, ConfigChange)>,
    replaces: bool,
}

impl Alteration {
    fn result(&self, current: &Overrides) -> Result<Overrides, ApiError> {
        let none = Overrides::new();
        let start = if self.replaces { &none } else { current };
        ConfigChange::apply(&self.resource, start, self.changes.clone())
    }

    fn decide(&self, controller: &mut Controller, context: &Context) -> Result<(), ApiError> {
        let configs = self.result(controller.image().configs(&self.resource))?;
        if let Resource::Group(_) = self.resource {
            GroupTimes::check(&configs, &context.services.settings.at_start())
                .map_err(|message| ApiError::new(ResponseError::InvalidConfig, message))?;
        }
        controller.replace_configs(&self.resource, &configs)
    }

    /// Returns whether it sets or deletes a rule for this node's connections.
    fn touches_rules(&self, context: &Context) -> bool {
        let is_for_here = [Resource::AllBrokers, Resource::Broker(context.services.id())];
        is_for_here.contains(&self.resource)
            && (self.replaces || self.changes.iter().any(|(name, _)| bears_on_rules(name)))
    }

    /// Refuses listeners, certificates and logins that this node could not work with.
    async fn try_out(&self, context: &Context) -> Result<(), ApiError> {
        let (image, node) = (context.services.metadata.image(), context.services.config.clone());
        let wanted = self.result(image.configs(&self.resource))?;
        config::check(&self.resource, &rule_overrides(&wanted, &Overrides::new()))?;
        let overrides = match self.resource {
            Resource::AllBrokers => {
                rule_overrides(&wanted, image.configs(&Resource::Broker(node.node_id)))
            }
            _ => rule_overrides(image.configs(&Resource::AllBrokers), &wanted),
        };
        let tried = blocking(move || node.check_overrides(&overrides)).await;
        let rules = tried.map_err(|error| invalid(error.to_string()))?;
        let open = context.services.config.security.in_force();
        let is_new = |new: &&Listener| open.added.iter().all(|it| it.bind.port != new.bind.port);
        // They are held together, so that two cannot ask for one port.
        let mut sockets = Vec::new();
        for Listener { name, bind, .. } in rules.added.iter().filter(is_new) {
            sockets.push(net::Listener::bind(&bind.host, bind.port).await.map_err(|error| {
                invalid(format!(
                    "{name} cannot listen on {bind} ({error}): choose another address."
                ))
            })?);
        }
        Ok(())
    }

    /// The controller counts the cordoned folders, so each must be this broker's, and be named once.
    fn check_cordoned(&self, context: &Context) -> Result<(), ApiError> {
        let (services, key) = (&context.services, keys::CORDONED_LOG_DIRS.name());
        let is_for_here = self.resource == Resource::Broker(services.id());
        if !is_for_here || self.changes.iter().all(|(name, _)| name != key) {
            return Ok(());
        }
        let wanted = self.result(services.metadata.image().configs(&self.resource))?;
        let paths = list_items(wanted.get(key).map_or("", String::as_str)).filter(|it| *it != "*");
        let folders = paths.map(|path| services.broker.replicas.folder_at(path.as_ref()));
        let folders = folders.collect::<Result<Vec<_>, _>>().map_err(|it| invalid(it.message))?;
        if duplicates(folders.iter()).is_empty() {
            Ok(())
        } else {
            Err(invalid(format!("{key} names a folder twice: remove one.")))
        }
    }

    fn note_done(&self, context: &Context) {
        // Setting a store's path to what it was is Kafka's way to have the file read again.
        if self.touches_rules(context) {
            context.services.config.security.reload.notify_one();
        }
        for (name, change) in &self.changes {
            if *change != ConfigChange::Delete && idle_definition(name).is_some() {
                tracing::warn!("{name} is stored, but has no effect in Ferry");
            }
        }
    }
}

/// Returns, for each resource, what is left for the controller to decide.
async fn prepare(
    context: &Context,
    all: Vec<Asked<'_>>,
    is_trial: bool,
) -> Vec<Result<Option<Alteration>, ApiError>> {
    let repeated = duplicates(all.iter().map(|asked| (asked.kind, asked.name)));
    let mut prepared = Vec::new();
    for Asked { kind, name, changes, replaces } in all {
        let prepare_one = async {
            if kind == loggers::RESOURCE_TYPE && !replaces {
                return loggers::alter(context, name, changes?, is_trial).map(|()| None);
            }
            let resource = local_resource(context, Operation::AlterConfigs, kind, name)?;
            if repeated.contains(&(kind, name)) {
                return Err(invalid(format!("The request names {resource} more than once.")));
            }
            let changes = changes?;
            if let Some(key) = duplicates(changes.iter().map(|(key, _)| key)).first() {
                return Err(invalid(format!("The request names {key} more than once.")));
            }
            let alteration = Alteration { resource, changes, replaces };
            alteration.check_cordoned(context)?;
            if alteration.touches_rules(context) {
                alteration.try_out(context).await?;
            }
            Ok(Some(alteration))
        };
        prepared.push(prepare_one.await);
    }
    prepared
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
    ($request:ty => $response:ty, $module:ident, replaces: $replaces:expr, $parse:expr) => {
        impl Handler for $request {
            async fn handle(self, context: &Context) -> $response {
                let asked = Vec::from_iter(self.resources.iter().map(|asked| Asked {
                    kind: asked.resource_type,
                    name: asked.resource_name.as_str(),
                    changes: asked.configs.iter().map($parse).collect(),
                    replaces: $replaces,
                }));
                let prepared = prepare(context, asked, self.validate_only).await;
                let (mut rest, mut alterations) = (self.clone(), Vec::new());
                rest.resources.clear();
                for (asked, prepared) in self.resources.iter().zip(&prepared) {
                    if let Ok(Some(alteration)) = prepared {
                        rest.resources.push(asked.clone());
                        alterations.push(alteration.clone());
                    }
                }
                let is_forwarded = context.peer.kind == ListenerKind::Broker;
                let forwarded = if is_forwarded && !alterations.is_empty() {
                    context.forward(&rest).await
                } else {
                    None
                };
                let decided = match forwarded {
                    Some(response) => Vec::from_iter(rest.resources.iter().map(|asked| {
                        let wanted = (asked.resource_type, &asked.resource_name);
                        let mut answers = response.responses.iter();
                        let found =
                            answers.find(|it| (it.resource_type, &it.resource_name) == wanted);
                        found
                            .map_or_else(unanswered, |it| (it.error_code, it.error_message.clone()))
                    })),
                    None => decide_here(context, alterations, self.validate_only).await,
                };
                let mut decided = decided.into_iter();
                let responses =
                    self.resources.into_iter().zip(prepared).map(|(asked, prepared)| {
                        let (code, message) = match &prepared {
                            Ok(Some(_)) => decided.next().unwrap_or_else(unanswered),
                            settled => outcome(settled),
                        };
                        if let Ok(Some(done)) = prepared
                            && code == 0
                            && !self.validate_only
                        {
                            done.note_done(context);
                        }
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

/// An error's code and message.
type Outcome = (i16, Option<StrBytes>);

fn unanswered() -> Outcome {
    let message = "The controller's answer leaves it out: try again.";
    outcome::<()>(&Err(ApiError::new(ResponseError::UnknownServerError, message)))
}

async fn decide_here(context: &Context, all: Vec<Alteration>, is_trial: bool) -> Vec<Outcome> {
    if all.is_empty() {
        return Vec::new();
    }
    let asker = context.clone();
    let decide = move |controller: &mut Controller, it: Alteration| it.decide(controller, &asker);
    let results = context.services.controller.decide_each(all, is_trial, decide).await;
    results.iter().map(outcome).collect()
}

alter_handler!(
    IncrementalAlterConfigsRequest => IncrementalAlterConfigsResponse,
    incremental_alter_configs_response,
    replaces: false,
    change
);

alter_handler!(
    AlterConfigsRequest => AlterConfigsResponse,
    alter_configs_response,
    replaces: true,
    |config| {
        let value = required(&config.name, &config.value)?;
        Ok((config.name.to_string(), ConfigChange::Set(value)))
    }
);
