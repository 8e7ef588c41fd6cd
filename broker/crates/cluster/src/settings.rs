//! The broker configs that are in force.

use std::sync::Arc;

use ferry_metadata::ClusterImage;
use ferry_metadata::config::{ConfigKey, ConfigValue, Layers, Overrides};
use ferry_wire::NodeId;

use crate::metadata_cache::MetadataCache;

#[derive(Debug, Clone)]
pub struct Settings {
    id: NodeId,
    file: Arc<Overrides>,
    metadata: MetadataCache,
}

impl Settings {
    pub fn new(id: NodeId, file: Overrides, metadata: MetadataCache) -> Self {
        Self { id, file: Arc::new(file), metadata }
    }

    /// The value now, which for a dynamic config may have been set while the node runs.
    pub fn get<T: ConfigValue>(&self, key: ConfigKey<T>) -> T {
        if key.is_dynamic() {
            self.layers(&self.metadata.image()).get(key)
        } else {
            self.at_start().get(key)
        }
    }

    pub fn layers<'a>(&'a self, image: &'a ClusterImage) -> Layers<'a> {
        image.broker_layers(self.id, &self.file)
    }

    /// Returns only the configs that the node was started with.
    pub fn at_start(&self) -> Layers<'_> {
        Layers::of_file(&self.file)
    }

    pub(crate) fn is_in_file<T>(&self, key: ConfigKey<T>) -> bool {
        self.file.contains_key(key.name())
    }
}
