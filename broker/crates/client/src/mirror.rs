//! Steering a Ferry cluster's mirrors. Every call is safe to repeat.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use ferry_wire::mirror::{
    AlterMirrorRequest, CreateMirrorRequest, CreateMirrorResponse, DeleteMirrorRequest,
    DescribeMirrorsRequest, GroupSync, ListMirrorsRequest, MirrorDescription, MirrorListing,
    MirrorSetting, MirroredPartition, MirroredTopic, RestartMirrorRequest, RestartMirrorResponse,
    StartMirrorRequest, StartMirrorResponse, Status, SteerAction, SteerMirrorRequest,
    SteerMirrorResponse, StopMirrorRequest, StopMirrorResponse, SyncMirrorGroupsRequest,
    VouchedTopic,
};
use ferry_wire::mirror_back::{StartMirrorBackRequest, StopMirrorBackRequest};
use ferry_wire::synchronous::{DetachMirrorRequest, SyncMirrorListing};
use futures::future::join_all;
use kafka_protocol::protocol::Request;

use crate::{ClientError, Cluster, Properties};

/// No cluster has this many. The limit keeps a bad reply from asking for unbounded memory.
const MAX_PARTITIONS: usize = 1_000_000;

impl Cluster {
    /// The same name with other settings is refused with `DuplicateResource`.
    pub async fn create_mirror(
        &self,
        mirror: &str,
        settings: &Properties,
    ) -> Result<CreateMirrorResponse, ClientError> {
        let settings = to_settings(settings);
        let request = CreateMirrorRequest { mirror: mirror.into(), settings, validate_only: false };
        let reply = self.ask_any(&request).await?;
        check(mirror, &reply.status).map(|()| reply)
    }

    /// Sets these settings and keeps the others. Returns warnings.
    pub async fn alter_mirror(
        &self,
        mirror: &str,
        settings: &Properties,
    ) -> Result<Vec<String>, ClientError> {
        let request = AlterMirrorRequest { mirror: mirror.into(), settings: to_settings(settings) };
        let reply = self.ask_any(&request).await?;
        check(mirror, &reply.status).map(|()| reply.warnings)
    }

    /// Returns once the topics exist. Both lists are comma-separated patterns.
    pub async fn start_mirror(
        &self,
        mirror: &str,
        include: &str,
        exclude: &str,
    ) -> Result<StartMirrorResponse, ClientError> {
        let (include, exclude) = (include.into(), exclude.into());
        let mirror = mirror.into();
        let request = StartMirrorRequest { mirror, include, exclude, ..Default::default() };
        self.start_mirror_with(&request).await
    }

    /// Does what [`Self::start_mirror`] does, with the choice of `force` and `restart`.
    pub async fn start_mirror_with(
        &self,
        request: &StartMirrorRequest,
    ) -> Result<StartMirrorResponse, ClientError> {
        let reply = self.ask_any(request).await?;
        check(&request.mirror, &reply.status).map(|()| reply)
    }

    /// Mirrors topics again, keeping each log up to the cut that the caller vouches for. A topic
    /// with another id, or a log with another end, gives `TopicAlreadyExists`.
    pub async fn restart_mirror(
        &self,
        mirror: &str,
        topics: Vec<VouchedTopic>,
    ) -> Result<RestartMirrorResponse, ClientError> {
        let reply = self.ask_any(&RestartMirrorRequest { mirror: mirror.into(), topics }).await?;
        check(mirror, &reply.status).map(|()| reply)
    }

    /// Returns once the stop has begun. It is over when every partition is described as STOPPED.
    pub async fn stop_mirror(
        &self,
        mirror: &str,
        topics: Option<&str>,
    ) -> Result<StopMirrorResponse, ClientError> {
        let request = StopMirrorRequest { mirror: mirror.into(), topics: topics.map(Into::into) };
        let reply = self.ask_any(&request).await?;
        check(mirror, &reply.status).map(|()| reply)
    }

    /// Pauses, resumes or recovers topics.
    pub async fn steer_mirror(
        &self,
        mirror: &str,
        action: SteerAction,
        topics: Option<&str>,
    ) -> Result<SteerMirrorResponse, ClientError> {
        let topics = topics.map(Into::into);
        let reply =
            self.ask_any(&SteerMirrorRequest { mirror: mirror.into(), action, topics }).await?;
        check(mirror, &reply.status).map(|()| reply)
    }

    /// An unknown mirror gives `ResourceNotFound`, as in every other call. Returns warnings.
    pub async fn delete_mirror(&self, mirror: &str) -> Result<Vec<String>, ClientError> {
        let reply = self.ask_any(&DeleteMirrorRequest { mirror: mirror.into() }).await?;
        check(mirror, &reply.status).map(|()| reply.warnings)
    }

    /// Lets this cluster go on without the synchronous mirror that it waits for. Returns how many
    /// partitions had waited.
    pub async fn detach_mirror(&self, mirror: &str) -> Result<i32, ClientError> {
        let request = DetachMirrorRequest { mirror: mirror.into(), only_coordinators: false };
        let reply = self.ask_any(&request).await?;
        check(mirror, &reply.status).map(|()| reply.partition_count)
    }

    /// Does the same for groups and transactions, and leaves the topics waiting.
    pub async fn detach_coordinators(&self, mirror: &str) -> Result<(), ClientError> {
        let request = DetachMirrorRequest { mirror: mirror.into(), only_coordinators: true };
        check(mirror, &self.ask_any(&request).await?.status)
    }

    /// Whether this is the cluster of a mirror that another waits for, and has stopped or deleted it.
    pub async fn has_stopped(&self, awaited: &SyncMirrorListing) -> Result<bool, ClientError> {
        if self.metadata_for(&[]).await?.cluster_id != awaited.cluster_id {
            return Ok(false);
        }
        let is_running = |it: &MirrorListing| {
            it.name == awaited.mirror && it.stopped_topic_count < it.topic_count
        };
        Ok(!self.list_mirrors().await?.iter().any(is_running))
    }

    /// The synchronous mirror for which this cluster waits, or did until it was detached.
    pub async fn awaited_mirror(&self) -> Result<Option<SyncMirrorListing>, ClientError> {
        let mut reply = self.ask_any(&ListMirrorsRequest { mirror: None }).await?;
        ClientError::check_status("mirrors", &reply.status).map(|()| reply.awaited.pop())
    }

    pub async fn start_mirror_back(
        &self,
        request: &StartMirrorBackRequest,
    ) -> Result<(), ClientError> {
        check(&request.mirror, &self.ask_any(request).await?.status)
    }

    /// It is over once [`Self::describe_mirrors`] lists none of these topics as mirrored back.
    pub async fn stop_mirror_back(
        &self,
        request: &StopMirrorBackRequest,
    ) -> Result<(), ClientError> {
        check(&request.mirror, &self.ask_any(request).await?.status)
    }

    pub async fn list_mirrors(&self) -> Result<Vec<MirrorListing>, ClientError> {
        let reply = self.ask_any(&ListMirrorsRequest { mirror: None }).await?;
        ClientError::check_status("mirrors", &reply.status).map(|()| reply.mirrors)
    }

    /// Describes one mirror, or all. Every partition is listed, in order. One whose leader did not
    /// answer is UNKNOWN.
    pub async fn describe_mirrors(
        &self,
        mirror: Option<&str>,
    ) -> Result<Vec<MirrorDescription>, ClientError> {
        let request = &DescribeMirrorsRequest { mirror: mirror.map(Into::into) };
        let ask = |address: String| async move {
            let reply = self.connection(&address).await?.send(request).await?;
            match mirror {
                Some(name) => check(name, &reply.status)?,
                None => ClientError::check_status("mirrors", &reply.status)?,
            }
            Ok(reply.mirrors)
        };
        self.retrying(|| async {
            let replies = join_all(self.broker_addresses().await?.into_iter().map(ask)).await;
            if let Some(Err(error)) = replies.first().filter(|_| replies.iter().all(Result::is_err))
            {
                return Err(ClientError::clone(error));
            }
            Ok(merge(replies.into_iter().flatten().flatten()))
        })
        .await
    }

    /// Copies the offsets of the mirror's groups now, or of those that `groups` matches, and
    /// returns once they can be read. A group's own failure is in its `status`.
    pub async fn sync_mirror_groups(
        &self,
        mirror: &str,
        groups: Option<&str>,
    ) -> Result<Vec<GroupSync>, ClientError> {
        let groups = groups.map(Into::into);
        let request = SyncMirrorGroupsRequest { mirror: mirror.into(), groups, discover: false };
        let reply = self.ask_any(&request).await?;
        check(mirror, &reply.status).map(|()| reply.groups)
    }

    /// Does now what the mirror's next refresh would. It finds new topics only with `discover`.
    pub async fn refresh_mirror(&self, mirror: &str, discover: bool) -> Result<(), ClientError> {
        let request = SyncMirrorGroupsRequest { mirror: mirror.into(), groups: None, discover };
        check(mirror, &self.ask_any(&request).await?.status)
    }

    async fn broker_addresses(&self) -> Result<Vec<String>, ClientError> {
        let brokers = self.survey(Some(&[])).await?.0.brokers;
        Ok(brokers.into_values().map(|broker| broker.address).collect())
    }

    /// Waits as long as the whole call may take, since the broker may have to wait for the source.
    pub(crate) async fn ask_any<R: Request>(
        &self,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        self.retrying(|| async {
            let connection = self.any_connection().await?;
            let version = connection.version_of::<R>()?;
            connection.send_waiting(request, version, self.config().api_timeout).await
        })
        .await
    }
}

fn to_settings(properties: &Properties) -> Vec<MirrorSetting> {
    properties.clone().into_iter().map(|(key, value)| MirrorSetting { key, value }).collect()
}

pub(crate) fn check(mirror: &str, status: &Status) -> Result<(), ClientError> {
    ClientError::check_status(format_args!("mirror {mirror}"), status)
}

/// Joins what each broker said of the partitions that it leads.
fn merge(parts: impl Iterator<Item = MirrorDescription>) -> Vec<MirrorDescription> {
    let mut mirrors =
        BTreeMap::<String, (MirrorDescription, BTreeMap<String, MirroredTopic>)>::new();
    let mut room = MAX_PARTITIONS;
    for mut part in parts {
        let (topics, errors) = (part.topics.split_off(0), part.refresh_errors.split_off(0));
        let gaps = part.gaps_back.clone();
        let (last_refresh, back) = (part.last_refresh, part.mirrored_back.split_off(0));
        let (mirror, merged) = mirrors.entry(part.name.clone()).or_insert((part, BTreeMap::new()));
        mirror.last_refresh = mirror.last_refresh.max(last_refresh);
        mirror.refresh_errors.extend(errors);
        if gaps.len() > mirror.gaps_back.len() {
            mirror.gaps_back = gaps;
        }
        mirror.mirrored_back.extend(back);
        // Of what is said of one partition, its leader's word comes first and stays.
        mirror.mirrored_back.sort_by(|a, b| {
            let by_name = (&a.topic, a.partition).cmp(&(&b.topic, b.partition));
            by_name.then(b.destination_offset.cmp(&a.destination_offset))
        });
        mirror.mirrored_back.dedup_by(|a, b| (&a.topic, a.partition) == (&b.topic, b.partition));
        for mut topic in topics {
            let (led, count) = (topic.partitions.split_off(0), topic.partition_count);
            let (forwarding, sync) = (topic.forwarding, topic.sync.clone());
            // A broker whose metadata trails may still speak of an earlier start of the topic.
            let whole = merged.entry(topic.name.clone()).or_insert_with(|| topic.clone());
            match topic.run.cmp(&whole.run) {
                Ordering::Less => continue,
                Ordering::Equal => {}
                Ordering::Greater => *whole = topic,
            }
            whole.forwarding = whole.forwarding.max(forwarding);
            whole.sync = sync.max(std::mem::take(&mut whole.sync));
            whole.partition_count = whole.partition_count.max(count);
            let known = whole.partitions.len();
            whole
                .partitions
                .extend((known as i32..count).take(room).map(MirroredPartition::unknown));
            room -= whole.partitions.len() - known;
            for partition in led {
                let index = usize::try_from(partition.partition).ok();
                if let Some(slot) = index.and_then(|index| whole.partitions.get_mut(index))
                    && partition.leader_epoch >= slot.leader_epoch
                {
                    *slot = partition;
                }
            }
        }
    }
    let finish = |(mirror, topics): (_, BTreeMap<_, _>)| MirrorDescription {
        topics: topics.into_values().collect(),
        ..mirror
    };
    mirrors.into_values().map(finish).collect()
}

#[cfg(test)]
mod tests {
    use ferry_wire::mirror::MirrorState;

    use super::*;

    #[test]
    fn a_partition_that_no_broker_answered_for_is_unknown() {
        let part = |partition| {
            let led =
                MirroredPartition { partition, state: MirrorState::Stopped, ..Default::default() };
            let topic =
                MirroredTopic { partition_count: 3, partitions: vec![led], ..Default::default() };
            MirrorDescription { topics: vec![topic], ..Default::default() }
        };
        let merged = merge([part(2), part(0), part(7)].into_iter());
        let found = merged[0].topics[0].partitions.iter().map(|p| (p.partition, p.state, p.lag()));
        let (stopped, unknown) = (MirrorState::Stopped, MirrorState::Unknown);
        assert!(found.eq([(0, stopped, Some(0)), (1, unknown, None), (2, stopped, Some(0))]));
    }

    #[test]
    fn a_deposed_leader_and_an_earlier_run_are_not_believed() {
        let part = |run, epoch, state| {
            let leader_epoch = ferry_wire::LeaderEpoch(epoch);
            let partitions = vec![MirroredPartition { state, leader_epoch, ..Default::default() }];
            let run = ferry_wire::Offset(run);
            let topic = MirroredTopic { run, partition_count: 1, partitions, ..Default::default() };
            MirrorDescription { topics: vec![topic], ..Default::default() }
        };
        let mut parts = [
            part(1, 9, MirrorState::Stopped),
            part(2, 5, MirrorState::Failed),
            part(2, 4, MirrorState::Mirroring),
        ];
        for _ in 0..parts.len() {
            let merged = merge(parts.iter().cloned());
            assert_eq!(merged[0].topics[0].partitions[0].state, MirrorState::Failed);
            parts.rotate_left(1);
        }
    }
}
