//! A shard with a log and a clock of its own, driven as the broker drives it.

mod classic;
mod consumer;
mod offsets;
mod simulation;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_wire::fields::Writer;
use ferry_wire::{
    ApiError, LeaderEpoch, Now, Offset, ProducerId, TopicId, TopicPartition, text, topic_name,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;

use super::embedded::NamedPartitions;
use super::*;
use crate::Ticket;

const GROUP: &str = "billing";
const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);
const SECOND: Duration = Duration::from_secs(1);

enum Entry {
    Record(Record, Option<ProducerId>),
    Marker(ProducerId, bool),
}

struct Bench {
    shard: GroupShard,
    config: Arc<GroupConfig>,
    topics: BTreeMap<&'static str, TopicInfo>,
    topics_made: u128,
    log: Vec<Entry>,
    now: Now,
    tickets: u64,
    replies: HashMap<Ticket, GroupReply>,
}

impl Bench {
    /// The bench has the topics "a" with four partitions and "b" with two, and no initial delay.
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(configure: impl FnOnce(&mut GroupConfig)) -> Self {
        let mut config =
            GroupConfig { initial_rebalance_delay: Duration::ZERO, ..GroupConfig::default() };
        configure(&mut config);
        let config = Arc::new(config);
        let mut bench = Self {
            shard: GroupShard::new(config.clone(), Arc::default(), Uuid::nil()),
            config,
            topics: BTreeMap::new(),
            topics_made: 0,
            log: Vec::new(),
            now: Now::read(),
            tickets: 0,
            replies: HashMap::new(),
        };
        bench.create_topic("a", 4);
        bench.create_topic("b", 2);
        bench.restart();
        bench
    }

    fn view(&self) -> Arc<Topics> {
        Arc::new(Topics::new(0, self.topics.iter().map(|(name, info)| (Arc::from(*name), *info))))
    }

    /// Replaces a topic of the same name.
    fn create_topic(&mut self, name: &'static str, partitions: i32) {
        self.topics_made += 1;
        let id = TopicId(Uuid::from_u128(self.topics_made));
        self.topics.insert(name, TopicInfo { id, partitions });
        self.publish_topics();
    }

    fn publish_topics(&mut self) {
        self.shard.set_topics(self.view(), self.now);
        self.wait(Duration::ZERO);
    }

    fn apply<T>(&mut self, decision: Decision<GroupShard, T>) -> T {
        decision.replay_into(&mut self.shard).unwrap();
        let producer = decision.transaction.map(|it| it.producer);
        self.log.extend(decision.records.into_iter().map(|it| Entry::Record(it, producer)));
        for (ticket, reply) in decision.replies {
            assert!(self.replies.insert(ticket, reply).is_none(), "two replies to one request");
        }
        decision.answer
    }

    fn decide<T>(
        &mut self,
        decide: impl FnOnce(&mut GroupShard, Now) -> Decision<GroupShard, T>,
    ) -> T {
        let decision = decide(&mut self.shard, self.now);
        let answer = self.apply(decision);
        self.wait(Duration::ZERO);
        answer
    }

    fn end_transaction(&mut self, producer: ProducerId, committed: bool) {
        self.shard.replay_marker(producer, committed);
        self.log.push(Entry::Marker(producer, committed));
    }

    fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(due) = self.shard.next_deadline().filter(|due| *due <= end.instant) {
            self.now = self.now + due.saturating_duration_since(self.now.instant);
            let decision = self.shard.tick(self.now);
            self.apply(decision);
        }
        self.now = end;
    }

    /// Keeps the last record of each key, unless it is a tombstone.
    fn compact(&mut self) {
        let mut seen = BTreeSet::new();
        self.log.reverse();
        self.log.retain(|entry| match entry {
            Entry::Record(record, None) => {
                seen.insert(record.key.clone()) && record.value.is_some()
            }
            _ => true,
        });
        self.log.reverse();
    }

    fn replayed(&self) -> GroupShard {
        let seed = Uuid::from_u64_pair(self.tickets, 0);
        let mut shard = GroupShard::new(self.config.clone(), self.view(), seed);
        for entry in &self.log {
            match entry {
                Entry::Record(record, producer) => shard.replay(record, *producer).unwrap(),
                Entry::Marker(producer, committed) => shard.replay_marker(*producer, *committed),
            }
        }
        shard
    }

    fn restart(&mut self) {
        self.shard = self.replayed();
        self.decide(Shard::loaded);
    }

    /// The group's type and state.
    fn listed(&self) -> Option<String> {
        let listed = self.shard.list(&ListGroupsRequest::default()).pop()?;
        Some(format!("{} {}", listed.group_type, listed.group_state))
    }

    #[track_caller]
    fn assert_is(&self, expected: &str) {
        assert_eq!(self.listed().as_deref(), Some(expected));
    }

    fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    fn join_at(&mut self, request: &JoinGroupRequest, version: i16) -> Ticket {
        let ticket = self.ticket();
        self.decide(|shard, now| shard.join(request, client(version), ticket, now));
        ticket
    }

    /// Joins at the last version that needs no member id first.
    fn join(&mut self, member_id: &str) -> Ticket {
        self.join_at(&join_request(member_id), 3)
    }

    #[track_caller]
    fn joined(&mut self, ticket: Ticket) -> JoinGroupResponse {
        match self.replies.remove(&ticket) {
            Some(GroupReply::Join(response)) => response,
            other => panic!("expected a join's reply, found {other:?}"),
        }
    }

    fn sync(&mut self, joined: &JoinGroupResponse, assignments: &[(&str, Bytes)]) -> Ticket {
        let assignments = assignments.iter().map(|(member_id, assignment)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(text(*member_id))
                .with_assignment(assignment.clone())
        });
        let request = SyncGroupRequest::default()
            .with_group_id(GroupId(text(GROUP)))
            .with_member_id(joined.member_id.clone())
            .with_generation_id(joined.generation_id)
            .with_assignments(assignments.collect());
        let ticket = self.ticket();
        self.decide(|shard, now| shard.sync(&request, ticket, now));
        ticket
    }

    #[track_caller]
    fn synced(&mut self, ticket: Ticket) -> Result<Bytes, ResponseError> {
        match self.replies.remove(&ticket) {
            Some(GroupReply::Sync(it)) => error_of(it.error_code).map_or(Ok(it.assignment), Err),
            other => panic!("expected a sync's reply, found {other:?}"),
        }
    }

    /// Makes a stable classic group of one, which holds all of "a".
    fn start_alone(&mut self, request: &JoinGroupRequest) -> JoinGroupResponse {
        let ticket = self.join_at(request, 3);
        let joined = self.joined(ticket);
        let ticket = self.sync(&joined, &[(&joined.member_id, assignment(&[0, 1, 2, 3]))]);
        self.synced(ticket).unwrap();
        joined
    }

    fn heartbeat(&mut self, joined: &JoinGroupResponse) -> Result<(), ResponseError> {
        let request = HeartbeatRequest::default()
            .with_group_id(GroupId(text(GROUP)))
            .with_member_id(joined.member_id.clone())
            .with_generation_id(joined.generation_id);
        self.shard.heartbeat(&request, self.now)
    }

    fn leave(&mut self, member_id: &str, instance_id: Option<&str>) -> Option<ResponseError> {
        let member = MemberIdentity::default()
            .with_member_id(text(member_id))
            .with_group_instance_id(instance_id.map(text));
        error_of(
            self.decide(|shard, now| shard.leave(GROUP, &[member], now).unwrap())[0].error_code,
        )
    }

    fn beat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
        self.decide(|shard, now| shard.consumer_heartbeat(request, client(1), now).into())
    }

    fn commit(&mut self, commit: Commit) -> Result<(), ResponseError> {
        self.decide(|shard, now| shard.commit_offsets(commit, now))[0]
    }

    /// Returns the committed offset of partition 0 of `topic`.
    fn committed(&self, topic: &str) -> Option<i64> {
        let wanted = vec![TopicPartition::new(topic, 0)];
        let fetched = self.shard.fetch_offsets(GROUP, None, Some(wanted), false).unwrap();
        fetched[0].committed.offset.known().map(|offset| offset.0)
    }
}

fn client(version: i16) -> Client {
    Client { id: "app".to_owned(), host: "/127.0.0.1".to_owned(), version }
}

fn error_of(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

fn protocol(name: &str, topics: &[&str], owned: &NamedPartitions) -> JoinGroupRequestProtocol {
    let metadata = Writer::new(false)
        .put(&1i16)
        .array(topics, |out, topic| _ = out.string(topic))
        .nullable_bytes(None)
        .array(owned, |out, (topic, partitions)| _ = out.put(topic).put(partitions))
        .take();
    JoinGroupRequestProtocol::default().with_name(text(name)).with_metadata(metadata)
}

/// Encodes an assignment of topic "a".
fn assignment(partitions: &[i32]) -> Bytes {
    embedded::Assignment::encode(1, &vec![("a".to_owned(), partitions.to_vec())])
}

fn join_request(member_id: &str) -> JoinGroupRequest {
    JoinGroupRequest::default()
        .with_group_id(GroupId(text(GROUP)))
        .with_member_id(text(member_id))
        .with_session_timeout_ms(SESSION.as_millis() as i32)
        .with_rebalance_timeout_ms(REBALANCE.as_millis() as i32)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol("range", &["a"], &Vec::new())])
}

/// A heartbeat that reports no change.
fn beat(member_id: &str, epoch: i32) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(text(GROUP)))
        .with_member_id(text(member_id))
        .with_member_epoch(epoch)
}

fn first_beat(member_id: &str) -> ConsumerGroupHeartbeatRequest {
    beat(member_id, 0)
        .with_rebalance_timeout_ms(REBALANCE.as_millis() as i32)
        .with_subscribed_topic_names(Some(vec![topic_name("a")]))
        .with_topic_partitions(Some(Vec::new()))
}

/// Makes a commit for partition 0 of `topic`, from outside the group.
fn commit(topic: &str, offset: i64) -> Commit {
    let offset = PartitionOffset {
        partition: TopicPartition::new(topic, 0),
        offset: Offset(offset),
        leader_epoch: LeaderEpoch(3),
        metadata: "note".to_owned(),
    };
    Commit {
        group_id: GROUP.to_owned(),
        committer: Caller::new("", None, -1),
        offsets: vec![offset],
        retention: None,
        transaction: None,
        version: 9,
    }
}

fn commit_by(member_id: &str, generation: i32, offset: i64) -> Commit {
    Commit { committer: Caller::new(member_id, None, generation), ..commit("a", offset) }
}
