//! Finds out whether Apache Kafka can take a node's place, and readies a stopped node for it.
//!
//! The files are in Kafka's formats already, so nothing is converted. What can go wrong is state
//! that only Ferry understands, and a config that the two read differently.

mod defaults;
mod file;
mod folders;
mod kafka_keys;
mod listeners;
mod logins;
mod mechanisms;
mod report;
mod review;
mod sasl;
mod stored;
mod tls;
mod values;

use anyhow::{Context, ensure};
use ferry_cluster::{ControllerChannel, MetadataCache};
use ferry_env::blocking;
use ferry_metadata::ClusterImage;
use ferry_raft::VoterSet;
use ferry_storage::Storage;
use ferry_wire::ApiError;
use ferry_wire::handover::{
    CheckHandoverRequest, CheckHandoverResponse, Consequence, HandoverFinding,
};
use kafka_protocol::ResponseError;

pub use report::HandoverReport;
pub use review::KafkaVersion;

use crate::BrokerConfig;
use crate::quorum::{self, StoredQuorum};
use review::Review;

/// Each rule sees the config as the rules before it have mended it.
fn review(
    config: &BrokerConfig,
    (image, voters): (&ClusterImage, &VoterSet),
    version: Option<KafkaVersion>,
) -> Vec<HandoverFinding> {
    let mut review = Review::new(config, image, voters, version);
    file::check(&mut review);
    // The other rules would misjudge a secret that only the running node has.
    if config.origin.outside.keys().any(|key| !config.origin.merged.contains_key(key)) {
        return review.finish();
    }
    for rule in [
        defaults::check,
        listeners::check,
        values::check,
        tls::check,
        sasl::check,
        logins::check,
        stored::check,
        folders::check,
    ] {
        rule(&mut review);
    }
    review.finish()
}

/// This only reads, so the node may be running.
pub(crate) fn check(
    config: &BrokerConfig,
    version: Option<KafkaVersion>,
) -> anyhow::Result<HandoverReport> {
    folders::check_owner(config)?;
    let read = quorum::read_beside(&config.storage.metadata_log_dir());
    let StoredQuorum { image, voters, election } = read.context("cannot read the metadata log")?;
    ensure!(
        !election.is_some_and(|it| it.catching_up) && image.features().next().is_some(),
        "this node has not caught up with the quorum yet; run Ferry on it until it has"
    );
    Ok(HandoverReport(review(config, (&image, &voters), version)))
}

/// Changes nothing unless the check finds the node ready.
pub(crate) fn prepare(
    config: &BrokerConfig,
    version: Option<KafkaVersion>,
) -> anyhow::Result<HandoverReport> {
    let storage = Storage::open_formatted(&config.storage)?;
    let report = check(config, version)?;
    ensure!(report.is_ready(), "{}\n{report}", report.verdict());
    folders::prepare(config, &storage)?;
    Ok(report)
}

/// Answers CheckHandover. It reads the file again, so that lines added since the start count.
pub(crate) async fn answer(
    config: &BrokerConfig,
    controller: &ControllerChannel,
    metadata: &MetadataCache,
    voters: VoterSet,
    request: CheckHandoverRequest,
) -> Result<CheckHandoverResponse, ApiError> {
    let version = request
        .kafka_version
        .map(|it| it.parse())
        .transpose()
        .map_err(|problem: String| ApiError::new(ResponseError::InvalidRequest, problem))?;
    let mut response = CheckHandoverResponse { voters: voters.ids(), ..Default::default() };
    if !config.origin.is_loaded {
        return Ok(response);
    }
    controller.catch_up().await;
    let (origin, image) = (config.origin.clone(), metadata.image());
    let judge =
        move || match BrokerConfig::load_for_handover(origin.path.as_deref(), &origin.overrides) {
            Ok(config) => review(&config, (&image, &voters), version),
            // The error may quote a line of the file, which is not the caller's to read.
            Err(_) => vec![HandoverFinding {
                consequence: Consequence::Fails,
                message:
                    "Its config file can no longer be loaded. Run the check on the node to see why."
                        .into(),
                ..Default::default()
            }],
        };
    response.findings = blocking(judge).await;
    response.is_checked = true;
    Ok(response)
}
