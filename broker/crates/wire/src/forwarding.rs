//! The admin calls of forwarding, by which applications use the destination while the source is
//! still the truth, and of the switch that ends it.

use std::collections::HashMap;
use std::fmt;

use crate::clients::UseKind;
use crate::message::coded;
use crate::mirror::{ChangedTopic, ForwardingState, MirrorSetting, Status};
use crate::{Offset, ProducerId, wire_api, wire_struct};

wire_api!(12895, ForwardMirrorRequest => ForwardMirrorResponse);
wire_api!(12896, UnforwardMirrorRequest => UnforwardMirrorResponse);
wire_api!(12897, PromoteMirrorRequest => PromoteMirrorResponse);
wire_api!(12898, DescribeForwardingRequest => DescribeForwardingResponse);

coded! {
    unknown = 0;

    /// How far a switch has come. It is `Unknown` while there is none.
    ///
    /// `Draining` leads to `Holding`, and that to the decision. A switch that is called off goes on
    /// to `Clearing`, by way of `Lifting` if it has reached `Holding`.
    SwitchPhase {
        /// New transactions wait, so that the open ones can end.
        Draining = 1 "DRAINING",
        /// Writes and changes of groups wait too, and the fence goes up.
        Holding = 2 "HOLDING",
        /// Writes wait until the fence is down again.
        Lifting = 3 "LIFTING",
        /// Nothing waits, and what was staged is removed.
        Clearing = 4 "CLEARING",
    }

    /// How a switch keeps writers off the source. `Unknown` takes ACLs where the source has an
    /// authorizer, and otherwise a size limit.
    FenceMethod {
        Acls = 1 "ACLS",
        SizeLimit = 2 "SIZE_LIMIT",
        None = 3 "NONE",
    }
}

wire_struct! {
    /// Any broker takes it. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct ForwardMirrorRequest {
        pub mirror: String,
        /// These are patterns, as in a start. Without them every running topic is meant.
        pub topics: Option<String>,
        /// A topic that the mirror finds later is forwarded if these patterns take it.
        pub later_include: String,
        pub later_exclude: String;
        0 => pub elections: Elections,
    }

    /// The groups that read no topic, and by which an application such as Kafka Connect or a schema
    /// registry elects its leader. Only the caller can tell whose topics they go with.
    #[derive(Debug)]
    pub struct Elections {
        /// They go with the topics of this call.
        pub own: Vec<String>,
        /// They go with others, and so never with these.
        pub others: Vec<String>,
    }

    #[derive(Debug)]
    pub struct ForwardMirrorResponse {
        pub status: Status,
        /// If there is any, nothing has changed, and a later try may succeed.
        pub obstacles: Vec<String>,
        pub topics: Vec<ChangedTopic>,
    }

    /// Any broker takes it. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct UnforwardMirrorRequest {
        pub mirror: String,
        pub topics: Option<String>,
        /// It goes ahead although clients depend on the forwarding.
        pub force: bool,
    }

    #[derive(Debug)]
    pub struct UnforwardMirrorResponse {
        pub status: Status,
        /// Each names a client that depends on the forwarding. If there is any, nothing has changed.
        pub obstacles: Vec<String>,
        pub topics: Vec<ChangedTopic>,
    }

    /// Any broker takes it. It runs one switch, which goes on if the caller leaves. The topics take
    /// writes here once their partitions are described as STOPPED. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct PromoteMirrorRequest {
        pub mirror: String,
        pub topics: Option<String>,
        pub fence: FenceMethod,
        /// How long the source must first be seen without a direct client.
        pub quiet_ms: i32;
        0 => pub elections: Elections,
    }

    #[derive(Debug)]
    pub struct PromoteMirrorResponse {
        pub status: Status,
        /// If there is any, a later try may succeed, or find that this one has.
        pub obstacles: Vec<String>,
        pub topics: Vec<ChangedTopic>,
    }

    /// Any broker takes it, and answers for the whole cluster.
    #[derive(Debug)]
    pub struct DescribeForwardingRequest {
        pub mirror: String,
        pub topics: Option<String>,
        /// It also lists the clients that depend on the forwarding, which needs every broker.
        pub with_clients: bool,
        /// It also looks for the clients that use the source directly, which needs the source.
        pub with_direct_use: bool;
        0 => pub elections: Elections,
    }

    #[derive(Debug)]
    pub struct DescribeForwardingResponse {
        pub status: Status,
        pub topics: Vec<TopicForwarding>,
        /// The open connections that depend on the forwarding of these topics.
        pub clients: Vec<ForwardedClient>,
        pub direct_use: DirectUse,
    }

    #[derive(Debug)]
    pub struct TopicForwarding {
        pub name: String,
        pub state: ForwardingState,
        /// The phase of the switch that the topic is in.
        pub switch: SwitchPhase,
        /// What the switch that ended the forwarding has left on the source.
        pub fence: TopicFence,
    }

    /// What a fence changes on one topic.
    #[derive(Debug, Eq)]
    pub struct TopicFence {
        pub topic: String,
        /// It gets an ACL that denies everyone to write.
        pub is_denied: bool,
        /// It was open to all for want of any ACL, and gets one that keeps it so.
        pub is_kept_open: bool,
        /// It gets a size limit.
        pub is_limited: bool,
        /// All the overrides that it had before that limit.
        pub overrides: Vec<MirrorSetting>,
    }

    /// One client's use of one topic, group or transactional id on the source, through this cluster.
    #[derive(Debug, Eq, PartialOrd, Ord)]
    pub struct ForwardedClient {
        pub kind: UseKind,
        pub name: String,
        pub client_id: String,
        pub host: String,
        pub principal: String,
    }

    /// One look at what the source shows, less what this cluster has passed on.
    #[derive(Debug)]
    pub struct DirectUse {
        pub members: Vec<DirectMember>,
        pub writes: Vec<DirectWrite>,
        /// The groups that have offsets and no members.
        pub commits: Vec<GroupCommits>,
    }

    #[derive(Debug, Eq, PartialOrd, Ord)]
    pub struct DirectMember {
        pub group: String,
        pub client_id: String,
        pub host: String,
    }

    #[derive(Debug, Eq, PartialOrd, Ord)]
    pub struct DirectWrite {
        pub topic: String,
        pub partition: i32,
        /// Every record from here on is known to have been forwarded.
        pub end: Offset,
        /// The producer of a recent batch that was not.
        pub producer_id: ProducerId,
    }

    #[derive(Debug)]
    pub struct GroupCommits {
        pub group: String,
        /// It changes with the group's offsets on the source.
        pub digest: i64,
        /// How many commits the group's coordinator here has relayed.
        pub relayed: i64,
    }
}

/// A client that still uses the source by itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum DirectClient {
    Member(DirectMember),
    Producer(DirectWrite),
    /// A consumer that commits for this group without joining it.
    Committer(String),
}

impl DirectUse {
    /// Returns the members that are there now, and those who have written or committed since the
    /// earlier look.
    pub fn since(&self, earlier: &Self) -> Vec<DirectClient> {
        let ends: HashMap<_, _> =
            earlier.writes.iter().map(|it| ((&it.topic, it.partition), it.end)).collect();
        let has_written = |it: &&DirectWrite| {
            ends.get(&(&it.topic, it.partition)).copied().unwrap_or(Offset(0)) != it.end
        };
        let groups: HashMap<_, _> = earlier.commits.iter().map(|it| (&it.group, it)).collect();
        let has_committed = |now: &&GroupCommits| match groups.get(&now.group) {
            Some(then) => then.digest != now.digest && then.relayed == now.relayed,
            None => now.relayed == 0,
        };
        let members = self.members.iter().cloned().map(DirectClient::Member);
        let producers = self.writes.iter().filter(has_written).cloned().map(DirectClient::Producer);
        let committers = self.commits.iter().filter(has_committed);
        let committers = committers.map(|it| DirectClient::Committer(it.group.clone()));
        members.chain(producers).chain(committers).collect()
    }
}

impl fmt::Display for DirectClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Member(DirectMember { group, client_id, host }) => {
                write!(f, "{client_id:?} at {host} is a member of group {group:?} on the source")
            }
            Self::Producer(DirectWrite { topic, partition, producer_id, .. }) => {
                match producer_id.known() {
                    Some(id) => write!(f, "producer {id}")?,
                    None => write!(f, "a producer")?,
                }
                write!(f, " writes to {topic}-{partition} on the source")
            }
            Self::Committer(group) => {
                write!(f, "a consumer commits for group {group:?} on the source")
            }
        }
    }
}

impl fmt::Display for ForwardedClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, client_id, host, .. } = self;
        let what = match self.kind {
            UseKind::Group => "uses group",
            UseKind::Transaction => "uses transactional id",
            _ => "writes to",
        };
        write!(f, "{client_id:?} at {host} {what} {name:?} through this cluster")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look(end: i64, digest: i64, relayed: i64) -> DirectUse {
        let write = DirectWrite { topic: "t".into(), end: Offset(end), ..Default::default() };
        let commits = GroupCommits { group: "g".into(), digest, relayed };
        DirectUse { members: Vec::new(), writes: vec![write], commits: vec![commits] }
    }

    #[test]
    fn only_what_was_not_passed_on_counts_as_direct() {
        let earlier = look(5, 1, 7);
        assert_eq!(look(5, 2, 8).since(&earlier), []);
        assert_eq!(look(5, 2, 7).since(&earlier), [DirectClient::Committer("g".into())]);
        assert!(matches!(look(6, 1, 7).since(&earlier)[..], [DirectClient::Producer(_)]));
        assert_eq!(look(1, 1, 0).since(&DirectUse::default()).len(), 2);
    }
}
