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
    /// The leader. It is [`NodeId::NONE`] while no replica can lead.
    pub leader: NodeId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// The log folder of each replica.
    pub directories: Vec<Uuid>,
    /// The replicas that are out of the ISR, yet hold every committed record: nothing has committed
    /// since they left, because the ISR has been below its minimum (KIP-966).
    pub eligible: Vec<NodeId>,
    /// The replicas that held every committed record until they crashed, the last leader first.
    pub last_known_eligible: Vec<NodeId>,
}

impl Partition {
    pub fn is_reassigning(&self) -> bool {
        !self.adding_replicas.is_empty() || !self.removing_replicas.is_empty()
    }

    /// As in Kafka, `min.insync.replicas` counts only up to the number of replicas.
    pub fn min_isr(&self, configured: usize) -> usize {
        configured.min(self.replicas.len())
    }
}

impl Field for Partition {
    fn write(&self, out: &mut Writer) {
        let unless_empty = |ids: &Vec<NodeId>| (!ids.is_empty()).then(|| encoded(ids));
        out.put(&self.index).put(&self.topic_id).put(&self.replicas).put(&self.isr);
        out.put(&self.removing_replicas).put(&self.adding_replicas);
        out.put(&self.leader).put(&self.leader_epoch).put(&self.partition_epoch);
        out.put(&self.directories);
        out.tags(&[
            (1, unless_empty(&self.eligible)),
            (2, unless_empty(&self.last_known_eligible)),
        ]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut partition = Self {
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
            ..Self::default()
        };
        input.tags(|tag, field| {
            match tag {
                1 => partition.eligible = field.get::<Option<_>>()?.unwrap_or_default(),
                2 => partition.last_known_eligible = field.get::<Option<_>>()?.unwrap_or_default(),
                _ => {}
            }
            Ok(())
        })?;
        Ok(partition)
    }
}

/// Kafka marks an uncleanly elected leader until it reports an ISR. Ferry's need no such step.
const RECOVERY_STATE_TAG: u32 = 5;

/// Declares the change record from its tags, each named after the field that it replaces.
macro_rules! partition_change {
    ($($tag:literal => $field:ident: $type:ty,)*) => {
        /// Kafka's `PartitionChangeRecord`. Naming a leader, even the same one, starts a new leader epoch.
        #[derive(Debug, Clone, Default, PartialEq)]
        pub struct PartitionChange {
            pub index: i32,
            pub topic_id: TopicId,
            $(pub $field: Option<$type>,)*
        }

        impl PartitionChange {
            pub(crate) fn between(old: &Partition, new: &Partition) -> Self {
                Self {
                    index: old.index,
                    topic_id: old.topic_id,
                    $($field: (old.$field != new.$field).then(|| new.$field.clone()),)*
                }
            }

            pub(crate) fn apply_to(&self, partition: &mut Partition) {
                $(if let Some(value) = &self.$field {
                    partition.$field.clone_from(value);
                })*
                partition.leader_epoch = partition.leader_epoch + i32::from(self.leader.is_some());
                partition.partition_epoch = partition.partition_epoch.saturating_add(1);
            }
        }

        impl Field for PartitionChange {
            fn write(&self, out: &mut Writer) {
                out.put(&self.index).put(&self.topic_id);
                out.tags(&[$(($tag, self.$field.as_ref().map(encoded))),*]);
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
                let mut change = Self { index: input.get()?, topic_id: input.get()?, ..Self::default() };
                // Skipping a part of a change would leave the image silently wrong.
                input.tags(|tag, field| match tag {
                    $($tag => field.get().map(|value| change.$field = Some(value)),)*
                    RECOVERY_STATE_TAG => Ok(()),
                    _ => Err(WireError::malformed(format!("partition change tag {tag} is not supported"))),
                })?;
                Ok(change)
            }
        }
    };
}

partition_change! {
    0 => isr: Vec<NodeId>,
    1 => leader: NodeId,
    2 => replicas: Vec<NodeId>,
    3 => removing_replicas: Vec<NodeId>,
    4 => adding_replicas: Vec<NodeId>,
    6 => eligible: Vec<NodeId>,
    7 => last_known_eligible: Vec<NodeId>,
    8 => directories: Vec<Uuid>,
}
