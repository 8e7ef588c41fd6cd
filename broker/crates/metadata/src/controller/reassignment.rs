//! Moving a partition to other brokers: add the new replicas, wait for them, drop the old ones.

use ferry_wire::{ApiError, NodeId, TopicId};
use kafka_protocol::ResponseError;

use super::election::without;
use super::placement::check_manual;
use super::{Controller, Election};

impl Controller {
    /// Starts a reassignment, or redirects one that is under way.
    pub fn reassign(
        &mut self,
        topic_id: TopicId,
        index: i32,
        target: &[NodeId],
        may_resize: bool,
    ) -> Result<(), ApiError> {
        let old = self.partition(topic_id, index)?;
        check_manual(&self.image, target, target.len().max(1))?;
        let original = without(&old.replicas, &old.adding_replicas);
        if !may_resize && target.len() != original.len() {
            let message = format!(
                "The partition has {} replicas, and the request does not allow another number.",
                original.len()
            );
            return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
        }
        self.update_partition(&old, Election::IfNeeded, |new| {
            new.adding_replicas = without(target, &original);
            new.removing_replicas = without(&old.replicas, target);
            new.replicas = [target, &new.removing_replicas].concat();
        });
        Ok(())
    }

    pub fn cancel_reassignment(&mut self, topic_id: TopicId, index: i32) -> Result<(), ApiError> {
        let old = self.partition(topic_id, index)?;
        if !old.is_reassigning() {
            return Err(ApiError::new(
                ResponseError::NoReassignmentInProgress,
                "The partition is not being reassigned.",
            ));
        }
        let original = without(&old.replicas, &old.adding_replicas);
        let min_isr = self.image.min_insync_replicas(topic_id).min(original.len());
        // Records may have committed on the strength of the new replicas.
        let whole = [&old.isr[..], &old.eligible, &old.last_known_eligible].concat();
        let staying = original.iter().filter(|id| whole.contains(id)).count();
        let weakens = staying < min_isr && old.adding_replicas.iter().any(|id| whole.contains(id));
        if weakens || without(&old.isr, &old.adding_replicas).is_empty() {
            let message = "Too few of the original replicas are in sync, so cancelling could lose \
                           records. Wait for them, or reassign to replicas that are in sync.";
            return Err(ApiError::new(ResponseError::InvalidReplicaAssignment, message));
        }
        self.update_partition(&old, Election::IfNeeded, |new| {
            new.replicas = original;
            new.adding_replicas.clear();
            new.removing_replicas.clear();
        });
        Ok(())
    }
}
