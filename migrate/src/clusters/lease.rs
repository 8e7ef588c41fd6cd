//! Keeps two machines from running one migration.
//!
//! A state folder is the only member of a group on the destination. It joins with a protocol named
//! after it, and a coordinator refuses a member that shares no protocol with the others. All runs
//! in one folder join under the same instance id, so the latest holds the lease for all of them,
//! and a dead one is replaced at once.

use std::fs::OpenOptions;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use ferry_client::{ClientError, Connection};
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest,
    SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, is_denied};
use crate::failure::{Failure, Result};
use crate::judge::LEASE_PROTOCOL_TYPE;
use crate::words::{self, some_of};

/// How long a dead run keeps other folders out.
const SESSION: Duration = Duration::from_secs(30);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The last versions whose requests name a single key, and no protocol.
const FIND_VERSION: i16 = 3;
const SYNC_VERSION: i16 = 3;

type Answer<T> = std::result::Result<T, ClientError>;

pub struct Lease {
    cluster: Cluster,
    group: GroupId,
    holder: StrBytes,
    is_taken: bool,
    /// Another run in this folder may have replaced it.
    membership: Option<Membership>,
}

struct Membership {
    coordinator: Connection,
    id: StrBytes,
    generation: i32,
}

impl Lease {
    pub fn new(destination: &Cluster, name: &str, state_dir: &Path) -> Result<Self> {
        // A copy of the folder has another inode, and a folder on a shared disk has the same.
        let path = state_dir.join("identity");
        let file =
            OpenOptions::new().create(true).append(true).open(&path).and_then(|it| it.metadata());
        let file =
            file.map_err(|error| Failure::unfinished(format!("{}: {error}", path.display())))?;
        Ok(Self {
            cluster: destination.clone(),
            group: GroupId(text(format!("{LEASE_PROTOCOL_TYPE}-{name}"))),
            holder: text(format!("{:x}-{:x}-{:x}", file.ino(), file.mtime(), file.mtime_nsec())),
            is_taken: false,
            membership: None,
        })
    }

    pub async fn take(&mut self) -> Result<()> {
        match self.cluster.client.retrying(|| self.join()).await {
            Ok(membership) => self.membership = Some(membership),
            Err(error) if is_replaced(&error) => {}
            Err(error) => return Err(self.explain(error).await),
        }
        self.is_taken = true;
        Ok(())
    }

    /// Does `work` for as long as no other run has the lease.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.is_taken {
            return work.await;
        }
        tokio::select! {
            result = work => result,
            lost = self.keep() => Err(lost),
        }
    }

    pub async fn release(self) {
        let Some(Membership { coordinator, id, .. }) = self.membership else { return };
        let member =
            MemberIdentity::default().with_member_id(id).with_group_instance_id(Some(self.holder));
        let request =
            LeaveGroupRequest::default().with_group_id(self.group).with_members(vec![member]);
        // If this fails, the session runs out by itself.
        drop(timeout(LEAVE_TIMEOUT, coordinator.send(&request)).await);
    }

    async fn keep(&mut self) -> Failure {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            let renewed = match self.heartbeat().await {
                Err(error) if !is_rivalry(&error) && !is_replaced(&error) => {
                    self.join().await.map(|it| self.membership = Some(it))
                }
                result => result,
            };
            // While the destination is down nobody can take the lease, and the steps report that.
            if let Some(error) = renewed.err().filter(is_rivalry) {
                self.membership = None;
                return self.explain(error).await;
            }
        }
    }

    async fn heartbeat(&self) -> Answer<()> {
        let Some(Membership { coordinator, id, generation }) = &self.membership else {
            return self.check(ResponseError::UnknownMemberId.code());
        };
        let request = HeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(id.clone())
            .with_group_instance_id(Some(self.holder.clone()))
            .with_generation_id(*generation);
        self.check(coordinator.send(&request).await?.error_code)
    }

    async fn join(&self) -> Answer<Membership> {
        let find = FindCoordinatorRequest::default().with_key(self.group.0.clone());
        let found =
            self.cluster.client.any_connection().await?.send_at(&find, FIND_VERSION).await?;
        self.check(found.error_code)?;
        let address = if found.host.contains(':') {
            format!("[{}]:{}", found.host, found.port)
        } else {
            format!("{}:{}", found.host, found.port)
        };
        let coordinator = Connection::connect(&address, self.cluster.client.config()).await?;

        let join = JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_group_instance_id(Some(self.holder.clone()))
            .with_session_timeout_ms(SESSION.as_millis() as i32)
            .with_rebalance_timeout_ms(SESSION.as_millis() as i32)
            .with_protocol_type(text(LEASE_PROTOCOL_TYPE))
            .with_protocols(vec![
                JoinGroupRequestProtocol::default().with_name(self.holder.clone()),
            ]);
        let joined = coordinator.send(&join).await?;
        self.check(joined.error_code)?;
        let id = joined.member_id;
        let generation = joined.generation_id;
        let sync = SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(id.clone())
            .with_group_instance_id(Some(self.holder.clone()))
            .with_generation_id(generation);
        self.check(coordinator.send_at(&sync, SYNC_VERSION).await?.error_code)?;
        Ok(Membership { coordinator, id, generation })
    }

    fn check(&self, code: i16) -> Answer<()> {
        ClientError::check(format_args!("the lock, group {}", self.group.0), code, None)
    }

    async fn explain(&self, error: ClientError) -> Failure {
        if is_denied(&error) {
            return self.cluster.failure(error).remedy("Grant this client Read on that group.");
        }
        if !is_rivalry(&error) {
            return self.cluster.failure(error);
        }
        let described =
            self.cluster.client.describe_groups(&[self.group.0.to_string()]).await.all();
        let members = described.unwrap_or_default().into_values().flat_map(|group| group.members);
        let hosts = some_of(members.map(|member| member.client_host.replace('/', "")));
        let message = format!(
            "another run of this migration, with another state folder, is under way (at {hosts})"
        );
        let session = words::duration(SESSION);
        Failure::unfinished(message)
            .remedy(format!("End it first. If it has died, its lock ends within {session}."))
    }
}

fn is_rivalry(error: &ClientError) -> bool {
    error.kind() == Some(ResponseError::InconsistentGroupProtocol)
}

/// Another run in the same folder has joined since.
fn is_replaced(error: &ClientError) -> bool {
    use ResponseError::{FencedInstanceId, RebalanceInProgress};
    matches!(error.kind(), Some(FencedInstanceId | RebalanceInProgress))
}
