//! Listing, describing and deleting groups.

use ferry_wire::{ApiError, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    GroupId, ListGroupsRequest, consumer_group_describe_response, describe_groups_response,
};
use kafka_protocol::protocol::StrBytes;

use super::embedded::CONSUMER;
use super::{GroupShard, Membership, check_joinable_id, group_not_found};
use crate::Decision;

impl GroupShard {
    pub fn list(&self, request: &ListGroupsRequest) -> Vec<ListedGroup> {
        let passes = |filter: &[StrBytes], value: &str| {
            filter.is_empty() || filter.iter().any(|it| it.trim().eq_ignore_ascii_case(value))
        };
        let listed = self.groups.iter().filter_map(|(group_id, group)| {
            let (group_type, protocol_type, state) = match &group.membership {
                Membership::Classic(it) => ("classic", &*it.protocol_type, it.state_name()),
                Membership::Consumer(it) => ("consumer", CONSUMER, it.state_name()),
            };
            let wanted =
                passes(&request.states_filter, state) && passes(&request.types_filter, group_type);
            wanted.then(|| {
                ListedGroup::default()
                    .with_group_id(GroupId(text(group_id)))
                    .with_protocol_type(text(protocol_type))
                    .with_group_state(text(state))
                    .with_group_type(text(group_type))
            })
        });
        listed.collect()
    }

    pub fn describe_classic(
        &self,
        group_id: &str,
    ) -> Result<describe_groups_response::DescribedGroup, ApiError> {
        match &self.groups.get(group_id).ok_or_else(|| group_not_found(group_id))?.membership {
            Membership::Classic(group) => Ok(group.describe()),
            Membership::Consumer(_) => Err(wrong_type(group_id, "classic")),
        }
    }

    pub fn describe_consumer(
        &self,
        group_id: &str,
    ) -> Result<consumer_group_describe_response::DescribedGroup, ApiError> {
        check_joinable_id(group_id)
            .map_err(|kind| ApiError::new(kind, "The group id is empty or too long."))?;
        match &self.groups.get(group_id).ok_or_else(|| group_not_found(group_id))?.membership {
            Membership::Consumer(group) => {
                Ok(group.describe(&self.context.config, &self.context.topics))
            }
            Membership::Classic(_) => Err(wrong_type(group_id, "consumer")),
        }
    }

    /// Deletes a group without members, and its offsets.
    pub fn delete(&self, group_id: &str) -> Result<Decision<Self>, ResponseError> {
        let group = self.groups.get(group_id).ok_or(ResponseError::GroupIdNotFound)?;
        if !group.membership.is_empty() {
            return Err(ResponseError::NonEmptyGroup);
        }
        Ok(Decision::default()
            .with_records(group.offsets.tombstones(group_id))
            .with_records(group.membership.tombstones(group_id)))
    }
}

pub(super) fn wrong_type(group_id: &str, wanted: &str) -> ApiError {
    let message = format!("Group {group_id} is not a {wanted} group.");
    ApiError::new(ResponseError::GroupIdNotFound, message)
}
