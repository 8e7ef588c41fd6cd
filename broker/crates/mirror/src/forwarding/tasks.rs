//! Asks other brokers about the clients that they forward, and answers them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator::transaction::{Producer, TransactionMetadata};
use ferry_env::blocking;
use ferry_metadata::ClusterImage;
use ferry_metadata::records::Switch;
use ferry_replica::Partition;
use ferry_wire::ApiError;
use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::{DirectWrite, ForwardedClient};
use ferry_wire::mirror::MirrorState;
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::Forwarder;
use super::groups::GroupCall;
use crate::channel::{MirrorChannel, coordinator_of};
use crate::protocol::calls::{
    ForwardingTask, ForwardingTaskRequest, ForwardingTaskResponse, GroupReport, ReportScope,
    TransactionName,
};
use crate::protocol::choice::try_again;
use crate::source::SourceCluster;

/// A switch waits this long for open transactions, while new ones wait for it.
const ENDING_TIME: Duration = Duration::from_secs(10);
/// It waits this long for the calls that are on their way, while all writes wait for it.
const DRAINING_TIME: Duration = Duration::from_secs(3);
/// A copy that is further behind would keep forwarded writes waiting.
const MAX_LAG_MS: i64 = 2_000;

/// Has every broker that is up do the task, and fails if one of them does.
pub(crate) async fn ask_all(
    channel: &MirrorChannel,
    task: ForwardingTask,
) -> Result<Vec<ForwardingTaskResponse>, ApiError> {
    let image = channel.metadata.image();
    let request = ForwardingTaskRequest { metadata_end: image.end_offset(), task };
    let asked = Vec::from_iter(image.live_brokers().map(|it| channel.ask(it.id, request.clone())));
    // Each is awaited, so that none is still at work when the switch is called off.
    join_all(asked).await.into_iter().collect()
}

impl Forwarder {
    /// Asks the broker that leads `key`'s partition of an internal topic.
    pub(super) async fn ask_coordinator(
        &self,
        topic: &str,
        key: &str,
        task: ForwardingTask,
    ) -> Result<ForwardingTaskResponse, ApiError> {
        let image = self.image();
        let coordinator = coordinator_of(&image, topic, key)?;
        let _permit = self.channel.peers.permit_to_call(Some(coordinator)).await?;
        let request = ForwardingTaskRequest { metadata_end: image.end_offset(), task };
        self.channel.ask(coordinator, request).await
    }

    pub async fn do_task(
        &self,
        request: ForwardingTaskRequest,
    ) -> Result<ForwardingTaskResponse, ApiError> {
        let image = self.channel.image_at(request.metadata_end).await?;
        let mut response = ForwardingTaskResponse::default();
        match request.task {
            ForwardingTask::Nothing => {}
            ForwardingTask::Report(scope) => return self.report(&image, scope).await,
            ForwardingTask::LocateGroup(group) => {
                let call = GroupCall::Commit(&[], false);
                response.is_on_source = self.relays_members_of(&image, &group).await?
                    || self.source_of_group(&image, &group, call).await?.is_some();
            }
            ForwardingTask::LocateTransaction(name) => {
                let TransactionName { transactional_id, producer_id: id, producer_epoch } = name;
                let entry = self.transactions.describe(&transactional_id).await?;
                let entry =
                    entry.filter(|it| it.producer == Producer { id, epoch: producer_epoch });
                if let Some(entry) = entry {
                    response.is_on_source = entry.relayed.is_some_and(|it| it.is_open);
                    response.started = entry.started;
                }
            }
            ForwardingTask::EndTransactions(id) => {
                let (source, switch) = self.switch_in(&image, id)?;
                self.end_transactions(&source, switch, Instant::now() + ENDING_TIME).await?;
            }
            ForwardingTask::Drain(id) => {
                let (_, switch) = self.switch_in(&image, id)?;
                self.drain(switch).await?;
                response.new_groups = self.new_groups(switch).await?;
            }
            ForwardingTask::StageGroups(id) => {
                let (source, switch) = self.switch_in(&image, id)?;
                let staged = timeout(DRAINING_TIME, self.stage_groups(&source, switch)).await;
                staged.map_err(|_| try_again("The groups could not be imported in time."))??;
            }
            ForwardingTask::UnstageGroups(id) => {
                self.unstage_groups(self.switch_in(&image, id)?.1).await?;
            }
        }
        Ok(response)
    }

    /// This spares a busy group's every transaction two calls to the source.
    async fn relays_members_of(
        &self,
        image: &Arc<ClusterImage>,
        group: &str,
    ) -> Result<bool, ApiError> {
        let epoch = self.coordinator_epoch(group);
        let known = epoch.and_then(|epoch| self.relayed_groups.get(group, epoch));
        let uses_source = known.is_some_and(|it| it.topics.iter().any(|it| image.is_forwarded(it)));
        Ok(uses_source && !self.is_group_in_use(image, group).await?)
    }

    fn switch_in<'a>(
        &self,
        image: &'a ClusterImage,
        id: Uuid,
    ) -> Result<(Arc<SourceCluster>, &'a Switch), ApiError> {
        let mirror = image.forwarding_mirror().filter(|it| it.forwarding.switch.id == id);
        let mirror = mirror.ok_or_else(|| try_again("The switch has been called off."))?;
        Ok((self.sources.get(&mirror.name)?, &mirror.forwarding.switch))
    }

    async fn drain(&self, switch: &Switch) -> Result<(), ApiError> {
        let writes = self.topic_calls.drained(|topic| switch.is_last || switch.has_topic(topic));
        let late = "Writes that were passed on have not been copied in time.";
        timeout(DRAINING_TIME, writes).await.map_err(|_| try_again(late))?;
        if let Some(name) = self.forgotten.find(|topic| switch.has_topic(topic)) {
            return Err(try_again(format!("A producer of {name} is restarting its sequence.")));
        }
        // A join can last minutes, and means that its group cannot move just now.
        let calls = self.group_calls.drained(|group| switch.has_group(group));
        let late = "A group is rebalancing, or its coordinator on the source is slow.";
        timeout(DRAINING_TIME / 3, calls).await.map_err(|_| try_again(late))
    }

    async fn report(
        &self,
        image: &Arc<ClusterImage>,
        ReportScope { topics, groups }: ReportScope,
    ) -> Result<ForwardingTaskResponse, ApiError> {
        let has_authorizer = self.rights.has_authorizer();
        let mut response = ForwardingTaskResponse { has_authorizer, ..Default::default() };
        let known = topics.iter().filter_map(|name| image.topic(name));
        let names = known.flat_map(|topic| topic.partitions.iter().map(|it| topic.name_of(it)));
        let led = Vec::from_iter(names.filter_map(|name| self.replicas.leader(&name).ok()));
        for name in led.iter().map(|partition| partition.name()) {
            let copy = self.leader.describe(name).filter(|it| it.state == MirrorState::Mirroring);
            let is_near = copy.is_some_and(|copy| {
                copy.lag().is_some_and(|lag| lag == 0 || (0..MAX_LAG_MS).contains(&copy.lag_ms))
                    && !copy.may_miss_tombstones
            });
            if !is_near || !self.leader.is_confirmed(name) {
                response.obstacles.push(format!("The copy of {name} has not caught up."));
            }
        }
        response.writes = self.examine_writes(led).await;

        let mut reports = Vec::new();
        for group in &groups {
            let Some(epoch) = self.coordinator_epoch(group) else { continue };
            let known = self.relayed_groups.get(group, epoch);
            reports.push(async move {
                Ok::<_, ApiError>(GroupReport {
                    group: group.clone(),
                    is_in_use: self.is_group_in_use(image, group).await?,
                    members: known.iter().flat_map(|it| it.members.keys().cloned()).collect(),
                    commits: known.map_or(0, |it| it.commits),
                })
            });
        }
        response.groups = try_join_all(reports).await?;
        response.early_groups = self.early_groups(image, &topics).await?;
        response.clients = self.dependents(image, &topics).await?;
        Ok(response)
    }

    pub(super) async fn examine_writes(&self, led: Vec<Arc<Partition>>) -> Vec<DirectWrite> {
        let ledgers = self.direct_writes.clone();
        blocking(move || led.iter().map(|it| ledgers.newest(it.name(), it.reader())).collect())
            .await
    }

    /// The clients that would be cut off from the source, if these topics were no longer forwarded.
    async fn dependents(
        &self,
        image: &Arc<ClusterImage>,
        topics: &[String],
    ) -> Result<Vec<ForwardedClient>, ApiError> {
        let topics: HashSet<_> =
            topics.iter().filter(|it| image.is_forwarded(it)).cloned().collect();
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let is_all =
            image.topics().all(|it| topics.contains(&*it.name) || !image.is_forwarded(&it.name));
        let uses_them = |used: &[String]| is_all || used.iter().any(|it| topics.contains(it));
        let relayed = |id: &str, entry: &TransactionMetadata| {
            Some((id.to_owned(), entry.relayed.clone()?.topics))
        };
        let ids = self.transactions.list(relayed).await?.into_iter();
        let ids: HashSet<_> = ids.filter(|(_, used)| uses_them(used)).map(|it| it.0).collect();
        let groups = self.relayed_groups.used_since(Duration::MAX, |_, group| {
            is_all || group.topics.iter().any(|it| topics.contains(it))
        });
        let mut groups = HashSet::<_>::from_iter(groups);
        for group in groups.clone() {
            // It was relayed until the switch of an earlier wave.
            if self.is_group_in_use(image, &group).await.is_ok_and(|lives_here| lives_here) {
                groups.remove(&group);
            }
        }
        Ok(self.sessions.uses(|kind, name| match kind {
            UseKind::Group => groups.contains(name),
            UseKind::Transaction => ids.contains(name),
            _ => topics.contains(name),
        }))
    }
}
