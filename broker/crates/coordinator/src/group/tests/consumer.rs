use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::*;

/// The epoch, and the partitions of all topics if the answer has an assignment.
type Step = Result<(i32, Option<Vec<i32>>), ResponseError>;

fn step(bench: &mut Bench, request: ConsumerGroupHeartbeatRequest) -> Step {
    let response = bench.beat(&request).map_err(|error| error.kind)?;
    let topics = response.assignment.map(|it| it.topic_partitions.into_iter());
    Ok((response.member_epoch, topics.map(|it| it.flat_map(|it| it.partitions).collect())))
}

fn given(epoch: i32, partitions: &[i32]) -> Step {
    Ok((epoch, Some(partitions.to_vec())))
}

/// Reports partitions of topic "a".
fn owning(member_id: &str, epoch: i32, partitions: &[i32]) -> ConsumerGroupHeartbeatRequest {
    let topic = TopicPartitions::default().with_topic_id(Uuid::from_u128(1));
    beat(member_id, epoch)
        .with_topic_partitions(Some(vec![topic.with_partitions(partitions.to_vec())]))
}

/// "x" has been told to give partitions 2 and 3 to "y".
fn start_handover(bench: &mut Bench) {
    assert_eq!(step(bench, first_beat("x")), given(1, &[0, 1, 2, 3]));
    assert_eq!(step(bench, first_beat("y")), given(2, &[]));
    assert_eq!(step(bench, beat("x", 1)), given(1, &[0, 1]));
}

#[test]
fn a_partition_moves_only_after_its_holder_lets_go() {
    let mut bench = Bench::new();
    start_handover(&mut bench);
    bench.restart();
    bench.assert_is("consumer Reconciling");
    assert_eq!(step(&mut bench, owning("x", 1, &[0, 1, 2])), Ok((1, None)));
    assert_eq!(step(&mut bench, beat("y", 2)), Ok((2, None)));
    assert_eq!(step(&mut bench, owning("x", 1, &[0, 1])), Ok((2, None)));
    assert_eq!(step(&mut bench, beat("y", 2)), given(2, &[2, 3]));
    bench.assert_is("consumer Stable");

    let written = bench.log.len();
    bench.create_topic("unrelated", 1);
    assert_eq!(step(&mut bench, beat("x", 2)), Ok((2, None)));
    assert_eq!(bench.log.len(), written, "a settled group writes nothing");
    assert_eq!(step(&mut bench, beat("x", -1)), Ok((-1, None)));
    bench.assert_is("consumer Assigning");
    assert_eq!(step(&mut bench, beat("y", 2)), given(3, &[0, 1, 2, 3]));
}

#[test]
fn a_member_may_miss_one_epoch_and_is_fenced_otherwise() {
    let mut bench = Bench::new();
    start_handover(&mut bench);
    step(&mut bench, owning("x", 1, &[0, 1])).unwrap();
    assert_eq!(step(&mut bench, owning("x", 1, &[0, 1])), given(2, &[0, 1]));
    assert_eq!(step(&mut bench, owning("x", 1, &[0, 1, 2])), Err(FencedMemberEpoch));
    assert_eq!(step(&mut bench, beat("x", 3)), Err(FencedMemberEpoch));
    assert_eq!(step(&mut bench, beat("z", 2)), Err(UnknownMemberId));
    assert_eq!(step(&mut bench, first_beat("x")), given(2, &[0, 1]));
}

#[test]
fn a_member_that_will_not_let_go_is_removed_at_its_rebalance_timeout() {
    let mut bench = Bench::new();
    start_handover(&mut bench);
    for _ in 0..REBALANCE.as_secs() {
        assert_eq!(step(&mut bench, beat("x", 1)), Ok((1, None)));
        assert_eq!(step(&mut bench, beat("y", 2)), Ok((2, None)));
        bench.wait(SECOND);
    }
    assert_eq!(step(&mut bench, beat("x", 1)), Err(UnknownMemberId));
    assert_eq!(step(&mut bench, beat("y", 2)), given(3, &[0, 1, 2, 3]));
    bench.wait(bench.config.consumer_session_timeout);
    bench.assert_is("consumer Empty");
}

#[test]
fn a_static_member_keeps_its_partitions_while_away() {
    let mut bench = Bench::new();
    let on_host =
        |request: ConsumerGroupHeartbeatRequest| request.with_instance_id(Some(text("host-1")));
    step(&mut bench, on_host(first_beat("old"))).unwrap();
    assert_eq!(step(&mut bench, on_host(first_beat("new"))), Err(UnreleasedInstanceId));
    assert_eq!(step(&mut bench, on_host(beat("old", -2))), Ok((-2, None)));
    bench.restart();
    assert_eq!(step(&mut bench, on_host(first_beat("new"))), given(1, &[0, 1, 2, 3]));
    assert_eq!(step(&mut bench, on_host(beat("old", 1))), Err(FencedInstanceId));
    assert_eq!(bench.leave("", Some("host-1")), None);
    bench.assert_is("consumer Empty");
}

#[test]
fn a_pattern_follows_topics_as_they_come_grow_and_go() {
    let mut bench = Bench::new();
    let by_pattern = first_beat("x")
        .with_subscribed_topic_names(None)
        .with_subscribed_topic_regex(Some(text("b|log-.*")));
    assert_eq!(step(&mut bench, by_pattern), given(1, &[0, 1]));
    bench.create_topic("log-eu", 1);
    assert_eq!(step(&mut bench, beat("x", 1)), given(2, &[0, 1, 0]));
    bench.topics.get_mut("log-eu").unwrap().partitions = 2;
    bench.restart();
    assert_eq!(step(&mut bench, beat("x", 2)), given(3, &[0, 1, 0, 1]));
    bench.topics.remove("b");
    bench.publish_topics();
    assert_eq!(step(&mut bench, beat("x", 3)), given(3, &[0, 1]));

    step(&mut bench, beat("x", -1)).unwrap();
    bench.decide(|shard, _| shard.delete(GROUP).unwrap());
    bench.compact();
    assert!(bench.log.is_empty());
}

#[test]
fn members_choose_the_assignor() {
    let mut bench = Bench::new();
    step(&mut bench, first_beat("x")).unwrap();
    assert_eq!(&*bench.shard.describe_consumer(GROUP).unwrap().assignor_name, "uniform");
    step(&mut bench, first_beat("w").with_server_assignor(Some(text("range")))).unwrap();
    let group = bench.shard.describe_consumer(GROUP).unwrap();
    assert_eq!(&*group.assignor_name, "range");
    assert_eq!(group.members[0].target_assignment.topic_partitions[0].partitions, [0, 1]);
}

#[test]
fn bad_heartbeats_are_refused_and_write_nothing() {
    let mut bench = Bench::with(|config| config.consumer_max_size = 1);
    let good = || first_beat("x");
    for (request, error) in [
        (good().with_group_id(GroupId(text(" "))), InvalidRequest),
        (first_beat(""), InvalidRequest),
        (first_beat(&"m".repeat(40_000)), InvalidRequest),
        (good().with_rebalance_timeout_ms(-1), InvalidRequest),
        (good().with_topic_partitions(None), InvalidRequest),
        (good().with_subscribed_topic_names(None), InvalidRequest),
        (beat("x", -2), InvalidRequest),
        (beat("x", -3), InvalidRequest),
        (good().with_server_assignor(Some(text("sticky"))), UnsupportedAssignor),
        (good().with_subscribed_topic_regex(Some(text("("))), InvalidRegularExpression),
        (beat("x", 1), GroupIdNotFound),
    ] {
        assert_eq!(step(&mut bench, request), Err(error));
    }
    assert!(bench.log.is_empty() && bench.shard.next_deadline().is_none());
    step(&mut bench, good()).unwrap();
    assert_eq!(step(&mut bench, first_beat("y")), Err(GroupMaxSizeReached));
}

#[test]
fn offsets_need_the_members_epoch() {
    let mut bench = Bench::new();
    start_handover(&mut bench);
    assert_eq!(bench.commit(commit_by("x", 1, 5)), Ok(()));
    assert_eq!(bench.commit(commit_by("y", 1, 6)), Err(StaleMemberEpoch));
    assert_eq!(
        bench.commit(Commit { version: 8, ..commit_by("x", 1, 6) }),
        Err(UnsupportedVersion)
    );
    assert_eq!(bench.commit(commit("a", 6)), Err(UnknownMemberId));
    assert_eq!(bench.shard.fetch_offsets(GROUP, Some(("y", 1)), None, true), Err(StaleMemberEpoch));
    assert_eq!(bench.committed("a"), Some(5));
}

#[test]
fn an_empty_group_changes_protocol_and_keeps_its_offsets() {
    let disabled = MigrationPolicy::parse("disabled").unwrap();
    let mut bench = Bench::with(|config| config.migration_policy = disabled);
    bench.commit(commit("a", 5)).unwrap();
    for _ in 0..2 {
        step(&mut bench, first_beat("x")).unwrap();
        bench.restart();
        bench.assert_is("consumer Stable");
        step(&mut bench, beat("x", -1)).unwrap();
        let member = bench.start_alone(&join_request(""));
        assert_eq!(step(&mut bench, first_beat("x")), Err(GroupIdNotFound));
        bench.restart();
        bench.assert_is("classic Stable");
        bench.leave(&member.member_id, None);
        bench.compact();
        assert_eq!(bench.committed("a"), Some(5));
    }
}

#[test]
fn a_running_group_is_upgraded_and_downgraded() {
    let mut bench = Bench::new();
    let old = bench.start_alone(&join_request(""));
    assert_eq!(step(&mut bench, first_beat("x")), given(2, &[]));
    bench.restart();
    assert_eq!(bench.commit(Commit { version: 2, ..commit_by(&old.member_id, 1, 5) }), Ok(()));
    assert_eq!(bench.heartbeat(&old), Err(RebalanceInProgress));
    let ticket = bench.join(&old.member_id);
    let old = bench.joined(ticket);
    let ticket = bench.sync(&old, &[]);
    assert_eq!(bench.synced(ticket), Ok(assignment(&[0, 1])));
    assert_eq!(step(&mut bench, beat("x", 2)), given(2, &[2, 3]));
    assert_eq!(bench.heartbeat(&old), Ok(()));

    step(&mut bench, beat("x", -1)).unwrap();
    bench.assert_is("classic PreparingRebalance");
    bench.restart();
    bench.assert_is("classic PreparingRebalance");
    assert_eq!(bench.heartbeat(&old), Err(RebalanceInProgress));
    assert_eq!(bench.commit(commit_by(&old.member_id, 2, 6)), Ok(()), "its last commit is taken");
    let ticket = bench.join(&old.member_id);
    assert_eq!(bench.joined(ticket).leader, old.member_id);
}

#[test]
fn a_group_of_other_clients_is_not_upgraded() {
    let mut bench = Bench::new();
    let worker = bench.start_alone(&join_request("").with_protocol_type(text("connect")));
    assert_eq!(step(&mut bench, first_beat("x")), Err(GroupIdNotFound));
    assert_eq!(bench.heartbeat(&worker), Ok(()));
}

#[test]
fn a_classic_member_that_was_thrown_out_is_told_so() {
    let mut bench = Bench::new();
    let old = bench.start_alone(&join_request(""));
    step(&mut bench, first_beat("x")).unwrap();
    bench.wait(SESSION);
    let ticket = bench.join(&old.member_id);
    assert_eq!(error_of(bench.joined(ticket).error_code), Some(UnknownMemberId));
    let ticket = bench.join_at(&join_request(""), 9);
    let new_id = bench.joined(ticket).member_id;
    let ticket = bench.join(&new_id);
    assert_eq!(bench.joined(ticket).error_code, 0);
}

#[test]
fn an_upgrade_waits_for_a_cooperative_member_that_has_yet_to_let_go() {
    let mut bench = Bench::new();
    let owning = |partitions: &[i32], member_id: &str| {
        let owned = vec![("a".to_owned(), partitions.to_vec())];
        join_request(member_id).with_protocols(vec![protocol("range", &["a"], &owned)])
    };
    let ticket = bench.join_at(&owning(&[0, 1, 2, 3], ""), 3);
    let old = bench.joined(ticket);
    bench.sync(&old, &[(&old.member_id, assignment(&[0, 1]))]);
    assert_eq!(step(&mut bench, first_beat("x")), given(2, &[]));
    bench.join_at(&owning(&[0, 1], &old.member_id), 3);
    assert_eq!(step(&mut bench, beat("x", 2)), given(2, &[2, 3]));
}

#[test]
fn an_earlier_epoch_commits_only_for_partitions_held_ever_since() {
    let mut bench = Bench::new();
    start_handover(&mut bench);
    step(&mut bench, owning("x", 1, &[0, 1])).unwrap();
    step(&mut bench, beat("y", -1)).unwrap();
    assert_eq!(step(&mut bench, beat("x", 2)), given(3, &[0, 1, 2, 3]));
    bench.restart();
    for (epoch, partition, accepted) in [(1, 0, true), (1, 2, false), (3, 2, true), (4, 0, false)] {
        let mut commit = commit_by("x", epoch, 5);
        commit.offsets[0].partition.partition = partition;
        assert_eq!(bench.commit(commit).err(), (!accepted).then_some(StaleMemberEpoch));
    }
}
