//! Brokers coming and going, and the elections that follow.
//!
//! A broker goes from registered (fenced) to active, and from there back to fenced: when it falls
//! silent, or by way of a controlled shutdown, after which only a new registration revives it.

use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;

use super::{Controller, Election};
use crate::Record;
use crate::records::{Broker, BrokerChange, BrokerRemoval, Partition};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heartbeat {
    pub broker: NodeId,
    pub epoch: i64,
    /// The last record that the broker has applied.
    pub metadata_offset: i64,
    pub want_fence: bool,
    pub want_shut_down: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HeartbeatReply {
    pub is_caught_up: bool,
    pub is_fenced: bool,
    pub should_shut_down: bool,
}

/// What a broker that leaves the ISRs is known to hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Holds {
    Everything,
    /// It crashed, and may have lost what was not yet on its disk.
    Most,
    Nothing,
}

impl Controller {
    /// Registers a new incarnation of a broker, fenced until its logs are ready, and returns its epoch.
    /// `clean_epoch` is the epoch in which it last shut down cleanly. `is_alive` tells whether the
    /// incarnation before it still has a session.
    pub fn register_broker(
        &mut self,
        broker: Broker,
        clean_epoch: Option<i64>,
        is_alive: bool,
    ) -> Result<i64, ApiError> {
        self.check_features(&broker)?;
        if let Some(old) = self.image.broker(broker.id).cloned() {
            if old.incarnation == broker.incarnation {
                // As in Kafka, a broker that registers again amends what it has said.
                if old.endpoints != broker.endpoints {
                    let amended = Broker { endpoints: broker.endpoints, ..Broker::clone(&old) };
                    self.emit(Record::RegisterBroker(amended));
                }
                return Ok(old.epoch);
            }
            let kept_its_folders = old.log_dirs.iter().all(|id| broker.log_dirs.contains(id));
            // A folder's lock admits one process, so whoever has the folders has outlived the last.
            if is_alive && !old.fenced && (!kept_its_folders || old.log_dirs.is_empty()) {
                let message = format!(
                    "A broker with node.id {} and other folders runs, or has only just stopped.",
                    old.id
                );
                return Err(ApiError::new(ResponseError::DuplicateBrokerRegistration, message));
            }
            self.set_fenced(&old, true);
            self.withdraw(
                old.id,
                match (kept_its_folders, clean_epoch == Some(old.epoch)) {
                    (false, _) => Holds::Nothing,
                    (true, false) => Holds::Most,
                    (true, true) => Holds::Everything,
                },
            );
        }
        let epoch = self.image.end_offset().0;
        self.emit(Record::RegisterBroker(Broker {
            epoch,
            fenced: true,
            in_controlled_shutdown: false,
            ..broker
        }));
        Ok(epoch)
    }

    fn check_features(&self, broker: &Broker) -> Result<(), ApiError> {
        for (name, level) in self.image.features() {
            if !broker.supports(name, level) {
                let message = format!(
                    "The cluster uses {name} at level {level}, which broker {} lacks.",
                    broker.id
                );
                return Err(ApiError::new(ResponseError::UnsupportedVersion, message));
            }
        }
        Ok(())
    }

    pub fn heartbeat(&mut self, beat: &Heartbeat) -> Result<HeartbeatReply, ApiError> {
        let broker = self.broker_in_epoch(beat.broker, beat.epoch)?;
        let is_caught_up = beat.metadata_offset >= broker.epoch;
        if beat.want_shut_down && !broker.fenced && !broker.in_controlled_shutdown {
            // It goes on serving until its next beat, and so can send its clients to the new leaders.
            let change = BrokerChange {
                id: broker.id,
                epoch: broker.epoch,
                fenced: None,
                in_controlled_shutdown: true,
                log_dirs: None,
            };
            self.emit(Record::BrokerChange(change));
            self.withdraw(broker.id, Holds::Everything);
        } else if beat.want_shut_down || beat.want_fence {
            self.fence_broker(broker.id);
        } else if broker.fenced && is_caught_up && !broker.in_controlled_shutdown {
            self.set_fenced(&broker, false);
            let orphaned = |partition: &Partition| {
                partition.leader == NodeId::NONE && partition.replicas.contains(&broker.id)
            };
            self.update_partitions(orphaned, Election::IfNeeded, |_| {});
        }
        let is_fenced = self.image.broker(broker.id).is_none_or(|broker| broker.fenced);
        Ok(HeartbeatReply {
            is_caught_up,
            is_fenced,
            should_shut_down: is_fenced && beat.want_shut_down,
        })
    }

    /// Takes a silent broker out of every ISR, and gives its partitions other leaders.
    pub fn fence_broker(&mut self, id: NodeId) {
        if let Some(broker) = self.image.broker(id).filter(|broker| !broker.fenced).cloned() {
            self.set_fenced(&broker, true);
            self.withdraw(id, Holds::Everything);
        }
    }

    /// Forgets a broker that is gone for good.
    pub fn unregister_broker(&mut self, id: NodeId) -> Result<(), ApiError> {
        let epoch = self.registered(id)?.epoch;
        self.emit(Record::UnregisterBroker(BrokerRemoval { id, epoch }));
        self.withdraw(id, Holds::Nothing);
        Ok(())
    }

    fn registered(&self, id: NodeId) -> Result<&Broker, ApiError> {
        let unknown = || {
            ApiError::new(
                ResponseError::BrokerIdNotRegistered,
                format!("Broker {id} is not registered."),
            )
        };
        self.image.broker(id).ok_or_else(unknown)
    }

    /// Refuses a request from an incarnation that has been replaced.
    pub fn broker_in_epoch(&self, id: NodeId, epoch: i64) -> Result<Broker, ApiError> {
        // A deposed controller has not seen the registration, and must not end a healthy broker.
        if epoch >= self.image.end_offset().0 {
            let message = format!("Another controller gave broker {id} its epoch {epoch}.");
            return Err(ApiError::new(ResponseError::NotController, message));
        }
        self.image.broker(id).filter(|broker| broker.epoch == epoch).cloned().ok_or_else(|| {
            ApiError::new(
                ResponseError::StaleBrokerEpoch,
                format!("Broker {id} is not registered in epoch {epoch}."),
            )
        })
    }

    fn set_fenced(&mut self, broker: &Broker, fenced: bool) {
        if broker.fenced != fenced {
            let change = BrokerChange {
                id: broker.id,
                epoch: broker.epoch,
                fenced: Some(fenced),
                in_controlled_shutdown: false,
                log_dirs: None,
            };
            self.emit(Record::BrokerChange(change));
        }
    }

    fn withdraw(&mut self, id: NodeId, holds: Holds) {
        self.update_partitions(
            |partition| partition.replicas.contains(&id),
            Election::IfNeeded,
            |partition| {
                let was_whole = partition.isr.contains(&id) || partition.eligible.contains(&id);
                let last_known = &mut partition.last_known_eligible;
                if partition.leader == id {
                    last_known.retain(|other| *other != id);
                    last_known.insert(0, id);
                }
                match holds {
                    Holds::Most if was_whole && !last_known.contains(&id) => last_known.push(id),
                    Holds::Nothing => last_known.retain(|other| *other != id),
                    _ => {}
                }
                partition.isr.retain(|other| *other != id);
                match holds {
                    Holds::Everything if was_whole && !partition.eligible.contains(&id) => {
                        partition.eligible.push(id)
                    }
                    Holds::Everything => {}
                    _ => partition.eligible.retain(|other| *other != id),
                }
            },
        );
    }
}
