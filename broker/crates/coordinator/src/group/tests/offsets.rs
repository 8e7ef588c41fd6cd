use ferry_wire::{ProducerEpoch, Timestamp};
use kafka_protocol::ResponseError::*;

use super::*;
use crate::Transaction;

const DAY: Duration = Duration::from_hours(24);
const PRODUCER: ProducerId = ProducerId(7);

fn transactional(commit: Commit) -> Commit {
    Commit {
        transaction: Some(Transaction { producer: PRODUCER, epoch: ProducerEpoch(0) }),
        ..commit
    }
}

fn is_unstable(bench: &Bench) -> bool {
    let wanted = vec![TopicPartition::new("a", 0)];
    bench.shard.fetch_offsets(GROUP, None, Some(wanted), true).unwrap()[0].unstable
}

fn mirror(bench: &mut Bench, topic: &str, offset: i64, mirror_started: Timestamp) -> SyncOutcome {
    let source = MirroredOffset {
        partition: TopicPartition::new(topic, 0),
        offset: Offset(offset),
        leader_epoch: LeaderEpoch(3),
        metadata: "note".to_owned(),
        mirror_started,
    };
    bench.decide(|shard, now| shard.sync_offsets(GROUP, vec![source], now).unwrap())[0]
}

/// Lets time pass while a member heartbeats.
fn keep_running(bench: &mut Bench, member: &JoinGroupResponse, days: u32) {
    for _ in 0..days * 72 {
        bench.heartbeat(member).unwrap();
        bench.wait(DAY / 72);
    }
}

#[test]
fn a_commit_is_fetched_whole_after_a_restart() {
    let mut bench = Bench::new();
    bench.commit(commit("a", 5)).unwrap();
    bench.restart();
    let all = bench.shard.fetch_offsets(GROUP, None, None, false).unwrap();
    assert_eq!(
        all,
        [FetchedOffset { committed: commit("a", 5).offsets.remove(0), unstable: false }]
    );
    assert_eq!(bench.committed("b"), None);
    bench.assert_is("classic Empty");
}

#[test]
fn bad_commits_store_nothing() {
    let mut bench = Bench::new();
    let mut wordy = commit("a", 1);
    wordy.offsets[0].metadata = "m".repeat(4097);
    let mut beyond = commit("a", 1);
    beyond.offsets[0].partition.partition = 4;
    assert_eq!(bench.commit(wordy), Err(OffsetMetadataTooLarge));
    assert_eq!(bench.commit(beyond), Err(UnknownTopicOrPartition));
    assert_eq!(bench.commit(commit("missing", 1)), Err(UnknownTopicOrPartition));
    assert_eq!(bench.commit(commit_by("m", 1, 1)), Err(GroupIdNotFound));
    assert_eq!(bench.commit(Commit { version: 8, ..commit_by("m", 1, 1) }), Err(IllegalGeneration));
    let endless = Commit { group_id: "g".repeat(40_000), ..commit("a", 1) };
    assert_eq!(bench.commit(endless), Err(InvalidGroupId));
    assert!(bench.log.is_empty());
}

#[test]
fn records_of_older_kafkas_are_read_and_unknown_types_skipped() {
    let mut bench = Bench::new();
    let key =
        |kind: i16, topic| Writer::new(false).put(&kind).string(GROUP).string(topic).put(&0).take();
    let v0 = Writer::new(false).put(&0i16).put(&11i64).string("").put(&1i64).take();
    let v3 = Writer::new(false).put(&3i16).put(&12i64).put(&4i32).string("").put(&1i64).take();
    for record in [Record::new(key(0, "a"), v0), Record::new(key(1, "b"), v3)] {
        bench.shard.replay(&record, None).unwrap();
    }
    let junk = Bytes::from_static(b"\x00\x63");
    bench.shard.replay(&Record::new(key(17, "a"), junk.clone()), None).unwrap();
    assert!(bench.shard.replay(&Record::new(key(1, "a"), junk), None).is_err());
    assert_eq!((bench.committed("a"), bench.committed("b")), (Some(11), Some(12)));
}

#[test]
fn transactional_offsets_count_only_once_committed() {
    let mut bench = Bench::new();
    bench.commit(commit("a", 1)).unwrap();
    for (offset, committed, expected) in [(2, false, 1), (3, true, 3)] {
        bench.commit(transactional(commit("a", offset))).unwrap();
        bench.restart();
        assert_eq!((bench.committed("a"), is_unstable(&bench)), (Some(1), true));
        bench.end_transaction(PRODUCER, committed);
        assert_eq!((bench.committed("a"), is_unstable(&bench)), (Some(expected), false));
    }
}

#[test]
fn a_plain_commit_beats_an_earlier_one_whose_transaction_ends_later() {
    let mut bench = Bench::new();
    bench.commit(transactional(commit("a", 1))).unwrap();
    bench.commit(commit("a", 2)).unwrap();
    bench.end_transaction(PRODUCER, true);
    assert_eq!(bench.committed("a"), Some(2));
}

#[test]
fn a_transaction_is_fenced_by_generation_only_if_it_names_one() {
    let mut bench = Bench::new();
    let member = bench.start_alone(&join_request("")).member_id;
    assert_eq!(bench.commit(transactional(commit_by(&member, 0, 1))), Err(IllegalGeneration));
    assert_eq!(bench.commit(transactional(commit_by("zombie", 1, 1))), Err(UnknownMemberId));
    assert_eq!(bench.commit(transactional(commit_by(&member, 1, 1))), Ok(()));
    assert_eq!(bench.commit(transactional(commit("a", 1))), Ok(()));
}

#[test]
fn offsets_expire_once_out_of_use_for_the_retention_time() {
    let mut bench = Bench::new();
    bench.commit(commit("a", 1)).unwrap();
    bench.commit(commit("b", 1)).unwrap();
    let member = bench.start_alone(&join_request("").with_session_timeout_ms(1_800_000));
    keep_running(&mut bench, &member, 8);
    assert_eq!((bench.committed("a"), bench.committed("b")), (Some(1), None));

    bench.leave(&member.member_id, None);
    bench.wait(6 * DAY);
    bench.restart();
    bench.commit(commit("b", 2)).unwrap();
    assert_eq!(bench.committed("a"), Some(1), "the clock starts when the group empties");
    bench.wait(2 * DAY);
    assert_eq!((bench.committed("a"), bench.committed("b")), (None, Some(2)));
    bench.wait(6 * DAY);
    assert_eq!(bench.listed(), None);
    bench.compact();
    assert!(bench.log.is_empty());
}

#[test]
fn an_old_clients_own_retention_holds_and_an_open_transaction_delays_it() {
    let mut bench = Bench::new();
    bench.commit(Commit { retention: Some(DAY), ..commit("a", 1) }).unwrap();
    bench.commit(transactional(commit("a", 2))).unwrap();
    bench.wait(2 * DAY);
    assert_eq!(bench.committed("a"), Some(1));
    bench.end_transaction(PRODUCER, false);
    bench.wait(DAY);
    assert_eq!(bench.committed("a"), None);
}

#[test]
fn a_deleted_topic_takes_its_offsets_along() {
    let mut bench = Bench::new();
    bench.commit(commit("a", 1)).unwrap();
    bench.commit(transactional(commit("a", 2))).unwrap();
    bench.commit(commit("b", 3)).unwrap();
    bench.topics.remove("a");
    bench.publish_topics();
    bench.end_transaction(PRODUCER, true);
    bench.restart();
    assert_eq!((bench.committed("a"), bench.committed("b")), (None, Some(3)));
}

#[test]
fn an_offset_never_applies_to_a_later_topic_of_the_same_name() {
    let mut bench = Bench::new();
    bench.commit(commit("a", 1)).unwrap();
    // The topic is replaced while the shard is not loaded.
    bench.topics.insert("a", TopicInfo { id: TopicId(Uuid::max()), partitions: 1 });
    bench.restart();
    assert_eq!(bench.committed("a"), None);
    assert_eq!(bench.shard.fetch_offsets(GROUP, None, None, false), Ok(Vec::new()));
}

#[test]
fn offsets_outlive_metadata_that_lags() {
    let mut bench = Bench::new();
    bench.commit(commit("a", 1)).unwrap();
    let late = bench.topics.remove("a").unwrap();
    bench.restart();
    bench.create_topic("c", 1);
    bench.topics.insert("a", late);
    bench.publish_topics();
    assert_eq!(bench.committed("a"), Some(1));
}

#[test]
fn only_offsets_and_groups_out_of_use_can_be_deleted() {
    let mut bench = Bench::new();
    let partitions = ["a", "b", "missing"].map(|topic| TopicPartition::new(topic, 0));
    let delete_offsets =
        |bench: &mut Bench| bench.decide(|it, _| it.delete_offsets(GROUP, &partitions).into());
    let delete = |bench: &mut Bench| bench.decide(|shard, _| shard.delete(GROUP).into());
    assert_eq!(delete_offsets(&mut bench), Err(GroupIdNotFound));
    assert_eq!(delete(&mut bench), Err(GroupIdNotFound));
    bench.commit(commit("a", 1)).unwrap();
    bench.commit(commit("b", 1)).unwrap();
    let member = bench.start_alone(&join_request(""));
    let expected = vec![Err(GroupSubscribedToTopic), Ok(()), Err(UnknownTopicOrPartition)];
    assert_eq!(delete_offsets(&mut bench), Ok(expected));
    assert_eq!((bench.committed("a"), bench.committed("b")), (Some(1), None));
    assert_eq!(delete(&mut bench), Err(NonEmptyGroup));
    bench.leave(&member.member_id, None);
    assert_eq!(delete(&mut bench), Ok(()));
    bench.restart();
    assert_eq!((bench.listed(), bench.committed("a")), (None, None));
}

#[test]
fn a_mirror_follows_its_source_and_writes_only_changes() {
    let mut bench = Bench::new();
    let started = bench.now.wall;
    assert_eq!(mirror(&mut bench, "a", 5, started), SyncOutcome::Stored);
    bench.restart();
    assert_eq!(mirror(&mut bench, "a", 5, started), SyncOutcome::Unchanged);
    assert_eq!(mirror(&mut bench, "missing", 5, started), SyncOutcome::UnknownPartition);
    assert_eq!(bench.log.len(), 1);
    assert_eq!(mirror(&mut bench, "a", 2, started), SyncOutcome::Stored, "a rewind is copied too");
    assert_eq!(bench.committed("a"), Some(2));
}

#[test]
fn a_mirror_never_overwrites_what_was_done_here_since_it_started() {
    let mut bench = Bench::new();
    let started = bench.now.wall;
    mirror(&mut bench, "a", 5, started);
    let member = bench.start_alone(&join_request(""));
    assert_eq!(mirror(&mut bench, "a", 6, started), SyncOutcome::GroupHasMembers);
    bench.commit(commit_by(&member.member_id, 1, 9)).unwrap();
    bench.leave(&member.member_id, None);
    bench.compact();
    bench.restart();
    assert_eq!(mirror(&mut bench, "a", 6, started), SyncOutcome::KeptLocalCommit(Offset(9)));
    assert_eq!(mirror(&mut bench, "b", 6, started), SyncOutcome::Stored);

    bench.wait(SECOND);
    let restarted = bench.now.wall;
    assert_eq!(mirror(&mut bench, "a", 6, restarted), SyncOutcome::Stored);
    bench.commit(transactional(commit("a", 10))).unwrap();
    assert_eq!(mirror(&mut bench, "a", 7, restarted), SyncOutcome::KeptLocalCommit(Offset(10)));

    bench.wait(SECOND);
    let failed_back = bench.now.wall;
    assert_eq!(mirror(&mut bench, "a", 90, failed_back), SyncOutcome::Stored);
}

#[test]
fn a_mirrored_offset_lasts_as_long_as_a_commit_made_at_the_last_sync() {
    for restart in [false, true] {
        let mut bench = Bench::new();
        let started = bench.now.wall;
        mirror(&mut bench, "a", 5, started);
        bench.wait(6 * DAY);
        assert_eq!(mirror(&mut bench, "a", 5, started), SyncOutcome::Unchanged);
        if restart {
            bench.restart();
        }
        bench.wait(7 * DAY - SECOND);
        assert_eq!(bench.committed("a"), Some(5));
        bench.wait(DAY);
        assert_eq!(bench.committed("a"), None);
    }
}
