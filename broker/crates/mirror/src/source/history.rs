//! What a source says of having mirrored this cluster's topics before.

use std::collections::HashMap;

use ferry_client::{ClientError, Cluster};
use ferry_cluster::NodeIdentity;
use ferry_wire::mirror::{FailureKind, MirrorCut};
use ferry_wire::{ApiError, TopicId};

use crate::protocol::calls::{MirrorHistoryRequest, TopicHistory};
use crate::protocol::failure::Failure;

/// Asks the source for each topic's history. Apache Kafka has never mirrored anything.
pub(crate) async fn ask_history(
    own: &NodeIdentity,
    source: &Cluster,
    topics: Vec<String>,
) -> Result<HashMap<String, TopicHistory>, ClientError> {
    if topics.is_empty() {
        return Ok(HashMap::new());
    }
    let request = MirrorHistoryRequest { cluster_id: own.cluster_id.to_string(), topics };
    let reply = match source.send(&request).await {
        Err(ClientError::Unsupported { .. }) => return Ok(HashMap::new()),
        reply => reply?,
    };
    let refused =
        |error: ApiError| ClientError::refused_with("mirrors", error.kind, &error.message);
    reply.status.result().map_err(refused)?;
    Ok(reply.topics.into_iter().map(|topic| (topic.name.clone(), topic)).collect())
}

/// Returns where the source's copy of our topic ended. It refuses a loop.
pub(crate) fn their_cuts(
    history: Option<&TopicHistory>,
    topic: TopicId,
) -> Result<&[MirrorCut], Failure> {
    match history {
        Some(TopicHistory { stopped: false, name, mirror, .. }) => Err(Failure::new(
            FailureKind::Loop,
            format!(
                "The source is mirroring '{name}' from this cluster. Stop its mirror '{mirror}' \
                 first."
            ),
        )),
        Some(history) if history.source_topic_id == topic => Ok(&history.cuts),
        _ => Ok(&[]),
    }
}
