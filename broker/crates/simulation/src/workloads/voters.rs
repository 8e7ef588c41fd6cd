//! An operator makes the quorum dynamic, and then takes a voter out and back in, again and again.

use ferry_wire::{parse_uuid, text};
use kafka_protocol::ResponseError::{self, DuplicateVoter, VoterNotFound};
use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{
    AddRaftVoterRequest, RemoveRaftVoterRequest, UpdateFeaturesRequest,
};
use rand::seq::IndexedRandom;

use super::Calm;
use crate::client::insist;
use crate::cluster::{CONTROLLER_PORT, Cluster, VOTERS};
use crate::machine::disk;
use crate::sights::Sight;

/// A change that was made by an earlier try is refused with `already`.
fn unless(already: ResponseError, code: i16) -> i16 {
    if code == already.code() { 0 } else { code }
}

pub async fn run(cluster: &Cluster, calm: &Calm) {
    let mut client = cluster.client();
    let update =
        FeatureUpdateKey::default().with_feature(text("kraft.version")).with_max_version_level(1);
    let upgrade = UpdateFeaturesRequest::default().with_feature_updates(vec![update]);
    insist("the quorum is dynamic", async || {
        client.call(&upgrade, 2, |it| it.error_code).await.ok()
    })
    .await;
    // A removal that arrives late could take a second voter out, so it is always the same one.
    let host = *VOTERS.choose(&mut rand::rng()).unwrap();
    let meta = std::fs::read_to_string(disk::folder(host).join("meta.properties")).unwrap();
    let directory =
        meta.lines().find_map(|line| parse_uuid(line.strip_prefix("directory.id=")?)).unwrap();
    let listener = Listener::default()
        .with_name(text("CONTROLLER"))
        .with_host(text(host.ip().to_string()))
        .with_port(CONTROLLER_PORT);
    let remove = RemoveRaftVoterRequest::default()
        .with_cluster_id(None)
        .with_voter_id(host.0.into())
        .with_voter_directory_id(directory);
    let add = AddRaftVoterRequest::default()
        .with_cluster_id(None)
        .with_voter_id(host.0.into())
        .with_voter_directory_id(directory)
        .with_listeners(vec![listener]);
    while calm.is_awaited_after(800).await {
        let removed =
            async || client.call(&remove, 0, |it| unless(VoterNotFound, it.error_code)).await.ok();
        insist("a voter is removed", removed).await;
        calm.is_awaited_after(800).await;
        let added =
            async || client.call(&add, 0, |it| unless(DuplicateVoter, it.error_code)).await.ok();
        insist("a voter is added", added).await;
        Sight::VoterRemovedAndAdded.note();
    }
}
