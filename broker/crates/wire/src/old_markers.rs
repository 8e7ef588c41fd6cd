//! WriteTxnMarkers v0, which is all that Kafka has before 2.8. Kafka 4 and `kafka-protocol` lack it.

use crate::{ProducerEpoch, ProducerId, wire_api, wire_struct};

wire_api!(27, WriteTxnMarkersV0Request => WriteTxnMarkersV0Response, flexible = false);

wire_struct! {
    pub struct WriteTxnMarkersV0Request {
        pub markers: Vec<Marker>,
    }

    pub struct Marker {
        pub producer_id: ProducerId,
        pub producer_epoch: ProducerEpoch,
        pub commit: bool,
        pub topics: Vec<MarkerTopic>,
        pub coordinator_epoch: i32,
    }

    pub struct MarkerTopic {
        pub name: String,
        pub partitions: Vec<i32>,
    }

    pub struct WriteTxnMarkersV0Response {
        pub markers: Vec<MarkerResult>,
    }

    pub struct MarkerResult {
        pub producer_id: ProducerId,
        pub topics: Vec<TopicResult>,
    }

    pub struct TopicResult {
        pub name: String,
        pub partitions: Vec<PartitionResult>,
    }

    pub struct PartitionResult {
        pub partition: i32,
        pub error_code: i16,
    }
}
