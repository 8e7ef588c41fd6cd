//! Cluster mirroring (KIP-1279). Each part uses only those below it in this table.
//!
//! | Part | Job |
//! |---|---|
//! | `admin` | Takes the operator's calls, on any broker |
//! | `mirror_back` | Keeps a source up to date after the promotion |
//! | `replay` | Writes a partition back at the same offsets, for `mirror_back` and for `migrate` |
//! | `switch` | Runs a switch, on the mirror's coordinator |
//! | `forwarding` | Passes clients' calls on to the source, and holds them during a switch |
//! | `coordinator` | Keeps a mirror's states, and syncs its topics, groups and ACLs |
//! | `leader` | Takes each partition through its states, from alignment to promotion |
//! | `fetcher` | Fetches batches, checks them and appends them |
//! | `copy` | Guards the local log against a leader that has been replaced |
//! | `source` | Reaches the source cluster |
//! | `channel` | Reaches this cluster's own nodes |
//! | `controller` | Decides, on the active controller, what the metadata says of mirrors |
//! | `fence` | Stops writes to a cluster, for a switch and for `migrate` |
//! | `protocol` | Has the messages, configs and filters, which `migrate` needs too |
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod admin;
mod channel;
mod controller;
mod coordinator;
mod copy;
pub mod fence;
mod fetcher;
pub mod forwarding;
mod leader;
mod mirror_back;
mod protocol;
pub mod replay;
mod source;
mod switch;

use std::sync::Arc;

use ferry_cluster::AutoTopicCreator;
use ferry_coordinator_runtime::{GroupCoordinator, TransactionCoordinator};
use ferry_env::Lifetime;
use ferry_replica::ReplicaManager;

pub use crate::admin::MirrorAdmin;
pub use crate::channel::MirrorChannel;
pub use crate::coordinator::ClusterMirrorCoordinator;
use crate::forwarding::{Forwarder, ForwarderSetup};
pub use crate::leader::manager::MirrorMetadataManager;
pub use crate::leader::read_barrier::{ReadBarrier, Upstream};
use crate::mirror_back::Replayer;
pub use crate::mirror_back::{DECISIVE_CONFIGS, first_configs, replicas_for};
pub use crate::protocol::acl_rules::AclRules;
pub use crate::protocol::behaviour::behaviour;
pub use crate::protocol::calls;
pub use crate::protocol::choice::Choice;
pub use crate::protocol::config::{FetchConfig, MirrorConfig, OnTrim};
pub use crate::protocol::failure::{Failure, Halt};
pub use crate::protocol::filter::{
    FilterError, MAX_PATTERNS, NameFilter, PatternLists, Patterns, Verdict,
};
pub use crate::protocol::state::{StateKey, StoredState};
pub use crate::protocol::topic_configs::carried_overrides;
pub use crate::source::ResolveSettings;
pub use crate::source::old_format::{convert_old_formats, has_old_format};
use crate::source::registry::Sources;
pub use crate::switch::Switcher;

/// What mirroring uses of the rest of the broker.
pub struct MirroringSetup {
    pub channel: MirrorChannel,
    pub replicas: Arc<ReplicaManager>,
    pub groups: GroupCoordinator,
    pub transactions: Arc<TransactionCoordinator>,
    pub auto_topics: AutoTopicCreator,
    pub lifetime: Arc<Lifetime>,
    pub resolve_settings: Box<ResolveSettings>,
    pub has_authorizer: bool,
    /// How many connections to a source may be opened for clients.
    pub max_forwarded_connections: usize,
}

/// The parts of mirroring that answer requests.
pub struct Mirroring {
    pub admin: MirrorAdmin,
    pub coordinator: Arc<ClusterMirrorCoordinator>,
    pub leader: Arc<MirrorMetadataManager>,
    pub barrier: ReadBarrier,
    pub forwarder: Arc<Forwarder>,
    pub switcher: Arc<Switcher>,
}

impl Mirroring {
    pub fn new(setup: MirroringSetup) -> Self {
        let MirroringSetup { channel, replicas, groups, auto_topics, lifetime, .. } = setup;
        let sources = Arc::new(Sources::new(channel.clone(), setup.resolve_settings));
        let leader = Arc::new(MirrorMetadataManager::new(
            replicas.clone(),
            sources.clone(),
            lifetime.clone(),
        ));
        let coordinator = Arc::new(ClusterMirrorCoordinator::new(
            sources.clone(),
            replicas.clone(),
            groups.clone(),
            auto_topics,
            lifetime.clone(),
            setup.has_authorizer,
        ));
        let forwarder = Arc::new(Forwarder::new(ForwarderSetup {
            sources: sources.clone(),
            replicas: replicas.clone(),
            leader: leader.clone(),
            groups,
            transactions: setup.transactions,
            lifetime: lifetime.clone(),
            has_authorizer: setup.has_authorizer,
            max_connections: setup.max_forwarded_connections,
        }));
        let replayer = Arc::new(Replayer::new(sources.clone(), replicas.clone(), lifetime.clone()));
        let switcher = Arc::new(Switcher::new(sources.clone(), coordinator.clone(), lifetime));
        let admin = MirrorAdmin {
            channel,
            sources,
            replicas,
            leader: leader.clone(),
            coordinator: coordinator.clone(),
            replayer,
        };
        Self {
            admin,
            coordinator,
            barrier: ReadBarrier::new(leader.clone()),
            leader,
            forwarder,
            switcher,
        }
    }

    pub fn start(&self, lifetime: &Arc<Lifetime>) {
        lifetime.spawn_vital("coordinating mirrors", self.coordinator.clone().run());
        lifetime.spawn_vital("leading mirrored partitions", self.leader.clone().run());
        lifetime.spawn_vital("forwarding clients", self.forwarder.clone().run());
        lifetime.spawn_vital("mirroring back", self.admin.replayer.clone().run());
        lifetime.spawn_vital("calling off switches", self.switcher.clone().run());
    }
}
