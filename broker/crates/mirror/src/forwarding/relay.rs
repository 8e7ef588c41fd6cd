//! Calls one coordinator of the source.

use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Connection, CoordinatorKind};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Request;
use tokio::time::{Instant, sleep, timeout_at};

use super::session::{MovedClient, Sessions};
use crate::channel::RETRY_PAUSE;
use crate::source::SourceCluster;

/// How long a coordinator of the source is looked for, before the client is told to look itself.
const PATIENCE: Duration = Duration::from_secs(5);
/// Every client takes this error as a reason to try again, in every call.
pub(super) const TRY_AGAIN: ResponseError = ResponseError::NotCoordinator;

pub(super) struct Relay<'a> {
    pub source: Arc<SourceCluster>,
    /// Without a client, the call is the mirror's own, and goes by its shared connections.
    pub client: Option<(&'a Sessions, MovedClient<'a>)>,
    pub kind: CoordinatorKind,
    /// The group's id, or the transactional id.
    pub key: String,
}

/// How to make one call, at whichever version the source's coordinator speaks.
pub(super) struct RelayCall<R: Request, B> {
    pub newest: i16,
    /// Makes the request for a version, or refuses that version.
    pub build: B,
    /// Finds an error that is about the call as a whole.
    pub code: fn(&R::Response) -> i16,
    /// How long the coordinator may hold it.
    pub wait: Duration,
}

impl<R: Request, B: Fn(i16) -> Result<R, ResponseError>> RelayCall<R, B> {
    pub fn up_to(newest: i16, build: B, code: fn(&R::Response) -> i16) -> Self {
        Self { newest, build, code, wait: Duration::ZERO }
    }
}

impl Relay<'_> {
    /// A request is sent again only after an answer that says it has not run.
    pub async fn call<R: Request + Sync, B: Fn(i16) -> Result<R, ResponseError>>(
        &self,
        call: RelayCall<R, B>,
    ) -> Result<R::Response, ResponseError> {
        use ResponseError::{CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator};
        let (deadline, mut fresh) = (Instant::now() + PATIENCE, false);
        loop {
            let connection = self.connection(&mut fresh, deadline).await?;
            let version = connection.version_up_to::<R>(call.newest);
            let version = version.map_err(|_| ResponseError::UnsupportedVersion)?;
            let request = (call.build)(version)?;
            self.check_lease()?;
            let response = connection.send_waiting(&request, version, call.wait).await;
            self.check_lease()?;
            let response = response.map_err(|error| self.failed(&error))?;
            let kind = ResponseError::try_from_code((call.code)(&response));
            if !matches!(
                kind,
                Some(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress)
            ) {
                return Ok(response);
            }
            pause(&mut fresh, deadline).await?;
        }
    }

    /// A switch does not wait for a broker that is fenced, and nothing fences the source's
    /// coordinators. So what they tell such a broker may no longer count.
    fn check_lease(&self) -> Result<(), ResponseError> {
        self.source.channel.identity.has_lease().then_some(()).ok_or(TRY_AGAIN)
    }

    /// Returns the newest version of the request that both the coordinator and this broker speak.
    pub async fn version_of<R: Request>(&self) -> Result<i16, ResponseError> {
        let connection = self.connection(&mut false, Instant::now() + PATIENCE).await?;
        connection.version_of::<R>().map_err(|_| ResponseError::UnsupportedVersion)
    }

    async fn connection(
        &self,
        fresh: &mut bool,
        deadline: Instant,
    ) -> Result<Connection, ResponseError> {
        let cluster = &self.source.cluster;
        loop {
            let attempt = async {
                let address = cluster.coordinator_address(self.kind, &self.key, *fresh).await?;
                match self.client {
                    Some((sessions, client)) => {
                        sessions.connection(&self.source, client, &address).await
                    }
                    None => cluster.connection(&address).await,
                }
            };
            match timeout_at(deadline, attempt).await.map_err(|_| TRY_AGAIN)? {
                Ok(connection) => return Ok(connection),
                Err(error) if error.is_retriable() => pause(fresh, deadline).await?,
                Err(error) => return Err(self.failed(&error)),
            }
        }
    }

    fn failed(&self, error: &ClientError) -> ResponseError {
        let (mirror, key) = (&self.source.mirror, &self.key);
        tracing::warn!(mirror, "cannot relay a call about {key:?}: {error}");
        error.kind().filter(|_| !error.is_retriable()).unwrap_or(TRY_AGAIN)
    }
}

/// The first retry comes at once, since the cached address may only have been old.
async fn pause(fresh: &mut bool, deadline: Instant) -> Result<(), ResponseError> {
    if Instant::now() + RETRY_PAUSE >= deadline {
        return Err(TRY_AGAIN);
    }
    if std::mem::replace(fresh, true) {
        sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

/// Puts an error of this cluster's into the form that a coordinator's clients know.
pub(super) fn as_coordinator(error: ferry_wire::ApiError) -> ResponseError {
    use ResponseError::{BrokerNotAvailable, NetworkException, RequestTimedOut};
    match error.kind {
        BrokerNotAvailable | NetworkException | RequestTimedOut => TRY_AGAIN,
        kind => kind,
    }
}
