//! ConsumerGroupDescribe.

use ferry_wire::{text, topic_name};
use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};

use super::{ConsumerGroup, MemberState, Partitions};
use crate::group::{GroupConfig, Topics};

impl ConsumerGroup {
    pub fn state_name(&self) -> &'static str {
        let is_settled = |member_id: &String| {
            let current = self.current_of(member_id);
            current.state == MemberState::Stable && current.epoch == self.target_epoch
        };
        if self.is_empty() {
            "Empty"
        } else if self.epoch > self.target_epoch {
            "Assigning"
        } else if self.members.keys().all(is_settled) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    pub fn describe(&self, config: &GroupConfig, topics: &Topics) -> DescribedGroup {
        let members = self.members.iter().map(|(member_id, member)| {
            let current = self.current_of(member_id);
            Member::default()
                .with_member_id(text(member_id))
                .with_instance_id(member.instance_id.as_ref().map(text))
                .with_rack_id(member.rack_id.as_ref().map(text))
                .with_member_epoch(current.epoch)
                .with_client_id(text(&member.client_id))
                .with_client_host(text(&member.client_host))
                .with_subscribed_topic_names(
                    member.topics.iter().map(|it| topic_name(it)).collect(),
                )
                .with_subscribed_topic_regex(Some(text(&member.regex)))
                .with_assignment(describe_partitions(&current.assigned, topics))
                .with_target_assignment(describe_partitions(&self.target_of(member_id), topics))
                .with_member_type(i8::from(member.classic.is_none()))
        });
        DescribedGroup::default()
            .with_group_state(text(self.state_name()))
            .with_group_epoch(self.epoch)
            .with_assignment_epoch(self.target_epoch)
            .with_assignor_name(text(self.assignor(config).name()))
            .with_members(members.collect())
    }
}

fn describe_partitions(partitions: &Partitions, topics: &Topics) -> Assignment {
    let existing = partitions.by_topic().into_iter().filter_map(|(id, partitions)| {
        let topic = TopicPartitions::default().with_topic_id(id.0).with_partitions(partitions);
        Some(topic.with_topic_name(topic_name(topics.name_of(id)?)))
    });
    Assignment::default().with_topic_partitions(existing.collect())
}
