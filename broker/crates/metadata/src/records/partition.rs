use ferry_wire::fields::{Field, Reader, Writer, encoded};
use ferry_wire::{LeaderEpoch, NodeId, TopicId, WireError};
use uuid::Uuid;

/// Kafka's `PartitionRecord`, and a partition's entry in the image.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Partition {
    pub index: i32,
    pub topic_id: TopicId,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub removing_replicas: Vec<NodeId>,
    pub adding_replicas: Vec<NodeId>,
    /// [`NodeId::NONE`] while no replica can lead.
    pub leader: NodeId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// The log folder of each replica.
    pub directories: Vec<Uuid>,
}

impl Field for Partition {
    fn write(&self, out: &mut Writer) {
        out.put(&self.index).put(&self.topic_id).put(&self.replicas).put(&self.isr);
        out.put(&self.removing_replicas).put(&self.adding_replicas);
        out.put(&self.leader).put(&self.leader_epoch).put(&self.partition_epoch);
        out.put(&self.directories).no_tags();
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let partition = Self {
            index: input.get()?,
            topic_id: input.get()?,
            replicas: input.get()?,
            isr: input.get()?,
            removing_replicas: input.get()?,
            adding_replicas: input.get()?,
            leader: input.get()?,
            leader_epoch: input.get()?,
            partition_epoch: input.get()?,
            directories: input.get()?,
        };
        input.skip_tags()?;
        Ok(partition)
    }
}

/// Kafka's `PartitionChangeRecord`. Naming a leader, even the same one, starts a new leader epoch.
#[derive(Debug, Clone, PartialEq)]
pub struct PartitionChange {
    pub index: i32,
    pub topic_id: TopicId,
    pub isr: Option<Vec<NodeId>>,
    pub leader: Option<NodeId>,
}

impl Field for PartitionChange {
    fn write(&self, out: &mut Writer) {
        out.put(&self.index).put(&self.topic_id);
        out.tags(&[(0, self.isr.as_ref().map(encoded)), (1, self.leader.as_ref().map(encoded))]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut change =
            Self { index: input.get()?, topic_id: input.get()?, isr: None, leader: None };
        // Skipping another part of a change would leave the image silently wrong.
        input.tags(|tag, field| match tag {
            0 => field.get().map(|isr| change.isr = isr),
            1 => field.get().map(|leader| change.leader = Some(leader)),
            _ => Err(WireError::malformed(format!("partition change tag {tag} is not supported"))),
        })?;
        Ok(change)
    }
}
