//! One partition of `__mirror_state`, which refuses the writes of a leader that was replaced.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Instant;

use ferry_coordinator::{Decision, Record, Shard};
use ferry_wire::fields::Reader;
use ferry_wire::{Now, ProducerId, WireError};

use super::commit_copy::CommitCopies;
use super::keys::{PARTITION_STATE_KEY, VALUE_VERSION, read_value, versioned};
use crate::protocol::state::{StateKey, StoredState};

/// One partition of `__mirror_state`.
#[derive(Debug, Default)]
pub(crate) struct StateShard {
    states: HashMap<StateKey, StoredState>,
    pub commits: CommitCopies,
}

impl StateShard {
    pub fn read(&self, key: &StateKey) -> Option<&StoredState> {
        self.states.get(key)
    }

    /// Answers, for each write, whether it was taken. One is refused if it comes from an earlier
    /// leader or run, or from a leader that has missed a write. No key may come twice.
    pub fn write(&self, writes: &[(StateKey, StoredState)]) -> Decision<Self, Vec<bool>> {
        let follows = |(key, new): &(StateKey, StoredState)| match self.states.get(key) {
            Some(old) if old.run == new.run => {
                new.leader_epoch >= old.leader_epoch
                    && new.state_epoch == old.state_epoch.wrapping_add(1)
            }
            Some(old) => new.run > old.run,
            None => true,
        };
        let records = (writes.iter().filter(|write| follows(write))).map(|(key, state)| {
            Record::new(versioned(PARTITION_STATE_KEY, key), versioned(VALUE_VERSION, state))
        });
        Decision::new(writes.iter().map(follows).collect()).with_records(records)
    }

    /// Removes up to `limit` states that are `obsolete`, and answers how many.
    pub fn forget(
        &self,
        limit: usize,
        obsolete: impl Fn(&StateKey, &StoredState) -> bool,
    ) -> Decision<Self, usize> {
        let tombstones: Vec<_> = (self.states.iter().filter(|(key, state)| obsolete(key, state)))
            .take(limit)
            .map(|(key, _)| Record::tombstone(versioned(PARTITION_STATE_KEY, key)))
            .collect();
        Decision::new(tombstones.len()).with_records(tombstones)
    }
}

impl Shard for StateShard {
    type Reply = Infallible;
    type Action = Infallible;

    fn replay(&mut self, record: &Record, _: Option<ProducerId>) -> Result<(), WireError> {
        let mut key = Reader::new(&record.key, true);
        if key.get::<i16>()? != PARTITION_STATE_KEY {
            return self.commits.replay(record);
        }
        let key = key.get()?;
        let Some(value) = &record.value else {
            self.states.remove(&key);
            return Ok(());
        };
        self.states.insert(key, read_value(value)?);
        Ok(())
    }

    fn loaded(&mut self, _: Now) -> Decision<Self> {
        Decision::default()
    }

    fn tick(&mut self, _: Now) -> Decision<Self> {
        Decision::default()
    }

    fn next_deadline(&self) -> Option<Instant> {
        None
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::{LeaderEpoch, Offset};

    use super::*;

    fn write(shard: &mut StateShard, run: i64, leader_epoch: i32, state_epoch: i32) -> bool {
        let (run, leader_epoch) = (Offset(run), LeaderEpoch(leader_epoch));
        let state = StoredState { run, leader_epoch, state_epoch, ..StoredState::default() };
        let decision = shard.write(&[(StateKey::default(), state.clone())]);
        decision.replay_into(shard).unwrap();
        assert_eq!(decision.answer[0], shard.read(&StateKey::default()) == Some(&state));
        decision.answer[0]
    }

    #[test]
    fn writes_are_fenced_by_leader_epoch_state_epoch_and_run() {
        let shard = &mut StateShard::default();
        assert!(write(shard, 5, 10, 1));
        assert!(!write(shard, 5, 9, 2), "an earlier leader");
        assert!(!write(shard, 5, 11, 1), "a leader that missed a write");
        assert!(write(shard, 5, 11, 2));
        assert!(write(shard, 9, 0, 1), "the topic was deleted and started anew");
        assert!(!write(shard, 5, 11, 3), "an earlier run");
    }

    #[test]
    fn a_doubt_is_stored_as_a_tag_after_the_fields_of_version_0() {
        let plain = versioned(VALUE_VERSION, &StoredState::default());
        let doubted = StoredState { keys_in_doubt: true, ..StoredState::default() };
        let tagged = versioned(VALUE_VERSION, &doubted);
        let (no_tags, fields) = plain.split_last().unwrap();
        assert_eq!((*no_tags, tagged.strip_prefix(fields)), (0, Some(&[1, 0, 1, 1][..])));
        assert_eq!(Reader::new(&tagged[2..], true).get(), Ok(doubted));
    }

    #[test]
    fn a_forgotten_state_is_gone_after_replay() {
        let shard = &mut StateShard::default();
        write(shard, 5, 10, 1);
        assert_eq!(shard.forget(10, |_, state| state.run > Offset(5)).answer, 0);
        let decision = shard.forget(10, |_, _| true);
        decision.replay_into(shard).unwrap();
        assert_eq!(shard.read(&StateKey::default()), None);
    }
}
