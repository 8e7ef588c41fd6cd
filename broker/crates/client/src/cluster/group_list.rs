//! Listing groups, with proof that no coordinator is missing.
//!
//! A broker lists the groups of the partitions of `__consumer_offsets` that it has loaded, and says
//! nothing of the rest. So each broker is also asked to describe *probes*: unused group ids, one for
//! each partition. Only a probe's coordinator answers for it, and only once it has loaded it.

use std::collections::BTreeSet;

use ferry_wire::text;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    DescribeGroupsRequest, DescribeGroupsResponse, FindCoordinatorRequest, ListGroupsRequest,
};

use super::groups::group_id;
use super::{Cluster, Metadata};
use crate::ClientError;

const OFFSETS_TOPIC: &str = "__consumer_offsets";
const SUBJECT: &str = "the list of groups";
const PROBE: &str = "ferry-probe-";
/// Covers an offsets topic that this client may not describe. Kafka's default is 50 partitions.
const HIDDEN_PARTITIONS: usize = 961;
/// How many groups' names are tried as a prefix under which probes are allowed.
const PREFIXES_TRIED: usize = 1000;
const MAX_PREFIX_BYTES: usize = 255;

/// The groups of the coordinators that answered.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupListing {
    pub groups: BTreeSet<String>,
    /// Why some groups may be missing. It is `GroupAuthorizationFailed` if this client has no way
    /// to tell.
    pub gap: Option<ClientError>,
}

/// What the brokers said in one round trip.
#[derive(Default)]
struct Round {
    listing: GroupListing,
    /// The probes that one broker answered for, both before and after it listed its groups.
    claimed: BTreeSet<String>,
}

impl Cluster {
    /// Every group that this client may list. Fails rather than miss those of a coordinator that
    /// is down, loading or moving.
    pub async fn list_groups(&self) -> Result<BTreeSet<String>, ClientError> {
        self.retrying(|| async {
            let GroupListing { groups, gap } = self.survey_groups().await?;
            gap.map_or(Ok(groups), Err)
        })
        .await
    }

    /// Makes one attempt, in which one coordinator's failure does not hide the others' groups.
    pub async fn survey_groups(&self) -> Result<GroupListing, ClientError> {
        let (before, error) = self.offsets_topic().await?;
        let is_hidden = error == Some(ResponseError::TopicAuthorizationFailed);
        let count =
            if is_hidden { HIDDEN_PARTITIONS } else { before.partitions_of(OFFSETS_TOPIC).len() };
        // A broker logs each denial, so one name is tried before the many.
        let mut prefix = None;
        if count > 0 {
            prefix = self.allowed_prefix(&[String::new()].into()).await?;
        }
        let mut round = self.ask_all(&before, &probes(prefix.as_deref(), count)).await;
        if prefix.is_none() && is_hidden {
            prefix = self.allowed_prefix(&round.listing.groups).await?;
            if prefix.is_some() {
                round = self.ask_all(&before, &probes(prefix.as_deref(), count)).await;
            }
        }
        let Round { mut listing, claimed } = round;
        let is_denied = count > 0 && prefix.is_none();
        let unavailable = || ClientError::refused(SUBJECT, ResponseError::CoordinatorNotAvailable);
        let gap = if !is_hidden && !has_leaders(&before, error) {
            Some(unavailable())
        } else if is_denied && is_hidden {
            let message = format!(
                "this client cannot tell whether every coordinator has answered; grant it \
                 Describe on topic {OFFSETS_TOPIC}, or on all groups"
            );
            let kind = ResponseError::GroupAuthorizationFailed;
            Some(ClientError::refused_with(SUBJECT, kind, &message))
        } else if is_denied {
            let has_moved = self.offsets_topic().await?.0 != before;
            has_moved.then(|| ClientError::refused(SUBJECT, ResponseError::NotCoordinator))
        } else {
            if is_hidden && claimed.is_empty() {
                // The topic may not exist yet, which looks the same. A look-up creates it.
                self.look_up_probe().await?;
            }
            (claimed.len() < count).then(unavailable)
        };
        listing.gap = listing.gap.or(gap);
        Ok(listing)
    }

    /// The brokers, and the leaders of the offsets topic or the reason why they are not told.
    async fn offsets_topic(&self) -> Result<(Metadata, Option<ResponseError>), ClientError> {
        let (mut metadata, mut errors) = self.survey(Some(&[OFFSETS_TOPIC.to_owned()])).await?;
        for partition in metadata.topics.values_mut().flat_map(|topic| &mut topic.partitions) {
            partition.isr.clear();
        }
        // KRaft brokers name a random broker here.
        metadata.controller = None;
        let error = errors.remove(OFFSETS_TOPIC).map(|error| error.kind().ok_or(error));
        Ok((metadata, error.transpose()?))
    }

    async fn ask_all(&self, metadata: &Metadata, probes: &[String]) -> Round {
        let asked = metadata.brokers.values().map(|broker| self.ask(&broker.address, probes));
        let mut all = Round::default();
        for answer in join_all(Vec::from_iter(asked)).await {
            match answer {
                Ok(round) => {
                    all.listing.groups.extend(round.listing.groups);
                    all.listing.gap = all.listing.gap.or(round.listing.gap);
                    all.claimed.extend(round.claimed);
                }
                Err(error) => all.listing.gap = Some(error),
            }
        }
        all
    }

    async fn ask(&self, address: &str, probes: &[String]) -> Result<Round, ClientError> {
        let connection = self.connection(address).await?;
        let request = describe_request(probes);
        let probe = || async {
            if probes.is_empty() {
                return Ok(DescribeGroupsResponse::default());
            }
            connection.send(&request).await
        };
        // They travel together, and a broker handles one connection's requests in order.
        let list = ListGroupsRequest::default();
        let (before, listed, after) = futures::try_join!(probe(), connection.send(&list), probe())?;
        let mut round = Round::default();
        let subject = format!("the groups of {address}");
        round.listing.gap = ClientError::check(subject, listed.error_code, None).err();
        for group in listed.groups {
            self.remember_coordinator(&group.group_id, address);
            round.listing.groups.insert(group.group_id.to_string());
        }
        let (before, after) = (claimed(&before), claimed(&after));
        let is_kept =
            |probe: &&String| before.contains(probe.as_str()) && after.contains(probe.as_str());
        round.claimed = probes.iter().filter(is_kept).cloned().collect();
        Ok(round)
    }

    /// One of `groups` that a probe's name may start with: a right on a prefix covers longer names.
    async fn allowed_prefix(
        &self,
        groups: &BTreeSet<String>,
    ) -> Result<Option<String>, ClientError> {
        let short = groups.iter().filter(|group| group.len() <= MAX_PREFIX_BYTES);
        let spread = short.step_by(groups.len().div_ceil(PREFIXES_TRIED).max(1));
        let names: Vec<_> = spread.map(|group| format!("{group}{PROBE}")).collect();
        if names.is_empty() {
            return Ok(None);
        }
        let reply = self.any_connection().await?.send(&describe_request(&names)).await?;
        let denied = ResponseError::GroupAuthorizationFailed.code();
        let mut allowed = reply.groups.iter().filter(|group| group.error_code != denied);
        Ok(allowed.find_map(|group| group.group_id.strip_suffix(PROBE)).map(str::to_owned))
    }

    async fn look_up_probe(&self) -> Result<(), ClientError> {
        let connection = self.any_connection().await?;
        let version = connection.version_up_to::<FindCoordinatorRequest>(3)?;
        let request = FindCoordinatorRequest::default().with_key(text(PROBE));
        connection.send_at(&request, version).await.map(drop)
    }
}

/// An offsets topic that does not exist holds no groups.
fn has_leaders(metadata: &Metadata, error: Option<ResponseError>) -> bool {
    let mut partitions = metadata.topics.values().flat_map(|topic| &topic.partitions);
    error.is_none_or(|kind| kind == ResponseError::UnknownTopicOrPartition)
        && partitions.all(|it| it.leader.is_some_and(|id| metadata.brokers.contains_key(&id)))
}

fn describe_request(groups: &[String]) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(groups.iter().map(|it| group_id(it)).collect())
}

fn claimed(reply: &DescribeGroupsResponse) -> BTreeSet<&str> {
    let known = [0, ResponseError::GroupIdNotFound.code()];
    let groups = reply.groups.iter().filter(|group| known.contains(&group.error_code));
    groups.map(|group| group.group_id.as_str()).collect()
}

/// Group ids that count up in base 31, which is the factor of Java's `String.hashCode`. Their hashes
/// are thus consecutive, and fall on every partition of a topic that has up to `count`.
fn probes(prefix: Option<&str>, count: usize) -> Vec<String> {
    let Some(prefix) = prefix else { return Vec::new() };
    let probe = |index: usize| {
        let digits = [3, 2, 1, 0].map(|place| b'A' + (index / 31usize.pow(place) % 31) as u8);
        format!("{prefix}{PROBE}{}", String::from_iter(digits.map(char::from)))
    };
    (0..count).map(probe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_fall_on_every_partition_however_many_there_are() {
        let java_hash = |id: &String| {
            id.bytes().fold(0i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()))
        };
        for prefix in ["", "billing"] {
            for (count, partitions) in [(1, 1), (50, 50), (961, 50), (961, 961), (2000, 2000)] {
                let hit: BTreeSet<_> = probes(Some(prefix), count)
                    .iter()
                    .map(|id| java_hash(id).abs() % partitions)
                    .collect();
                assert!(hit.into_iter().eq(0..partitions));
            }
        }
    }
}
