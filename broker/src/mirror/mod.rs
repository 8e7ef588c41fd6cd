//! Cluster mirroring's drivers. The decisions are in `ferry-mirror`.
//!
//! | Part | Job |
//! |---|---|
//! | [`admin`] | What the operator asks for, turned into metadata records |
//! | [`supervisor`], [`steps`] | Each led partition's lifecycle, with its steps done in batches |
//! | [`source`] | One mirror's connections, and the tasks below |
//! | [`refresh`], [`topics`], [`groups`] | New topics, partitions, configs and group offsets |
//! | [`standing`] | Whether those may still be taken from the source |
//! | [`router`], [`fetcher`], [`copy`] | The records' way from the source's leader to the log |
//! | [`states`] | `__mirror_state` |

pub(crate) mod admin;
mod copy;
pub(crate) mod describe;
mod fetcher;
mod groups;
mod refresh;
mod router;
mod source;
mod standing;
mod states;
mod steps;
mod supervisor;
mod topics;

use std::collections::HashMap;
use std::sync::Arc;

use ferry_metadata::ClusterImage;
use ferry_mirror::StateShard;
use ferry_wire::ApiError;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::source::Source;
use self::supervisor::Supervisor;
use crate::coordinators::runtime::Runtime;
use crate::node::Node;

/// What all fetchers together may have asked for and not yet written. A reply exceeds its share
/// only by a first batch that is larger than the whole request.
const FETCH_BUDGET_BYTES: usize = 96 << 20;

pub(crate) struct Mirrors {
    sources: Mutex<HashMap<String, Arc<Source>>>,
    supervisor: Supervisor,
    states: Runtime<StateShard>,
    fetch_budget: Arc<Semaphore>,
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
        fetch_budget: Arc::new(Semaphore::new(FETCH_BUDGET_BYTES)),
    });
    node.spawn_vital("supervising mirrors", supervisor::run(node.clone()));
}

/// A mirror's source under its present settings. A change of settings retires the earlier one.
fn source(node: &Arc<Node>, name: &str) -> Result<Arc<Source>, ApiError> {
    let mut sources = node.mirrors().sources.lock();
    let image = node.metadata.image();
    let mirror = image.mirror(name)?;
    if let Some(source) = sources.get(name).filter(|source| source.settings == mirror.settings) {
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
