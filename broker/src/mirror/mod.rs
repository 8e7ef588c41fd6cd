//! Cluster mirroring's drivers. The decisions are in `ferry-mirror`.
//!
//! | Part | Job |
//! |---|---|
//! | [`admin`], [`reuse`] | What the operator asks for, turned into the controller's decisions |
//! | [`calls`] | The way to the controller, to a mirror's home and to other brokers |
//! | [`supervisor`], [`steps`], [`align`] | Each led partition's lifecycle, in batches of steps |
//! | [`tenure`] | What those steps do to a local log |
//! | [`source`] | One mirror's connections, and the tasks below |
//! | [`refresh`], [`topics`], [`groups`], [`acls`] | New topics, partitions, configs, group offsets and ACLs |
//! | [`standing`] | Whether those may still be taken from the source |
//! | [`router`], [`fetcher`], [`lane`], [`pacing`], [`copy`] | The records' way from the source to the log |
//! | [`leaders`], [`witness`], [`audit`] | Whether the source's leader, its topic and its keys are still those of the copy |
//! | [`messages`], [`session`], [`reply`] | What a fetcher says to the source, and makes of its answer |
//! | [`barrier`] | What a reader may be told of a copy's end |
//! | [`source_log`] | Which records compaction must leave in a copy |
//! | [`describe`] | Listings, states and lags |
//! | [`states`] | `__mirror_state` |

mod acls;
pub(crate) mod admin;
mod align;
mod audit;
pub(crate) mod barrier;
pub(crate) mod calls;
mod copy;
pub(crate) mod describe;
mod fetcher;
pub(crate) mod group_removal;
pub(crate) mod groups;
mod lane;
mod leaders;
mod messages;
mod pacing;
pub(crate) mod refresh;
mod reply;
pub(crate) mod reuse;
mod router;
mod session;
mod source;
pub(crate) mod source_log;
pub(crate) mod standing;
pub(crate) mod states;
mod steps;
mod supervisor;
mod tenure;
mod topics;
mod witness;

use std::collections::HashMap;
use std::sync::Arc;

use ferry_metadata::ClusterImage;
use ferry_mirror::StateShard;
use ferry_wire::ApiError;
use parking_lot::Mutex;

use self::pacing::Limits;
use self::source::Source;
use self::supervisor::Supervisor;
use crate::coordinators::runtime::Runtime;
use crate::node::Node;

pub(crate) struct Mirrors {
    sources: Mutex<HashMap<String, Arc<Source>>>,
    supervisor: Supervisor,
    states: Runtime<StateShard>,
    limits: Limits,
}

impl Node {
    fn mirrors(&self) -> &Mirrors {
        self.mirrors.get().expect("mirroring starts before all that uses it")
    }
}

pub(crate) fn start(node: &Arc<Node>) {
    node.mirrors.get_or_init(|| Mirrors {
        sources: Mutex::default(),
        supervisor: Supervisor::new(&node.config.settings()),
        states: states::start(node),
        limits: Limits::new(&node.config.settings()),
    });
    node.spawn_vital("supervising mirrors", supervisor::run(node.clone()));
}

/// A mirror's source under its present settings. A change that bears on it retires the earlier one.
fn source(node: &Arc<Node>, name: &str) -> Result<Arc<Source>, ApiError> {
    let mut sources = node.mirrors().sources.lock();
    let image = node.metadata.image();
    let mirror = image.mirror(name)?;
    if let Some(source) = sources.get(name).filter(|source| source.follow(mirror)) {
        return Ok(source.clone());
    }
    let source = Source::start(node, mirror)?;
    if let Some(earlier) = sources.insert(name.into(), source.clone()) {
        earlier.retire();
    }
    Ok(source)
}

/// Starts the tasks of new and altered mirrors, and ends those of deleted ones.
fn update_sources(node: &Arc<Node>, image: &ClusterImage) {
    for mirror in image.mirrors() {
        if let Err(error) = source(node, &mirror.name) {
            tracing::warn!(mirror = mirror.name, "cannot run the mirror: {}", error.message);
        }
    }
    let mut sources = node.mirrors().sources.lock();
    let image = node.metadata.image();
    sources.extract_if(|name, _| image.mirror(name).is_err()).for_each(|(_, gone)| gone.retire());
}
