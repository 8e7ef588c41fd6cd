use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ferry_wire::{Offset, decode};
use kafka_protocol::protocol::{Decodable, Encodable};

use super::*;
use crate::{Fetch, FetchSnapshot, KRAFT_VERSIONS, Position, Vote, Voter};

const EPOCH: LeaderEpoch = LeaderEpoch(5);
const END: Position = Position { epoch: LeaderEpoch(4), offset: Offset(70) };
const VOTE: Vote =
    Vote { candidate: key(1), voter: key(2), epoch: EPOCH, log_end: END, pre_vote: false };
const LISTENER: &str = "CONTROLLER";

const fn key(id: i32) -> ReplicaKey {
    ReplicaKey { id: NodeId(id), directory: Uuid::from_u128(id as u128 + 100) }
}

fn endpoints() -> Vec<Endpoint> {
    vec![Endpoint { listener: LISTENER.into(), host: "localhost".into(), port: 9093 }]
}

fn node(id: i32) -> Identity {
    Identity { cluster_id: "ours".into(), id: NodeId(id), listener: LISTENER.into() }
}

fn over_the_wire<M: Encodable + Decodable>(message: &M, version: i16) -> M {
    let mut bytes = BytesMut::new();
    message.encode(&mut bytes, version).unwrap();
    decode(&mut bytes.freeze(), version).unwrap()
}

/// The versions that have directory ids also have the leader's address.
fn check<A: QuorumApi>(sent: A, versions: RangeInclusive<i16>, meant: Request, bodies: &[Body]) {
    let stranger = Identity { cluster_id: "theirs".into(), ..node(2) };
    assert_eq!(sent.read(&stranger), Err(ResponseError::InconsistentClusterId));
    for version in versions {
        assert_eq!(over_the_wire(&sent, version).read(&node(2)).as_ref(), Ok(&meant));
        let bodies =
            bodies.iter().cloned().chain([Body::Refused(ResponseError::FencedLeaderEpoch)]);
        let response =
            |body| Response { epoch: EPOCH, leader: Some(NodeId(3)), endpoints: endpoints(), body };
        for response in
            bodies.map(response).map(Ok).chain([Err(ResponseError::InconsistentClusterId)])
        {
            let written = A::write_response(response.clone(), LISTENER);
            assert_eq!(A::read_response(over_the_wire(&written, version), LISTENER), response);
        }
    }
}

#[test]
fn election_messages_survive_the_wire() {
    let (me, leader, epoch) = (node(1), NodeId(1), EPOCH);
    let answers = [true, false].map(|granted| Body::Vote { granted });
    check(vote_request(VOTE, &me), 1..=2, Request::Vote(VOTE), &answers);
    let pre_vote = Vote { pre_vote: true, ..VOTE };
    check(vote_request(pre_vote, &me), 2..=2, Request::Vote(pre_vote), &answers);

    let done = &[Body::Acknowledged];
    let begin = Request::BeginEpoch { leader, epoch, endpoints: endpoints(), voter: key(2) };
    check(begin_epoch_request(epoch, &endpoints(), key(2), &me), 1..=1, begin, done);
    let successors = vec![NodeId(3), NodeId(2)];
    let sent = end_epoch_request(epoch, &endpoints(), &successors, &me);
    check(
        sent,
        1..=1,
        Request::EndEpoch { leader, epoch, endpoints: endpoints(), successors },
        done,
    );
    let voter = Voter { key: key(1), endpoints: endpoints(), versions: KRAFT_VERSIONS };
    check(
        update_voter_request(epoch, &voter, &me),
        0..=0,
        Request::UpdateVoter { epoch, voter },
        done,
    );
}

#[test]
fn a_vote_of_version_0_is_for_whoever_gets_it() {
    let [candidate, voter] = [1, 3].map(NodeId).map(ReplicaKey::with_any_directory);
    let read = over_the_wire(&vote_request(VOTE, &node(1)), 0).read(&node(3));
    assert_eq!(read, Ok(Request::Vote(Vote { candidate, voter, ..VOTE })));
}

#[test]
fn fetches_survive_the_wire() {
    let (replica, bytes) = (Some(key(1)), Bytes::from_static(b"some bytes"));
    let fetch = Fetch {
        replica,
        epoch: EPOCH,
        log_end: END,
        high_watermark: Offset(i64::MAX),
        max_wait: Duration::from_millis(500),
        max_bytes: 1000,
    };
    let records = Body::Records {
        batches: bytes.clone(),
        log_start: Offset(2),
        high_watermark: Some(Offset(9)),
    };
    let answers = [records, Body::Diverging(Position::default()), Body::Snapshot(END)];
    check(fetch_request(fetch, &node(1)), 17..=18, Request::Fetch(fetch), &answers);
    let fetch = Fetch { replica: None, high_watermark: Offset::NONE, ..fetch };
    check(fetch_request(fetch, &node(1)), 18..=18, Request::Fetch(fetch), &answers);

    let fetch = FetchSnapshot { replica, epoch: EPOCH, snapshot: END, position: 3, max_bytes: 10 };
    let chunk = Body::Chunk { snapshot: END, size: 99, position: 3, bytes };
    check(fetch_snapshot_request(fetch, &node(1)), 1..=1, Request::FetchSnapshot(fetch), &[chunk]);
}

#[test]
fn a_vote_with_an_impossible_log_is_refused() {
    let read = vote_request(Vote { epoch: END.epoch, ..VOTE }, &node(1)).read(&node(2));
    assert_eq!(read, Err(ResponseError::InvalidRequest));
}
