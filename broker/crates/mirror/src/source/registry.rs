//! The source of each mirror under its present settings, and what other parts keep for it.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_client::ClientConfig;
use ferry_wire::ApiError;
use parking_lot::Mutex;

use super::limits::FetchLimits;
use super::{ResolveSettings, SourceCluster, client_config};
use crate::channel::MirrorChannel;
use crate::protocol::config::MirrorConfig;

pub(crate) struct Sources {
    pub channel: MirrorChannel,
    resolve: Box<ResolveSettings>,
    limits: Arc<FetchLimits>,
    by_mirror: Mutex<HashMap<String, Arc<SourceCluster>>>,
}

impl Sources {
    pub fn new(channel: MirrorChannel, resolve: Box<ResolveSettings>) -> Self {
        let limits = Arc::new(FetchLimits::new(&channel.settings));
        Self { channel, resolve, limits, by_mirror: Mutex::default() }
    }

    /// A change of the mirror's settings that bears on its source retires the earlier one.
    pub fn get(&self, name: &str) -> Result<Arc<SourceCluster>, ApiError> {
        let mut sources = self.by_mirror.lock();
        let image = self.channel.metadata.image();
        let mirror = image.mirror(name)?;
        if let Some(source) = sources.get(name).filter(|source| source.follow(mirror)) {
            return Ok(source.clone());
        }
        let (channel, limits) = (self.channel.clone(), self.limits.clone());
        let source = Arc::new(SourceCluster::new(mirror, &*self.resolve, channel, limits)?);
        if let Some(earlier) = sources.insert(name.into(), source.clone()) {
            earlier.retired.cancel();
        }
        Ok(source)
    }

    /// The sources as they were last asked for, by the name of their mirror.
    pub fn all(&self) -> HashMap<String, Arc<SourceCluster>> {
        self.by_mirror.lock().clone()
    }

    /// Makes the sources of new and altered mirrors, and retires those of deleted ones.
    pub fn update(&self) {
        for mirror in self.channel.metadata.image().mirrors() {
            if let Err(error) = self.get(&mirror.name) {
                tracing::warn!(mirror = mirror.name, "cannot run the mirror: {}", error.message);
            }
        }
        let mut sources = self.by_mirror.lock();
        let image = self.channel.metadata.image();
        for (_, deleted) in sources.extract_if(|name, _| image.mirror(name).is_err()) {
            deleted.retired.cancel();
        }
    }

    /// The client's settings for a mirror that may not exist yet.
    pub fn client_config(
        &self,
        mirror: &str,
        config: &MirrorConfig,
    ) -> Result<ClientConfig, ApiError> {
        client_config(&*self.resolve, mirror, config)
    }
}

/// One `T` for each source, which lasts until that source is retired.
pub(crate) struct PerSource<T>(Mutex<Vec<(Arc<SourceCluster>, T)>>);

impl<T> Default for PerSource<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> PerSource<T> {
    pub fn get(&self, source: &Arc<SourceCluster>) -> Option<T> {
        self.0
            .lock()
            .iter()
            .find(|(known, _)| Arc::ptr_eq(known, source))
            .map(|(_, value)| value.clone())
    }

    pub fn get_or_start(&self, source: &Arc<SourceCluster>, start: impl FnOnce() -> T) -> T {
        let mut all = self.0.lock();
        if let Some((_, value)) = all.iter().find(|(known, _)| Arc::ptr_eq(known, source)) {
            return value.clone();
        }
        all.retain(|(source, _)| !source.retired.is_cancelled());
        let value = start();
        all.push((source.clone(), value.clone()));
        value
    }

    /// Lets go of retired sources, and so of their connections.
    pub fn forget_retired(&self) {
        self.0.lock().retain(|(source, _)| !source.retired.is_cancelled());
    }
}
