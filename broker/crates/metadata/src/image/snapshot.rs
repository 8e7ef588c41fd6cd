//! An image as the shortest run of records that builds it.

use ferry_wire::NodeId;

use super::ClusterImage;
use crate::Record;
use crate::config::{Overrides, Resource};
use crate::features::METADATA_VERSION;
use crate::records::{
    Broker, ConfigEntry, FeatureLevel, Mirror, MirrorCreation, MirrorRecord, ProducerIds,
    TopicCreation,
};

impl ClusterImage {
    pub fn to_records(&self) -> Vec<Record> {
        let mut features: Vec<_> = self.features().collect();
        // Kafka needs this one before it can read any other record.
        features.sort_by_key(|(name, _)| *name != METADATA_VERSION);
        let mut records: Vec<_> = (features.into_iter())
            .map(|(name, level)| Record::FeatureLevel(FeatureLevel { name: name.into(), level }))
            .collect();
        records.extend(self.brokers().map(Broker::clone).map(Record::RegisterBroker));
        records.extend(
            self.configs.iter().flat_map(|(resource, configs)| config_records(resource, configs)),
        );
        records.extend(
            self.mirrors().map(|mirror| MirrorRecord::Mirror(Mirror::clone(mirror)).into()),
        );
        records.extend(self.sync_mirror().map(|it| MirrorRecord::SyncMirror(it.clone()).into()));
        for topic in self.topics() {
            records
                .push(Record::Topic(TopicCreation { name: topic.name.to_string(), id: topic.id }));
            records
                .extend(config_records(&Resource::Topic(topic.name.to_string()), &topic.configs));
            records.extend(topic.partitions.iter().cloned().map(Record::Partition));
            let awaited = topic.awaited.as_deref().cloned();
            records.extend(awaited.map(|awaited| MirrorRecord::Awaited(awaited).into()));
            let creation = |offset| MirrorCreation { topic_id: topic.id, offset };
            records.extend(topic.created_at.map(|at| MirrorRecord::Creation(creation(at)).into()));
            records.extend(
                topic
                    .mirror
                    .as_deref()
                    .cloned()
                    .map(|topic_mirror| MirrorRecord::Topic(topic_mirror).into()),
            );
        }
        records.extend(self.kafkas_configs.values().cloned().map(Record::Config));
        records.extend(self.security.to_records());
        if self.next_producer_id.0 > 0 {
            let (next, floor) = (self.next_producer_id, Some(self.producer_id_floor));
            records.push(Record::ProducerIds(ProducerIds {
                broker: NodeId::NONE,
                broker_epoch: -1,
                next,
                floor,
            }));
        }
        records
    }
}

fn config_records(resource: &Resource, configs: &Overrides) -> Vec<Record> {
    configs
        .iter()
        .map(|(name, value)| Record::Config(ConfigEntry::new(resource, name, Some(value))))
        .collect()
}
