//! A follower's side of a fetch session: after the first request it names only what changed.

use std::collections::HashMap;

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use uuid::Uuid;

#[derive(Default)]
pub(super) struct Session {
    id: i32,
    /// 0 asks for a new session, and closes the one that `id` names.
    epoch: i32,
    sent: HashMap<(Uuid, i32), FetchPartition>,
}

impl Session {
    /// Until [`Self::answered`] follows, the session counts as broken, so a request may be abandoned.
    pub fn request(&mut self, wanted: Vec<(Uuid, FetchPartition)>) -> FetchRequest {
        let epoch = std::mem::take(&mut self.epoch);
        let mut before = std::mem::take(&mut self.sent);
        if epoch == 0 {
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
        FetchRequest::default()
            .with_session_id(self.id)
            .with_session_epoch(epoch)
            .with_topics(topics)
            .with_forgotten_topics_data(forgotten.collect())
    }

    pub fn answered(&mut self, request: &FetchRequest, response: &FetchResponse) {
        if response.error_code == 0 {
            self.id = response.session_id;
            self.epoch =
                if self.id == 0 { 0 } else { request.session_epoch.checked_add(1).unwrap_or(1) };
        }
    }
}
