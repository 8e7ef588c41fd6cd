//! Topic names: the rules for them, and those that the cluster keeps for itself.

use ferry_wire::ApiError;
use kafka_protocol::ResponseError;

pub const METADATA_TOPIC: &str = "__cluster_metadata";
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
pub const MIRROR_STATE_TOPIC: &str = "__mirror_state";

const MAX_NAME_LENGTH: usize = 249;

/// Returns whether only a coordinator may write to the topic.
pub fn is_internal(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC, MIRROR_STATE_TOPIC].contains(&name)
}

/// A name becomes part of a folder's name, so nothing else may pass.
pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let fault = if name.is_empty() || name == "." || name == ".." {
        format!("'{name}' cannot be a topic's name")
    } else if name.len() > MAX_NAME_LENGTH {
        format!("a topic's name may have at most {MAX_NAME_LENGTH} characters")
    } else if !name.chars().all(legal) {
        format!("{name:?} has characters other than ASCII letters, digits, '.', '_' and '-'")
    } else {
        return Ok(());
    };
    Err(ApiError::new(
        ResponseError::InvalidTopicException,
        format!("Invalid topic name: {fault}."),
    ))
}

/// Kafka's metrics cannot tell '.' from '_', so it refuses two names with the same such form.
pub(crate) fn collision_form(name: &str) -> String {
    name.replace('.', "_")
}
