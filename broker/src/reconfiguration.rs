//! Keeps a node's rules for connections in step with its dynamic configs.

use std::sync::Arc;

use anyhow::Context;
use ferry_cluster::MetadataCache;
use ferry_env::blocking;
use ferry_metadata::config::{Overrides, Resource};

use crate::config::{BrokerConfig, ConfigError, rule_overrides};

pub(crate) struct Reconfiguration {
    config: Arc<BrokerConfig>,
    metadata: MetadataCache,
    /// The overrides that were tried last.
    tried: Overrides,
}

impl Reconfiguration {
    /// Puts the stored configs in force. The file's alone might let in whom those keep out, so a
    /// failure ends the start.
    pub async fn start(config: Arc<BrokerConfig>, metadata: MetadataCache) -> anyhow::Result<Self> {
        let mut this = Self { config, metadata, tried: Overrides::new() };
        if !this.stored().is_empty() {
            this.apply().await.context(
                "this node's dynamic configs cannot be used; restore the files and settings that \
                 they were made for, or delete them with kafka-configs.sh --bootstrap-controller on \
                 another node's controller",
            )?;
        }
        Ok(this)
    }

    pub async fn follow(mut self) {
        let (mut images, reload) = (self.metadata.subscribe(), self.config.security.reload.clone());
        images.mark_changed();
        loop {
            let is_due = tokio::select! {
                biased;
                () = reload.notified() => true,
                changed = images.changed() => match changed {
                    Ok(()) => self.stored() != self.tried,
                    Err(_) => return,
                },
            };
            if is_due && let Err(error) = self.apply().await {
                tracing::error!("the dynamic configs are not in force, and the last stay: {error}");
            }
        }
    }

    fn stored(&self) -> Overrides {
        let (image, own) = (self.metadata.image(), Resource::Broker(self.config.node_id));
        rule_overrides(image.configs(&Resource::AllBrokers), image.configs(&own))
    }

    async fn apply(&mut self) -> Result<(), ConfigError> {
        self.tried = self.stored();
        let (config, overrides) = (self.config.clone(), self.tried.clone());
        let rules = blocking(move || config.rules_with(&overrides)).await?;
        self.config.security.put_in_force(rules);
        tracing::info!("new connections follow the dynamic configs");
        Ok(())
    }
}
