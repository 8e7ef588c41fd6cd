//! Client quotas. One that is over its limit is told how long to pause, and is not read meanwhile.

use std::net::IpAddr;
use std::pin::Pin;
use std::time::Duration;

use ferry_env::clock;
use ferry_metadata::config::{Layers, keys};
use ferry_security::QuotaLedger;
use ferry_wire::ApiError;
use ferry_wire::security::Operation::ClusterAction;
use ferry_wire::security::{EntityName, QuotaEntity, QuotaKind};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_client_quotas_request::EntryData as Alteration;
use kafka_protocol::messages::alter_client_quotas_response as altered;
use parking_lot::Mutex;

use super::On;
use crate::api::{Context, Services, outcome};
use crate::config::ListenerKind;

/// A pause lasts at most as long as a response can say. The rest of a longer debt falls on the next
/// request.
const MAX_PAUSE: Duration = Duration::from_millis(i32::MAX as u64);

/// As in Kafka, a connection that would have to wait longer for its address's quota is closed.
const MAX_CONNECTION_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Quotas(Mutex<QuotaLedger>);

impl Quotas {
    pub fn new(settings: &Layers<'_>) -> Self {
        let (windows, seconds): (u64, u64) =
            (settings.get(keys::QUOTA_WINDOW_NUM), settings.get(keys::QUOTA_WINDOW_SIZE_SECONDS));
        Self(Mutex::new(QuotaLedger::new(Duration::from_secs((windows - 1).max(1) * seconds))))
    }
}

impl Services {
    /// Counts a connection against its address. Returns how long it must wait, or `None` if it is
    /// to be closed.
    pub(crate) fn admit_connection(&self, address: IpAddr) -> Option<Duration> {
        let Some(limit) = self.metadata.image().quota_of_address(address) else {
            return Some(Duration::ZERO);
        };
        let ip = Some(EntityName::Named(address.to_string()));
        let account = (QuotaKind::Connection, QuotaEntity { ip, ..QuotaEntity::default() });
        let (mut ledger, now) = (self.quotas.0.lock(), clock::instant());
        let debt = ledger.charge(account.clone(), limit, 0.0, now);
        (debt < MAX_CONNECTION_DELAY).then(|| ledger.charge(account, limit, 1.0, now))
    }

    /// Counts a connection against `max.connection.creation.rate`. Returns how long the next must wait.
    pub(crate) fn pace_connections(&self) -> Duration {
        let limit = self.settings.get(keys::MAX_CONNECTION_CREATION_RATE);
        if limit == i32::MAX {
            return Duration::ZERO;
        }
        // Kafka also lets one connection a second through a limit of zero.
        let (account, limit) = ((QuotaKind::Connection, QuotaEntity::default()), limit.max(1));
        self.quotas.0.lock().charge(account, limit.into(), 1.0, clock::instant())
    }
}

impl Context {
    /// Returns `throttle_time_ms`.
    pub(in crate::api) fn charge(&self, kind: QuotaKind, amount: f64) -> i32 {
        if self.peer.kind == ListenerKind::Controller { 0 } else { self.charge_user(kind, amount) }
    }

    /// Makes a change to so many partitions, unless the client is over `controller_mutation_rate`.
    /// One whose request is older than `first_strict` does not know the error, and only has to wait.
    pub(in crate::api) fn mutate<T>(
        &self,
        first_strict: i16,
        change: impl FnOnce() -> Result<(T, usize), ApiError>,
    ) -> Result<T, ApiError> {
        if self.version >= first_strict && self.charge_mutations(0) > 0 {
            let message = "This client is over its controller_mutation_rate: try again later.";
            return Err(ApiError::new(ResponseError::ThrottlingQuotaExceeded, message));
        }
        let (result, partitions) = change()?;
        self.charge_mutations(partitions);
        Ok(result)
    }

    /// Returns `throttle_time_ms`.
    pub(in crate::api) fn charge_mutations(&self, partitions: usize) -> i32 {
        let is_node = self.peer.is_this_node
            || self.client_id.starts_with("broker-") && self.allows(ClusterAction, On::Cluster);
        if is_node { 0 } else { self.charge_user(QuotaKind::Mutation, partitions as f64) }
    }

    fn charge_user(&self, kind: QuotaKind, amount: f64) -> i32 {
        let user = self.peer.principal.split_once(':').map_or("", |(_, name)| name);
        let quota = self.services.metadata.image().quota_of_client(kind, user, &self.client_id);
        let Some((sharers, limit)) = quota else { return 0 };
        let now = clock::instant();
        let pause = self
            .services
            .quotas
            .0
            .lock()
            .charge((kind, sharers), limit, amount, now)
            .min(MAX_PAUSE);
        // A request that a broker has passed on came by that broker's connection.
        if !pause.is_zero() && self.peer.kind == ListenerKind::Broker {
            self.peer.pause.extend_to(now + pause);
        }
        pause.as_millis() as i32
    }

    /// Charges `request_percentage`, of which 100 is one second in each second.
    pub(in crate::api) fn charge_time(&self, busy: Duration) -> i32 {
        // A default quota must not slow what brokers ask of each other.
        if self.client_id.starts_with("broker-")
            && *self.peer.listener == self.services.config.inter_broker_listener
            && self.allows(ClusterAction, On::Cluster)
        {
            return 0;
        }
        self.charge(QuotaKind::Request, busy.as_secs_f64() * 100.0)
    }
}

/// Runs a future, and also returns how long the future ran, without the time that it waited.
pub(in crate::api) async fn timed<F: Future>(mut future: Pin<&mut F>) -> (F::Output, Duration) {
    let mut busy = Duration::ZERO;
    let output = std::future::poll_fn(|task| {
        let started = clock::instant();
        let polled = future.as_mut().poll(task);
        busy += clock::since(started);
        polled
    });
    (output.await, busy)
}

/// The answer for one entry of AlterClientQuotas.
pub(in crate::api) fn quota_result(
    asked: &Alteration,
    result: &Result<(), ApiError>,
) -> altered::EntryData {
    let (code, message) = outcome(result);
    let entity = asked.entity.iter().map(|it| {
        altered::EntityData::default()
            .with_entity_type(it.entity_type.clone())
            .with_entity_name(it.entity_name.clone())
    });
    altered::EntryData::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entity(entity.collect())
}
