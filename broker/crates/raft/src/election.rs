//! What a voter must remember across a crash: Kafka's `quorum-state` file.

use ferry_wire::{LeaderEpoch, NodeId, format_uuid, parse_uuid};
use serde::{Deserialize, Serialize};

use crate::ReplicaKey;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ElectionState {
    pub epoch: LeaderEpoch,
    pub leader: Option<NodeId>,
    pub voted_for: Option<ReplicaKey>,
    /// The static voters. It is empty where the log names them, or the node does not know them.
    pub voters: Vec<NodeId>,
    /// The voter started with nothing, and has not yet made up for what it may have forgotten.
    pub catching_up: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("not a quorum-state file: {0}")]
pub struct ElectionStateError(#[from] serde_json::Error);

/// Version 0 is the one for a static set of voters. Each optional field is in only one version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster_id: Option<String>,
    leader_id: i32,
    leader_epoch: i32,
    voted_id: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    voted_directory_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    applied_offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    current_voters: Option<Vec<Voter>>,
    #[serde(rename = "data_version")]
    data_version: i16,
    /// This field is Ferry's own, and is written only while it is true.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    catching_up: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Voter {
    voter_id: i32,
}

impl ElectionState {
    pub fn from_json(json: &[u8]) -> Result<Self, ElectionStateError> {
        let file: File = serde_json::from_slice(json)?;
        let directory = file.voted_directory_id.as_deref().and_then(parse_uuid).unwrap_or_default();
        let voters = file.current_voters.iter().flatten();
        Ok(Self {
            epoch: LeaderEpoch(file.leader_epoch),
            leader: NodeId(file.leader_id).known(),
            voted_for: NodeId(file.voted_id).known().map(|id| ReplicaKey { id, directory }),
            voters: voters.map(|voter| NodeId(voter.voter_id)).collect(),
            catching_up: file.catching_up,
        })
    }

    pub fn to_json(&self) -> Vec<u8> {
        let is_static = !self.voters.is_empty();
        let vote = self.voted_for.unwrap_or(ReplicaKey::with_any_directory(NodeId::NONE));
        let voters = self.voters.iter().map(|id| Voter { voter_id: id.0 });
        let file = File {
            cluster_id: is_static.then(String::new),
            leader_id: self.leader.unwrap_or(NodeId::NONE).0,
            leader_epoch: self.epoch.0,
            voted_id: vote.id.0,
            voted_directory_id: (!is_static).then(|| format_uuid(vote.directory)),
            applied_offset: is_static.then_some(0),
            current_voters: is_static.then(|| voters.collect()),
            data_version: i16::from(!is_static),
            catching_up: self.catching_up,
        };
        serde_json::to_vec(&file).expect("numbers and strings always serialise")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_has_kafkas_fields() {
        let json = r#"{"clusterId":"","leaderId":1,"leaderEpoch":4,"votedId":-1,"appliedOffset":0,"currentVoters":[{"voterId":1}],"data_version":0}"#;
        let state = ElectionState::from_json(json.as_bytes()).unwrap();
        assert_eq!(
            (state.epoch, state.leader, state.voted_for),
            (LeaderEpoch(4), Some(NodeId(1)), None)
        );
        assert_eq!(state.to_json(), json.as_bytes());

        let catching_up = ElectionState { catching_up: true, ..state };
        assert_eq!(ElectionState::from_json(&catching_up.to_json()).unwrap(), catching_up);
    }

    #[test]
    fn in_a_dynamic_quorum_a_vote_is_for_one_disk() {
        let json = r#"{"leaderId":-1,"leaderEpoch":4,"votedId":2,"votedDirectoryId":"AAAAAAAAAAAAAAAAAAAABw","data_version":1}"#;
        let state = ElectionState::from_json(json.as_bytes()).unwrap();
        let directory = uuid::Uuid::from_u128(7);
        assert_eq!(state.voted_for, Some(ReplicaKey { id: NodeId(2), directory }));
        assert_eq!(state.to_json(), json.as_bytes());
    }
}
