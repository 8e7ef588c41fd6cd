//! Which of a mirror's topics or groups a call is about, and how it refuses several at once.

use std::collections::HashSet;

use ferry_metadata::ClusterImage;
use ferry_wire::ApiError;
use ferry_wire::mirror::{ChangedTopic, DesiredState};
use kafka_protocol::ResponseError;

use super::filter::Patterns;

/// How many refusals one error spells out.
const MAX_REFUSALS_SHOWN: usize = 10;

/// A request's patterns, as given and parsed. Without any, it takes everything.
#[derive(Default)]
pub struct Choice(pub(crate) Option<(String, Patterns)>);

impl Choice {
    pub fn parse(list: Option<String>) -> Result<Self, ApiError> {
        let patterns = list.as_deref().map(Patterns::parse).transpose()?;
        Ok(Self(list.zip(patterns)))
    }

    pub fn takes(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|(_, patterns)| patterns.find(name).is_some())
    }

    /// The mirror's topics that it takes. A mistyped name is refused, so that it cannot pass for done.
    pub fn topics(
        &self,
        image: &ClusterImage,
        mirror: &str,
    ) -> Result<Vec<(ChangedTopic, DesiredState)>, ApiError> {
        image.mirror(mirror)?;
        let mut chosen = Vec::new();
        for (topic, topic_mirror) in image.topics_of_mirror(mirror) {
            if self.takes(&topic.name) {
                let (name, partition_count) =
                    (topic.name.to_string(), topic_mirror.partition_count);
                chosen.push((
                    ChangedTopic { name, partition_count, changed: false },
                    topic_mirror.desired,
                ));
            }
        }
        let Some((_, patterns)) = &self.0 else { return Ok(chosen) };
        let used: HashSet<_> =
            chosen.iter().filter_map(|(topic, _)| patterns.find(&topic.name)).collect();
        let message = match patterns.names().find(|name| !used.contains(name)) {
            Some(name) => format!("Mirror '{mirror}' has no topic '{name}'; nothing was changed."),
            None if chosen.is_empty() => format!("No topic of mirror '{mirror}' matches."),
            None => return Ok(chosen),
        };
        Err(ApiError::new(ResponseError::UnknownTopicOrPartition, message))
    }
}

/// Joins a start's refusals into one.
pub(crate) fn refuse_all(mut refusals: Vec<ApiError>) -> Result<(), ApiError> {
    let Some(kind) = refusals.first().map(|first| first.kind) else { return Ok(()) };
    refusals.dedup();
    let shown = refusals.iter().take(MAX_REFUSALS_SHOWN).map(|each| each.message.as_str());
    let mut message = format!("Nothing was started. {}", shown.collect::<Vec<_>>().join("\n"));
    if let Some(more @ 1..) = refusals.len().checked_sub(MAX_REFUSALS_SHOWN) {
        message += &format!("\n{more} more topics were refused.");
    }
    Err(ApiError::new(kind, message))
}

pub(crate) fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

/// Nothing was done, and the same call may succeed later.
pub(crate) fn try_again(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::OperationNotAttempted, message)
}
