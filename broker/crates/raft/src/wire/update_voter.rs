//! UpdateRaftVoter, and the voter that AddRaftVoter names.

use ferry_wire::{LeaderEpoch, text};
use kafka_protocol::ResponseError::{self, InvalidRequest};
use kafka_protocol::messages::update_raft_voter_request::{KRaftVersionFeature, Listener};
use kafka_protocol::messages::update_raft_voter_response::CurrentLeader;
use kafka_protocol::messages::{
    AddRaftVoterRequest, UpdateRaftVoterRequest, UpdateRaftVoterResponse,
};
use uuid::Uuid;

use super::{Identity, QuorumApi, replica};
use crate::{Body, Endpoint, KRAFT_VERSIONS, Request, Response, Voter};

/// Every snapshot repeats the voters, so what one may say of itself is bounded.
const MAX_ENDPOINTS: usize = 32;
const MAX_NAME_BYTES: usize = 255;

fn voter((id, directory): (i32, Uuid), endpoints: Vec<Endpoint>, me: &Identity) -> Option<Voter> {
    let key = replica(id, directory).filter(|_| !directory.is_nil())?;
    let is_sound = |it: &Endpoint| {
        [&it.listener, &it.host].iter().all(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
    };
    Endpoint::find(&endpoints, &me.listener)?;
    (endpoints.len() <= MAX_ENDPOINTS && endpoints.iter().all(is_sound)).then_some(Voter {
        key,
        endpoints,
        versions: KRAFT_VERSIONS,
    })
}

/// Returns `None` unless it has a directory id, and an address on the quorum's listener.
pub fn added_voter(request: &AddRaftVoterRequest, me: &Identity) -> Option<Voter> {
    voter((request.voter_id, request.voter_directory_id), to_endpoints!(request.listeners), me)
}

pub fn update_voter_request(
    epoch: LeaderEpoch,
    voter: &Voter,
    me: &Identity,
) -> UpdateRaftVoterRequest {
    let versions = KRaftVersionFeature::default()
        .with_min_supported_version(voter.versions.0)
        .with_max_supported_version(voter.versions.1);
    UpdateRaftVoterRequest::default()
        .with_cluster_id(me.cluster())
        .with_current_leader_epoch(epoch.0)
        .with_voter_id(voter.key.id.0)
        .with_voter_directory_id(voter.key.directory)
        .with_listeners(to_listeners!(voter.endpoints, Listener))
        .with_k_raft_version_feature(versions)
}

impl QuorumApi for UpdateRaftVoterRequest {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError> {
        me.check_cluster(self.cluster_id.as_ref())?;
        let feature = &self.k_raft_version_feature;
        let versions = (feature.min_supported_version, feature.max_supported_version);
        let voter =
            voter((self.voter_id, self.voter_directory_id), to_endpoints!(self.listeners), me);
        let voter =
            voter.filter(|_| (0..=versions.1).contains(&versions.0)).ok_or(InvalidRequest)?;
        let epoch = LeaderEpoch(self.current_leader_epoch);
        Ok(Request::UpdateVoter { epoch, voter: Voter { versions, ..voter } })
    }

    fn write_response(response: Result<Response, ResponseError>, listener: &str) -> Self::Response {
        let response = match response {
            Ok(response) => response,
            Err(error) => return UpdateRaftVoterResponse::default().with_error_code(error.code()),
        };
        let mut leader = CurrentLeader::default()
            .with_leader_id(response.leader_id())
            .with_leader_epoch(response.epoch.0);
        if let Some(endpoint) = Endpoint::find(&response.endpoints, listener) {
            leader = leader.with_host(text(&endpoint.host)).with_port(endpoint.port.into());
        }
        UpdateRaftVoterResponse::default()
            .with_error_code(response.error_code())
            .with_current_leader(leader)
    }

    fn read_response(response: Self::Response, listener: &str) -> Result<Response, ResponseError> {
        let CurrentLeader { leader_id, leader_epoch, host, port, .. } = &response.current_leader;
        if *leader_epoch < 0 {
            return Err(ResponseError::try_from_code(response.error_code).unwrap_or(InvalidRequest));
        }
        let read =
            Response::from_wire(*leader_epoch, *leader_id, response.error_code, Body::Acknowledged);
        Ok(read.reached_at(listener, [(*leader_id, host, *port)]))
    }
}
