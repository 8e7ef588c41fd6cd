use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ferry_wire::{Offset, decode};
use kafka_protocol::protocol::{Decodable, Encodable};

use super::*;
use crate::{Fetch, FetchSnapshot, Position, Vote};

const EPOCH: LeaderEpoch = LeaderEpoch(5);
const END: Position = Position { epoch: LeaderEpoch(4), offset: Offset(70) };
const VOTE: Vote = Vote { candidate: NodeId(1), epoch: EPOCH, log_end: END, pre_vote: false };

fn node(id: i32) -> Identity {
    let voters = (1..=3).map(|id| Voter { id: NodeId(id), host: "localhost".into(), port: 9093 });
    let (cluster_id, listener) = ("ours".into(), "CONTROLLER".into());
    Identity { cluster_id, id: NodeId(id), listener, voters: voters.collect() }
}

fn over_the_wire<M: Encodable + Decodable>(message: &M, version: i16) -> M {
    let mut bytes = BytesMut::new();
    message.encode(&mut bytes, version).unwrap();
    decode(&mut bytes.freeze(), version).unwrap()
}

fn check<A: QuorumApi>(sent: A, versions: RangeInclusive<i16>, meant: Request, bodies: &[Body]) {
    let stranger = Identity { cluster_id: "theirs".into(), ..node(2) };
    assert_eq!(sent.read(&stranger), Err(ResponseError::InconsistentClusterId));
    for version in versions {
        assert_eq!(over_the_wire(&sent, version).read(&node(2)).as_ref(), Ok(&meant));
        let bodies =
            bodies.iter().cloned().chain([Body::Refused(ResponseError::FencedLeaderEpoch)]);
        let responses =
            bodies.map(|body| Ok(Response { epoch: EPOCH, leader: Some(NodeId(3)), body }));
        for response in responses.chain([Err(ResponseError::InconsistentClusterId)]) {
            let written = A::write_response(response.clone(), &node(2));
            assert_eq!(A::read_response(over_the_wire(&written, version)), response);
        }
    }
}

#[test]
fn election_messages_survive_every_version() {
    let (me, leader, to) = (node(1), NodeId(1), NodeId(2));
    let answers = [true, false].map(|granted| Body::Vote { granted });
    check(vote_request(VOTE, to, &me), 0..=2, Request::Vote(VOTE), &answers);
    let pre_vote = Vote { pre_vote: true, ..VOTE };
    check(vote_request(pre_vote, to, &me), 2..=2, Request::Vote(pre_vote), &answers);

    let begin = Request::BeginEpoch { leader, epoch: EPOCH };
    check(begin_epoch_request(EPOCH, to, &me), 0..=1, begin, &[Body::Acknowledged]);
    let successors = vec![NodeId(3), NodeId(2)];
    let sent = end_epoch_request(EPOCH, &successors, &me);
    check(
        sent,
        0..=1,
        Request::EndEpoch { leader, epoch: EPOCH, successors },
        &[Body::Acknowledged],
    );
}

#[test]
fn fetches_survive_every_version() {
    let (replica, bytes) = (Some(NodeId(1)), Bytes::from_static(b"some bytes"));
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
    check(fetch_request(fetch, &node(1)), 15..=18, Request::Fetch(fetch), &answers);
    let fetch = Fetch { replica: None, high_watermark: Offset::NONE, ..fetch };
    check(fetch_request(fetch, &node(1)), 18..=18, Request::Fetch(fetch), &answers);

    let fetch = FetchSnapshot { replica, epoch: EPOCH, snapshot: END, position: 3, max_bytes: 10 };
    let chunk = Body::Chunk { snapshot: END, size: 99, position: 3, bytes };
    check(fetch_snapshot_request(fetch, &node(1)), 0..=1, Request::FetchSnapshot(fetch), &[chunk]);
}

#[test]
fn a_vote_for_another_voter_or_with_an_impossible_log_is_refused() {
    let read = |vote, to| vote_request(vote, NodeId(to), &node(1)).read(&node(2));
    assert_eq!(read(VOTE, 3), Err(ResponseError::InvalidVoterKey));
    assert_eq!(read(Vote { epoch: END.epoch, ..VOTE }, 2), Err(ResponseError::InvalidRequest));
}
