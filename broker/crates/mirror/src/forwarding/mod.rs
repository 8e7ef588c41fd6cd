//! Passes clients' calls on to a mirror's source, which stays the truth until a switch.
//!
//! Reads are always served from the copy. Each topic, group and transactional id lives on one of
//! the two clusters, and a call about it is answered there.
//!
//! | Part | Job |
//! |---|---|
//! | `writes`, `groups`, `transactions`, `topics` | Say where a call goes, and pass it on |
//! | `relay` | Calls a coordinator of the source for one client |
//! | `session` | Keeps each client's own connections to the source |
//! | `rights` | Refuses whom the source would refuse |
//! | `in_flight` | Counts the calls that a switch must wait for |
//! | `direct_writes` | Finds the records that did not come through this broker |
//! | `forgotten` | Keeps a switch from coming while a producer restarts its sequence |
//! | `tasks` | Answers other brokers, and does this broker's part of a switch |
//! | `census` | Puts together who uses which cluster |

pub(crate) mod census;
mod direct_writes;
mod forgotten;
mod groups;
mod in_flight;
mod relay;
mod rights;
mod session;
pub(crate) mod tasks;
mod topics;
mod transactions;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator_runtime::{GroupCoordinator, TransactionCoordinator};
use ferry_env::Lifetime;
use ferry_metadata::ClusterImage;
use ferry_replica::ReplicaManager;
use ferry_wire::ApiError;
use tokio::time::{Instant, timeout, timeout_at};

use self::direct_writes::DirectWrites;
use self::forgotten::ForgottenProducers;
use self::groups::RelayedGroups;
pub use self::groups::{GroupCall, GroupRelay};
pub(crate) use self::groups::{SourceGroup, release_members};
use self::in_flight::InFlight;
use self::rights::SourceRights;
use self::session::Sessions;
pub use self::session::{ClientSession, MovedClient};
pub use self::topics::TopicChange;
pub use self::transactions::Addition;
pub use self::writes::{ForwardedWrite, SentWrite, WriteOptions, WritePermit};
use crate::channel::MirrorChannel;
use crate::leader::manager::MirrorMetadataManager;
use crate::source::SourceCluster;
use crate::source::registry::Sources;

/// A right that the source takes away counts here after this long.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A call with no time-out of its own is held this long. Java's clients wait for 30 seconds.
const MAX_HOLD: Duration = Duration::from_secs(25);

pub(crate) struct ForwarderSetup {
    pub sources: Arc<Sources>,
    pub replicas: Arc<ReplicaManager>,
    pub leader: Arc<MirrorMetadataManager>,
    pub groups: GroupCoordinator,
    pub transactions: Arc<TransactionCoordinator>,
    pub lifetime: Arc<Lifetime>,
    pub has_authorizer: bool,
    pub max_connections: usize,
}

pub struct Forwarder {
    channel: MirrorChannel,
    sources: Arc<Sources>,
    replicas: Arc<ReplicaManager>,
    leader: Arc<MirrorMetadataManager>,
    groups: GroupCoordinator,
    transactions: Arc<TransactionCoordinator>,
    lifetime: Arc<Lifetime>,
    rights: SourceRights,
    sessions: Sessions,
    /// The calls that change a topic on the source, by the topic's name.
    topic_calls: InFlight,
    /// The calls that change a group there, by the group's id.
    group_calls: InFlight,
    relayed_groups: RelayedGroups,
    direct_writes: Arc<DirectWrites>,
    forgotten: Arc<ForgottenProducers>,
}

impl Forwarder {
    pub(crate) fn new(setup: ForwarderSetup) -> Self {
        let ForwarderSetup { sources, replicas, leader, groups, transactions, lifetime, .. } =
            setup;
        Self {
            channel: sources.channel.clone(),
            sources,
            replicas,
            leader,
            groups,
            transactions,
            lifetime,
            rights: SourceRights::new(setup.has_authorizer),
            sessions: Sessions::new(setup.max_connections),
            topic_calls: InFlight::default(),
            group_calls: InFlight::default(),
            relayed_groups: RelayedGroups::default(),
            direct_writes: Arc::default(),
            forgotten: Arc::default(),
        }
    }

    /// Follows the source's ACLs while a mirror forwards, and drops all that it knows afterwards.
    pub(crate) async fn run(self: Arc<Self>) {
        let mut images = self.channel.metadata.subscribe();
        while images.wait_for(|image| image.forwarding_mirror().is_some()).await.is_ok() {
            let Some(name) = self.image().forwarding_mirror().map(|it| it.name.clone()) else {
                continue;
            };
            let upkeep = async {
                loop {
                    if let Ok(source) = self.sources.get(&name) {
                        _ = timeout(MAX_HOLD, self.rights.refresh(&source)).await;
                    }
                    self.relayed_groups.forget_idle();
                    tokio::time::sleep(UPKEEP_INTERVAL).await;
                }
            };
            let has_ended = |image: &Arc<ClusterImage>| {
                image.forwarding_mirror().is_none_or(|it| it.name != name)
            };
            tokio::select! {
                () = upkeep => {}
                () = async { _ = images.wait_for(has_ended).await } => {}
            }
            self.rights.forget();
            self.sessions.disconnect_all();
            self.relayed_groups.clear();
            self.direct_writes.clear();
        }
    }

    fn image(&self) -> Arc<ClusterImage> {
        self.channel.metadata.image()
    }

    /// Returns the source that calls are passed on to, if there is one.
    fn source_in(&self, image: &ClusterImage) -> Result<Option<Arc<SourceCluster>>, ApiError> {
        image.forwarding_mirror().map(|mirror| self.sources.get(&mirror.name)).transpose()
    }

    /// Holds a call until the metadata is newer than `image`. Returns false if the deadline comes
    /// first.
    async fn hold(&self, image: &ClusterImage, deadline: Instant) -> bool {
        let (mut images, seen) = (self.channel.metadata.subscribe(), image.end_offset());
        let newer = images.wait_for(|image| image.end_offset() > seen);
        timeout_at(deadline, newer).await.is_ok_and(|newer| newer.is_ok())
    }
}
