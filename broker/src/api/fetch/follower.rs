//! What a follower's fetch tells its leader.

use std::sync::Arc;

use ferry_env::{blocking, clock};
use ferry_log::LogReader;
use ferry_replica::ReplicaManager;
use ferry_replica::replication::FollowerFetch;
use ferry_wire::{ApiError, NodeId, Offset};
use kafka_protocol::messages::FetchRequest;

use super::read::{FetchTarget, Query};

#[derive(Debug, Clone, Copy)]
pub(super) struct Follower {
    pub id: NodeId,
    epoch: Option<i64>,
}

impl Follower {
    /// Returns `None` for a consumer.
    pub fn of(request: &FetchRequest) -> Option<Self> {
        let id = NodeId(request.replica_id.0.max(request.replica_state.replica_id.0)).known()?;
        Some(Self {
            id,
            epoch: Some(request.replica_state.replica_epoch).filter(|epoch| *epoch >= 0),
        })
    }

    /// Looks up, for each partition that the follower is new to, what this log holds before its end.
    async fn find_held_ends(self, query: &mut Query) {
        let is_new = |(place, target): (usize, &FetchTarget)| {
            let partition = target.partition.as_ref().ok()?;
            let is_mirrored = partition.leadership().ok()?.topic.is_mirrored(target.wanted.index);
            let checks = partition.with_followers(|it, _| it.checks_gaps_of(self.id, is_mirrored));
            checks.ok()?.then(|| (place, partition.reader().clone(), target.wanted.offset))
        };
        let new: Vec<_> = query.targets.iter().enumerate().filter_map(is_new).collect();
        if new.is_empty() {
            return;
        }
        let find = |(place, reader, offset): (usize, LogReader, Offset)| {
            (place, reader.end_of_batches_before(offset))
        };
        for (place, found) in blocking(move || Vec::from_iter(new.into_iter().map(find))).await {
            match found {
                Ok(end) => query.targets[place].held_end = Some(end),
                Err(error) => query.targets[place].partition = Err(ApiError::from(error).kind),
            }
        }
    }

    /// Notes how far the follower has come, and commits what that allows.
    pub async fn report(self, replicas: &ReplicaManager, query: &mut Query) {
        self.find_held_ends(query).await;
        let (is_active, now) =
            (replicas.metadata.image().is_active(self.id, self.epoch), clock::instant());
        let (mut advancing, mut any_joiner) = (Vec::new(), false);
        for place in 0..query.targets.len() {
            let FetchTarget { partition: Ok(partition), wanted, .. } = &query.targets[place] else {
                continue;
            };
            let noted = partition.leadership().and_then(|leadership| {
                // A follower whose log diverges does not have what its offset claims.
                if !query
                    .look(&query.targets[place])
                    .is_ok_and(|(_, found)| found.diverging.is_none())
                {
                    return Ok(Ok(false));
                }
                // A copy's followers must pass a gap themselves, or after the stop one of them
                // could lead from below the cut.
                let mut offset = wanted.offset;
                if !leadership.topic.is_mirrored(wanted.index) {
                    offset = partition.reader().past_trailing_gap(offset);
                }
                partition.with_followers(|leader, offsets| {
                    if leader.partition().leader_epoch != leadership.epoch {
                        return Ok(false);
                    }
                    leader.fetched(
                        FollowerFetch {
                            follower: self.id,
                            broker_epoch: self.epoch,
                            is_active,
                            offset,
                        },
                        offsets.end,
                        now,
                    )?;
                    Ok(leader.has_joiner(offsets.high_watermark, now))
                })
            });
            advancing.extend(partition.newly_committed().map(|_| Arc::clone(partition)));
            match noted.map_err(|error| error.kind).flatten() {
                Ok(has_joiner) => {
                    any_joiner |= has_joiner;
                    partition.note_follower_start(self.id, wanted.log_start);
                }
                Err(error) => query.targets[place].partition = Err(error),
            }
        }
        if any_joiner {
            replicas.joiner_waits.notify_one();
        }
        if !advancing.is_empty() {
            blocking(move || advancing.iter().for_each(|partition| partition.with_log(|_| ())))
                .await;
        }
    }
}
