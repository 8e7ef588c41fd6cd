//! Imports a switch's groups into this broker's coordinator, ahead of the decision.

use std::time::Duration;

use ferry_client::GroupOffsets;
use ferry_coordinator::group::{GroupShard, ImportedGroup, ImportedMember, PartitionOffset};
use ferry_env::blocking;
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_metadata::records::Switch;
use ferry_wire::{ApiError, LeaderEpoch, Offset};
use futures::future::try_join_all;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use tokio::time::sleep;

use super::memory::RelayedGroup;
use crate::forwarding::Forwarder;
use crate::protocol::choice::try_again;
use crate::source::{SourceCluster, refusal, unavailable};

/// These are Java's defaults. They stand only for a member that joined before this broker became
/// its coordinator, until it joins again.
const USUAL_TIMEOUTS: (i32, i32) = (45_000, 300_000);
/// A group with a call this recent may have begun since the switch's groups were chosen.
const RECENT: Duration = Duration::from_secs(60);
const MARKER_PAUSE: Duration = Duration::from_millis(10);

impl Forwarder {
    fn own_groups(&self, switch: &Switch) -> Vec<(String, LeaderEpoch)> {
        let own = |group: &String| Some((group.clone(), self.coordinator_epoch(group)?));
        switch.groups.iter().filter_map(own).collect()
    }

    /// The groups that have begun to use the switch's topics since its groups were chosen.
    pub(in crate::forwarding) async fn new_groups(
        &self,
        switch: &Switch,
    ) -> Result<Vec<String>, ApiError> {
        let relayed = self.relayed_groups.used_since(RECENT, |id, group| {
            !switch.has_group(id) && group.topics.iter().any(|topic| switch.has_topic(topic))
        });
        let (image, mut found) = (self.image(), Vec::new());
        for group in relayed {
            // It may have moved with an earlier switch, or to another coordinator.
            if self.coordinator_epoch(&group).is_some()
                && !self.is_group_in_use(&image, &group).await?
            {
                found.push(group);
            }
        }
        Ok(found)
    }

    /// The groups' calls must have been drained, and the switch's transactions ended.
    pub(in crate::forwarding) async fn stage_groups(
        &self,
        source: &SourceCluster,
        switch: &Switch,
    ) -> Result<(), ApiError> {
        if let Some(group) = self.new_groups(switch).await?.pop() {
            return Err(try_again(format!("Group {group:?} has only just begun.")));
        }
        let groups = self.own_groups(switch);
        if groups.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(groups.iter().map(|(name, _)| name.clone()));
        let failed = |error| refusal(unavailable(&error));
        let (described, offsets) = tokio::join!(
            source.cluster.describe_classic_groups(&names),
            source.cluster.committed_offsets(&names)
        );
        let (described, offsets) =
            (described.all().map_err(failed)?, offsets.all().map_err(failed)?);
        let mut imports = Vec::new();
        for (name, epoch) in &groups {
            imports.push(self.stage_group(source, name, *epoch, &described[name], &offsets[name]));
        }
        try_join_all(imports).await?;
        let replicas = self.replicas.clone();
        // The source may be switched off next, so the offsets must outlive a power cut here.
        Ok(blocking(move || replicas.sync_topic(OFFSETS_TOPIC)).await?)
    }

    async fn stage_group(
        &self,
        source: &SourceCluster,
        name: &str,
        epoch: LeaderEpoch,
        described: &DescribedGroup,
        offsets: &GroupOffsets,
    ) -> Result<(), ApiError> {
        let relayed = self.relayed_groups.get(name, epoch);
        let mut imported = membership(name, described, relayed.as_ref())?;
        let mut offsets = offsets.clone();
        for partition in relayed.iter().flat_map(|group| group.pending.keys()) {
            loop {
                let shown = offsets.get(partition).map_or(Offset::NONE, |it| it.offset);
                let is_unstable = self.is_unstable(name, epoch, partition, shown).await;
                if !is_unstable.map_err(|_| try_again("A coordinator is moving."))? {
                    break;
                }
                sleep(MARKER_PAUSE).await;
                let again = source.cluster.committed_offsets(&[name.to_owned()]).await.all();
                let again = again.map_err(|error| refusal(unavailable(&error)))?;
                offsets = again.into_values().next().unwrap_or_default();
            }
        }
        imported.offsets.extend(offsets.into_iter().map(|(partition, it)| PartitionOffset {
            partition,
            offset: it.offset,
            leader_epoch: it.leader_epoch.unwrap_or(LeaderEpoch::NONE),
            metadata: it.metadata,
        }));
        let id = name.to_owned();
        self.groups.decide(name, move |shard, now| shard.import(&id, imported, now)).await
    }

    pub(in crate::forwarding) async fn unstage_groups(
        &self,
        switch: &Switch,
    ) -> Result<(), ApiError> {
        let mut removals = Vec::new();
        for (name, _) in self.own_groups(switch) {
            removals.push(async move {
                let id = name.clone();
                let forget = move |shard: &mut GroupShard, _| shard.forget_imported_members(&id);
                self.groups.decide(&name, forget).await
            });
        }
        try_join_all(removals).await.map(drop)
    }
}

/// Joins what the source shows of a group with what its members have said through this broker.
fn membership(
    name: &str,
    described: &DescribedGroup,
    relayed: Option<&RelayedGroup>,
) -> Result<ImportedGroup, ApiError> {
    let mut imported = ImportedGroup {
        protocol_type: described.protocol_type.to_string(),
        protocol: described.protocol_data.to_string(),
        ..ImportedGroup::default()
    };
    let rebalancing = || try_again(format!("Group {name:?} is rebalancing."));
    if !["Stable", "Empty", "Dead"].contains(&described.group_state.as_str()) {
        return Err(rebalancing());
    }
    for member in &described.members {
        let known = relayed.and_then(|group| group.members.get(member.member_id.as_str()));
        let known = known.ok_or_else(|| {
            try_again(format!(
                "{:?} is a member of group {name:?} on the source.",
                member.client_id
            ))
        })?;
        if !imported.members.is_empty() && known.generation != imported.generation {
            return Err(rebalancing());
        }
        imported.generation = known.generation;
        let (session_timeout_ms, rebalance_timeout_ms) = known.timeouts.unwrap_or(USUAL_TIMEOUTS);
        imported.members.push(ImportedMember {
            id: member.member_id.to_string(),
            instance_id: member.group_instance_id.as_ref().map(ToString::to_string),
            client_id: member.client_id.to_string(),
            client_host: member.client_host.to_string(),
            session_timeout_ms,
            rebalance_timeout_ms,
            metadata: member.member_metadata.clone(),
            assignment: member.member_assignment.clone(),
        });
    }
    let leader = relayed.and_then(|group| group.leader.as_ref());
    imported.members.sort_by_key(|member| Some(&member.id) != leader);
    Ok(imported)
}
