//! A follower's side of a fetch session: after the first request it names only what changed.

use std::collections::HashMap;

use ferry_cluster::fetch_session::{SessionPosition, is_incremental};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use uuid::Uuid;

#[derive(Default)]
pub(crate) struct ReplicaFetchSession {
    position: SessionPosition,
    sent: HashMap<(Uuid, i32), FetchPartition>,
}

impl ReplicaFetchSession {
    pub fn request(&mut self, wanted: Vec<(Uuid, FetchPartition)>) -> FetchRequest {
        let request = self.position.request();
        let mut before = std::mem::take(&mut self.sent);
        if !is_incremental(&request) {
            before.clear();
        }
        let mut topics = Vec::<FetchTopic>::new();
        for (topic_id, partition) in wanted {
            let key = (topic_id, partition.partition);
            if before.remove(&key).as_ref() != Some(&partition) {
                match topics.last_mut().filter(|topic| topic.topic_id == topic_id) {
                    Some(topic) => topic.partitions.push(partition.clone()),
                    None => topics.push(
                        FetchTopic::default()
                            .with_topic_id(topic_id)
                            .with_partitions(vec![partition.clone()]),
                    ),
                }
            }
            self.sent.insert(key, partition);
        }
        let forgotten = before.keys().map(|(id, index)| {
            ForgottenTopic::default().with_topic_id(*id).with_partitions(vec![*index])
        });
        request.with_topics(topics).with_forgotten_topics_data(forgotten.collect())
    }

    pub fn answered(&mut self, request: &FetchRequest, response: &FetchResponse) {
        // An error names no session, and the next request must still close the old one.
        if response.error_code == 0 {
            self.position.answered(request, response);
        }
    }
}
