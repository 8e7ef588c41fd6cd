//! What a voter must remember across a crash: Kafka's `quorum-state` file.

use ferry_wire::{LeaderEpoch, NodeId};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ElectionState {
    pub epoch: LeaderEpoch,
    pub leader: Option<NodeId>,
    pub voted_for: Option<NodeId>,
    pub voters: Vec<NodeId>,
    /// The voter started with nothing, and has not yet made up for what it may have forgotten.
    pub catching_up: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("not a quorum-state file: {0}")]
pub struct ElectionStateError(#[from] serde_json::Error);

/// Version 0 is the one for a static set of voters.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    #[serde(default)]
    cluster_id: String,
    leader_id: i32,
    leader_epoch: i32,
    voted_id: i32,
    #[serde(default)]
    applied_offset: i64,
    #[serde(default)]
    current_voters: Vec<Voter>,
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
        Ok(Self {
            epoch: LeaderEpoch(file.leader_epoch),
            leader: NodeId(file.leader_id).known(),
            voted_for: NodeId(file.voted_id).known(),
            voters: file.current_voters.iter().map(|voter| NodeId(voter.voter_id)).collect(),
            catching_up: file.catching_up,
        })
    }

    pub fn to_json(&self) -> Vec<u8> {
        let file = File {
            cluster_id: String::new(),
            leader_id: self.leader.unwrap_or(NodeId::NONE).0,
            leader_epoch: self.epoch.0,
            voted_id: self.voted_for.unwrap_or(NodeId::NONE).0,
            applied_offset: 0,
            current_voters: self.voters.iter().map(|id| Voter { voter_id: id.0 }).collect(),
            data_version: 0,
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
}
