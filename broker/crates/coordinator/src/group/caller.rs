//! The member that a request claims to come from.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

/// Who a request says that it is from. A client outside the group has no ids and a negative
/// generation.
#[derive(Debug, Clone)]
pub struct Caller {
    pub member_id: String,
    pub instance_id: Option<String>,
    /// The group's generation or, under the consumer protocol, the member's epoch.
    pub generation: i32,
}

impl Caller {
    pub fn new(member_id: &str, instance_id: Option<&StrBytes>, generation: i32) -> Self {
        let instance_id = instance_id.map(ToString::to_string);
        Self { member_id: member_id.to_owned(), instance_id, generation }
    }

    pub fn is_outsider(&self) -> bool {
        self.generation < 0 && self.member_id.is_empty() && self.instance_id.is_none()
    }
}

/// Returns the member that a request names, unless the request's instance id is not the member's.
/// `member` comes with its own instance id. One that `is_taken` by another fences the caller
/// (KIP-345).
pub(super) fn check_identity<'a, M>(
    member: Option<(&'a M, Option<&str>)>,
    instance_id: Option<&str>,
    is_taken: impl FnOnce(&str) -> bool,
) -> Result<&'a M, ResponseError> {
    match member {
        Some((member, own)) if instance_id.is_none() || own == instance_id => Ok(member),
        _ if instance_id.is_some_and(is_taken) => Err(ResponseError::FencedInstanceId),
        _ => Err(ResponseError::UnknownMemberId),
    }
}
