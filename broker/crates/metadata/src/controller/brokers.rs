//! Brokers coming and going, and the elections that follow.

use ferry_wire::NodeId;

use super::Controller;
use crate::Record;
use crate::records::{Broker, BrokerChange, PartitionChange};

impl Controller {
    /// Registers a new incarnation of a broker, fenced until its logs are ready.
    pub fn register_broker(&mut self, broker: Broker) {
        let epoch = self.image.end_offset().0;
        self.emit(Record::RegisterBroker(Broker { epoch, fenced: true, ..broker }));
    }

    /// Lets a broker serve. Each partition that it leads starts a new epoch, so that clients notice
    /// if a crash cut the log's tail.
    pub fn unfence_broker(&mut self, id: NodeId) {
        let Some(broker) = self.image.broker(id).filter(|broker| broker.fenced) else { return };
        self.emit(Record::BrokerChange(BrokerChange {
            id,
            epoch: broker.epoch,
            fenced: Some(false),
        }));

        let elections: Vec<_> = (self.image.topics().flat_map(|topic| &topic.partitions))
            .filter(|partition| [id, NodeId::NONE].contains(&partition.leader))
            .filter(|partition| partition.isr.contains(&id))
            .map(|partition| PartitionChange {
                index: partition.index,
                topic_id: partition.topic_id,
                isr: None,
                leader: Some(id),
            })
            .collect();
        for election in elections {
            self.emit(Record::PartitionChange(election));
        }
    }
}
