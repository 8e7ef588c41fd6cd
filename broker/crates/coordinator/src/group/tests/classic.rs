use kafka_protocol::ResponseError::*;

use super::*;

fn static_join(member_id: &str, instance: &str) -> JoinGroupRequest {
    join_request(member_id).with_group_instance_id(Some(text(instance)))
}

/// A stable group of a leader with partitions 0 and 1, and a follower with 2 and 3.
fn start_pair(bench: &mut Bench, second: &JoinGroupRequest) -> [JoinGroupResponse; 2] {
    let first = bench.start_alone(&join_request(""));
    let tickets = [bench.join_at(second, 3), bench.join(&first.member_id)];
    let [follower, leader] = tickets.map(|ticket| bench.joined(ticket));
    let shares =
        [(&*leader.member_id, assignment(&[0, 1])), (&follower.member_id, assignment(&[2, 3]))];
    for ticket in [bench.sync(&follower, &[]), bench.sync(&leader, &shares)] {
        bench.synced(ticket).unwrap();
    }
    [leader, follower]
}

fn refusal(bench: &mut Bench, request: &JoinGroupRequest) -> Option<ResponseError> {
    let ticket = bench.join_at(request, 9);
    error_of(bench.joined(ticket).error_code)
}

#[test]
fn a_second_member_takes_the_group_through_a_rebalance() {
    let mut bench = Bench::new();
    let first = bench.start_alone(&join_request(""));
    let second = bench.join("");
    bench.assert_is("classic PreparingRebalance");
    assert_eq!(bench.heartbeat(&first), Err(RebalanceInProgress));
    assert_eq!(bench.commit(commit_by(&first.member_id, 1, 7)), Ok(()), "a last commit is taken");

    let rejoin = bench.join(&first.member_id);
    let (leader, follower) = (bench.joined(rejoin), bench.joined(second));
    assert_eq!((leader.generation_id, leader.members.len(), follower.members.len()), (2, 2, 0));
    assert_eq!(follower.leader, first.member_id);
    assert_eq!(bench.commit(commit_by(&first.member_id, 2, 8)), Err(RebalanceInProgress));

    let waiting = bench.sync(&follower, &[]);
    assert!(bench.replies.is_empty());
    let assigning = bench.sync(&leader, &[(&follower.member_id, assignment(&[2]))]);
    assert_eq!(bench.synced(waiting), Ok(assignment(&[2])));
    assert_eq!(bench.synced(assigning), Ok(Bytes::new()));
    bench.assert_is("classic Stable");
    assert_eq!(bench.heartbeat(&first), Err(IllegalGeneration));
    assert_eq!(bench.commit(commit_by(&first.member_id, 1, 9)), Err(IllegalGeneration));
    assert_eq!(bench.commit(commit("a", 9)), Err(UnknownMemberId));
    assert_eq!(bench.committed("a"), Some(7));
}

#[test]
fn a_rebalance_waits_for_an_id_that_was_handed_out_until_its_session_ends() {
    let mut bench = Bench::new();
    let tickets = [(); 2].map(|()| bench.join_at(&join_request(""), 4));
    let [first, second] = tickets.map(|ticket| bench.joined(ticket));
    assert_eq!(error_of(first.error_code), Some(MemberIdRequired));
    assert!(first.member_id.starts_with("app-"));
    let ticket = bench.join(&first.member_id);
    bench.wait(SESSION - SECOND);
    assert!(bench.replies.is_empty());
    bench.wait(SECOND);
    assert_eq!(bench.joined(ticket).members.len(), 1);
    assert_eq!(refusal(&mut bench, &join_request(&second.member_id)), Some(UnknownMemberId));
}

#[test]
fn the_first_rebalance_lingers_while_members_keep_coming() {
    let mut bench = Bench::with(|config| config.initial_rebalance_delay = 3 * SECOND);
    let first = bench.join("");
    bench.wait(2 * SECOND);
    bench.join("");
    bench.wait(3 * SECOND);
    assert!(bench.replies.is_empty());
    bench.wait(SECOND);
    assert_eq!(bench.joined(first).members.len(), 2);
}

#[test]
fn a_silent_member_is_removed_and_the_last_leaves_an_empty_group() {
    let mut bench = Bench::new();
    let [leader, follower] = start_pair(&mut bench, &join_request(""));
    bench.wait(SESSION - SECOND);
    assert_eq!(bench.heartbeat(&follower), Ok(()));
    bench.wait(SECOND);
    assert_eq!(bench.heartbeat(&leader), Err(UnknownMemberId));
    assert_eq!(bench.heartbeat(&follower), Err(RebalanceInProgress));
    assert_eq!(bench.leave(&follower.member_id, None), None);
    bench.restart();
    bench.assert_is("classic Empty");
    assert_eq!(bench.start_alone(&join_request("")).generation_id, 4);
}

#[test]
fn a_member_that_heartbeats_but_does_not_rejoin_is_dropped_at_the_rebalance_timeout() {
    let mut bench = Bench::new();
    let [leader, follower] = start_pair(&mut bench, &join_request(""));
    let rejoin = bench.join(&leader.member_id);
    for _ in 0..REBALANCE.as_secs() {
        assert_eq!(bench.heartbeat(&follower), Err(RebalanceInProgress));
        bench.wait(SECOND);
    }
    assert_eq!(bench.joined(rejoin).members.len(), 1, "the parked leader outlives its session");
    assert_eq!(bench.heartbeat(&follower), Err(UnknownMemberId));
}

#[test]
fn a_leader_that_never_assigns_is_dropped_and_its_followers_are_told() {
    let mut bench = Bench::new();
    let [leader, follower] = start_pair(&mut bench, &join_request(""));
    let tickets = [bench.join(&leader.member_id), bench.join(&follower.member_id)];
    let [leader, follower] = tickets.map(|ticket| bench.joined(ticket));
    let waiting = bench.sync(&follower, &[]);
    for _ in 0..REBALANCE.as_secs() {
        assert_eq!(bench.heartbeat(&leader), Ok(()));
        bench.wait(SECOND);
    }
    assert_eq!(bench.synced(waiting), Err(RebalanceInProgress));
    assert_eq!(bench.heartbeat(&leader), Err(UnknownMemberId));
}

#[test]
fn only_a_follower_with_news_causes_a_rebalance() {
    let mut bench = Bench::new();
    let [leader, follower] = start_pair(&mut bench, &join_request(""));
    let repeat = bench.join(&follower.member_id);
    assert_eq!(bench.joined(repeat), follower);
    assert_eq!(bench.heartbeat(&leader), Ok(()));

    // The member joins again, as a cooperative one does after giving up a partition.
    let owning = vec![protocol("range", &["a"], &vec![("a".to_owned(), vec![2])])];
    let request = join_request(&follower.member_id).with_protocols(owning);
    let first_try = bench.join_at(&request, 9);
    assert_eq!(bench.heartbeat(&leader), Err(RebalanceInProgress));
    bench.join_at(&request, 9);
    assert_eq!(error_of(bench.joined(first_try).error_code), Some(RebalanceInProgress));
}

#[test]
fn members_vote_among_the_protocols_that_all_support() {
    let mut bench = Bench::with(|config| config.initial_rebalance_delay = SECOND);
    let offering = |names: &[&str]| {
        let protocols = names.iter().map(|name| protocol(name, &["a"], &Vec::new()));
        join_request("").with_protocols(protocols.collect())
    };
    let ballots: [&[&str]; 3] = [&["x", "y", "z"], &["x", "z", "y"], &["z", "y"]];
    let tickets = ballots.map(|names| bench.join_at(&offering(names), 3));
    bench.wait(2 * SECOND);
    assert_eq!(bench.joined(tickets[0]).protocol_name.as_deref(), Some("z"));
    assert_eq!(refusal(&mut bench, &offering(&["x"])), Some(InconsistentGroupProtocol));
    let worker = offering(&["z"]).with_protocol_type(text("connect"));
    assert_eq!(refusal(&mut bench, &worker), Some(InconsistentGroupProtocol));
}

#[test]
fn bad_joins_are_refused_and_leave_no_group() {
    let mut bench = Bench::new();
    let good = || join_request("");
    for (request, error) in [
        (good().with_group_id(GroupId(text(""))), InvalidGroupId),
        (good().with_group_id(GroupId(text("g".repeat(40_000)))), InvalidGroupId),
        (good().with_session_timeout_ms(5_999), InvalidSessionTimeout),
        (good().with_session_timeout_ms(i32::MAX), InvalidSessionTimeout),
        (good().with_protocols(Vec::new()), InconsistentGroupProtocol),
        (static_join("", &"i".repeat(40_000)), InvalidRequest),
        (join_request("stranger"), UnknownMemberId),
    ] {
        assert_eq!(refusal(&mut bench, &request), Some(error));
    }
    assert_eq!(bench.listed(), None);
    assert_eq!(bench.shard.next_deadline(), None, "a shard without groups never wakes");
}

#[test]
fn a_group_keeps_to_its_size_limit_and_shrinks_to_a_lowered_one() {
    let mut bench = Bench::with(|config| config.classic_max_size = 2);
    let [leader, follower] = start_pair(&mut bench, &join_request(""));
    assert_eq!(refusal(&mut bench, &join_request("")), Some(GroupMaxSizeReached));
    bench.assert_is("classic Stable");

    Arc::make_mut(&mut bench.config).classic_max_size = 1;
    bench.restart();
    let rejoin = bench.join(&leader.member_id);
    assert_eq!(refusal(&mut bench, &join_request(&follower.member_id)), Some(GroupMaxSizeReached));
    assert_eq!(bench.joined(rejoin).members.len(), 1);
}

#[test]
fn a_restarted_static_member_gets_its_partitions_back_without_a_rebalance() {
    let mut bench = Bench::new();
    let [leader, old] = start_pair(&mut bench, &static_join("", "host-1"));
    let ticket = bench.join_at(&static_join("", "host-1"), 9);
    let new = bench.joined(ticket);
    bench.restart();
    let ticket = bench.sync(&new, &[]);
    assert_eq!(bench.synced(ticket), Ok(assignment(&[2, 3])));
    assert_eq!(bench.heartbeat(&leader), Ok(()));
    assert_eq!(refusal(&mut bench, &static_join(&old.member_id, "host-1")), Some(FencedInstanceId));

    assert_eq!(bench.leave("", Some("host-2")), Some(UnknownMemberId));
    assert_eq!(bench.leave("", Some("host-1")), None);
    assert_eq!(bench.heartbeat(&leader), Err(RebalanceInProgress));
}

#[test]
fn a_restarted_static_leader_is_kept_from_assigning() {
    let mut bench = Bench::new();
    bench.start_alone(&static_join("", "host-1"));
    let ticket = bench.join_at(&static_join("", "host-1"), 9);
    let modern = bench.joined(ticket);
    assert!(modern.skip_assignment && modern.leader == modern.member_id);
    let ticket = bench.join_at(&static_join("", "host-1"), 8);
    let older = bench.joined(ticket);
    assert!(!older.skip_assignment && older.leader != older.member_id && older.members.is_empty());
    assert_eq!(older.generation_id, 1);
}

#[test]
fn a_static_member_that_comes_back_with_other_topics_causes_a_rebalance() {
    let mut bench = Bench::new();
    bench.start_alone(&static_join("", "host-1"));
    let other_topics = vec![protocol("range", &["b"], &Vec::new())];
    let ticket = bench.join_at(&static_join("", "host-1").with_protocols(other_topics), 9);
    assert_eq!(bench.joined(ticket).generation_id, 2);
}

#[test]
fn a_stable_group_carries_on_after_a_restart() {
    let mut bench = Bench::new();
    let [leader, follower] = start_pair(&mut bench, &join_request(""));
    let before = bench.shard.describe_classic(GROUP).unwrap();
    bench.compact();
    bench.restart();
    assert_eq!(bench.shard.describe_classic(GROUP).unwrap(), before);
    assert_eq!((bench.heartbeat(&leader), bench.heartbeat(&follower)), (Ok(()), Ok(())));
    bench.wait(SESSION);
    bench.assert_is("classic Empty");
}

#[test]
fn listing_filters_by_state_and_type_in_any_case() {
    let mut bench = Bench::new();
    bench.start_alone(&join_request(""));
    let count = |state: &str, kind: &str| {
        let request = ListGroupsRequest::default()
            .with_states_filter(vec![text(state)])
            .with_types_filter(vec![text(kind)]);
        bench.shard.list(&request).len()
    };
    assert_eq!(
        [count("STABLE", "Classic"), count("Empty", "classic"), count("Stable", "share")],
        [1, 0, 0]
    );
}
