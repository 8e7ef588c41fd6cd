//! A difference or a blocker, as a value. `judge` decides which there are.

use std::fmt::Display;

use ferry_wire::{Offset, TopicPartition};
use serde::Serialize;

use crate::code::Code;
use crate::words::quoted;

/// One difference or blocker. The message stands alone; the other fields are for scripts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    /// The name by which `accept` knows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// The line for the playbook's `accept`, if that would settle it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accept: Option<String>,
}

impl Finding {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), ..Self::default() }
    }

    pub fn of_topic(topic: &str, what: impl Display) -> Self {
        let message = format!("topic {topic}: {what}");
        Self { message, topic: Some(topic.to_owned()), ..Self::default() }
    }

    pub fn of_group(group: &str, what: impl Display) -> Self {
        let message = format!("group {group}: {what}");
        Self { message, group: Some(group.to_owned()), ..Self::default() }
    }

    pub fn of_partition(topic_partition: &TopicPartition, what: impl Display) -> Self {
        Self {
            message: format!(
                "topic {}, partition {}: {what}",
                topic_partition.topic, topic_partition.partition
            ),
            topic: Some(topic_partition.topic.to_string()),
            partition: Some(topic_partition.partition),
            ..Self::default()
        }
    }

    pub fn at(topic_partition: &TopicPartition, offset: Offset, what: impl Display) -> Self {
        let TopicPartition { topic, partition } = topic_partition;
        Self {
            message: format!("topic {topic}, partition {partition}, offset {offset}: {what}"),
            offset: Some(offset.0),
            ..Self::of_partition(topic_partition, "")
        }
    }

    pub fn topic_partition(&self) -> Option<TopicPartition> {
        Some(TopicPartition::new(self.topic.as_deref()?, self.partition?))
    }

    /// Names a subject other than its group, topic or partition.
    pub fn about(self, subject: impl Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn coded(self, code: Code) -> Self {
        let subject = match (&self.group, &self.topic, self.partition) {
            (Some(group), Some(topic), _) => Some(format!("{group} on {topic}")),
            (Some(group), None, _) => Some(format!("group {group}")),
            (None, Some(topic), Some(partition)) => Some(format!("{topic}:{partition}")),
            (None, topic, _) => topic.clone(),
        };
        Self { code: Some(code), subject: self.subject.or(subject), ..self }
    }

    /// Adds the line that accepts it. It must have a code.
    pub fn acceptable(self) -> Self {
        assert!(self.code.is_some(), "only a finding with a code can be accepted");
        let line = |(code, subject)| format!("- {{ code: {code}, subject: {} }}", quoted(subject));
        Self { accept: self.code.zip(self.subject.as_deref()).map(line), ..self }
    }

    pub fn in_group(self, group: &str) -> Self {
        let message = format!("group {group}, {}", self.message);
        Self { message, group: Some(group.to_owned()), ..self }
    }
}
