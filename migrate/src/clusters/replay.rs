//! What a replay needs of the source: its rights, and brokers that do not verify transactions.

use std::time::Duration;

use ferry_client::{ClientError, ConfigResource, ConfigSource, Configs};
use ferry_mirror::replay::{ReplayError, Rights, VERIFICATION};
use ferry_wire::{TopicPartition, text};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, IncrementalAlterConfigsRequest};
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, Journal, Suspension};
use crate::judge::rollback::SourceAbilities;
use crate::judge::value;

/// Brokers verify transactions by this version, so only those that have it do.
const VERIFYING_VERSION: i16 = 4;
const BROKER_RESOURCE: i8 = 4;
const SPREADING_TIME: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

pub fn failure(partition: &TopicPartition, error: ReplayError) -> Failure {
    let is_passing = error.is_passing();
    Failure::unfinished(Finding::of_partition(partition, error).message).passing(is_passing)
}

fn verifies(broker: &Configs) -> bool {
    value(broker, VERIFICATION).is_some_and(|it| it.trim().eq_ignore_ascii_case("true"))
}

impl Cluster {
    /// Asks what a replay could do here. It changes nothing.
    pub async fn abilities(&self) -> Result<SourceAbilities> {
        let rights = Rights::probe(&self.client).await.map_err(|error| self.failure(error))?;
        let brokers = self.all_broker_configs().await?;
        let ask = || async {
            if brokers.is_empty() {
                let version =
                    self.client.any_connection().await?.version_of::<AddPartitionsToTxnRequest>();
                return Ok(version.is_ok_and(|it| it >= VERIFYING_VERSION));
            }
            Ok(brokers.iter().any(verifies) && !self.may_suspend_verification().await?)
        };
        let insists = self.client.retrying(ask).await.map_err(|error| self.failure(error))?;
        Ok(SourceAbilities { rights, insists_on_verification: insists })
    }

    async fn may_suspend_verification(&self) -> std::result::Result<bool, ClientError> {
        let config = AlterableConfig::default()
            .with_name(text(VERIFICATION))
            .with_value(Some(text("false")));
        let resource = AlterConfigsResource::default()
            .with_resource_type(BROKER_RESOURCE)
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource])
            .with_validate_only(true);
        Ok(self.client.send(&request).await?.responses.iter().all(|it| it.error_code == 0))
    }

    /// Lets the source take aborted records, whose transaction no coordinator knows. Returns whether
    /// it is turned off on this migration's behalf.
    pub async fn suspend_verification(&self, journal: &mut Journal) -> Result<bool> {
        let began = Instant::now();
        let mut is_asked = false;
        while self.all_broker_configs().await?.iter().any(verifies) {
            if began.elapsed() > SPREADING_TIME {
                return Err(Failure::unfinished(format!(
                    "a broker of the source keeps {VERIFICATION}=true"
                ))
                .remedy("Delete that broker's own dynamic value with kafka-configs."));
            }
            if !std::mem::replace(&mut is_asked, true) {
                if journal.history().suspension.is_none() {
                    let before = self.default_verification().await?;
                    journal.record(Entry::VerificationSuspended(Suspension { before }))?;
                }
                self.set_verification(Some("false".into())).await?;
            }
            sleep(PAUSE).await;
        }
        Ok(journal.history().suspension.is_some())
    }

    /// It does nothing while the brokers still mirror something back.
    pub async fn restore_verification(&self, journal: &mut Journal) -> Result<()> {
        let history = journal.history();
        let Some(Suspension { before }) = history.suspension.clone() else { return Ok(()) };
        if history.mirrored_back.running().next().is_some() {
            return Ok(());
        }
        self.set_verification(before).await?;
        journal.record(Entry::VerificationRestored)
    }

    async fn default_verification(&self) -> Result<Option<String>> {
        let brokers = self.all_broker_configs().await?;
        let mut entries = brokers.iter().filter_map(|it| it.get(VERIFICATION));
        Ok(entries
            .find(|it| it.source == ConfigSource::DynamicBrokerDefault)
            .and_then(|it| it.value.clone()))
    }

    async fn set_verification(&self, value: Option<String>) -> Result<()> {
        let changes =
            [(ConfigResource::BrokerDefaults, [(VERIFICATION.to_owned(), value)].into())].into();
        self.client
            .alter_configs(&changes)
            .await
            .all()
            .map(drop)
            .map_err(|error| self.failure(error))
    }
}
