use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::leave_group_request::MemberIdentity;

use super::*;

#[tokio::test]
async fn find_coordinator_at_every_version() {
    let few =
        [("offsets.topic.num.partitions", "2"), ("transaction.state.log.num.partitions", "2")];
    let node = TestNode::with(&few).await;
    for version in node.versions::<FindCoordinatorRequest>().await {
        for key_type in 0..if version == 0 { 1 } else { 3 } {
            let request = FindCoordinatorRequest::default().with_key_type(key_type);
            let (code, host, port) = if version < 4 {
                let found = node.send(&request.with_key(text("k")), version).await;
                (found.error_code, found.host, found.port)
            } else {
                let request = request.with_coordinator_keys(vec![text("j"), text("k")]);
                let found = node.send(&request, version).await.coordinators.remove(1);
                assert_eq!(&*found.key, "k");
                (found.error_code, found.host, found.port)
            };
            let expected = match key_type {
                2 => (Some(InvalidRequest), ":-1"),
                _ => (None, &*node.address),
            };
            assert_eq!((error_of(code), &*format!("{host}:{port}")), expected, "v{version}");
        }
    }
}

#[tokio::test]
async fn join_at_every_version() {
    let node = start(&[]).await;
    for version in node.versions::<JoinGroupRequest>().await {
        let request = join_request(&format!("v{version}"));
        let refused = node.send(&request.clone().with_session_timeout_ms(1), version).await;
        assert_eq!(error_of(refused.error_code), Some(InvalidSessionTimeout));
        assert_eq!(refused.protocol_name.as_deref(), (version < 7).then_some(""));

        let mut joined = node.send(&request, version).await;
        if version >= 4 {
            assert_eq!(error_of(joined.error_code), Some(MemberIdRequired));
            joined = node.send(&request.with_member_id(joined.member_id), version).await;
        }
        assert_eq!((joined.error_code, joined.generation_id), (0, 1), "v{version}");
        assert_eq!(joined.protocol_name.as_deref(), Some("range"));
        assert_eq!(joined.leader, joined.member_id);
        assert_eq!(joined.members[0].metadata, SUBSCRIPTION);
    }
}

#[tokio::test]
async fn a_static_leader_comes_back_at_every_version() {
    let node = start(&[]).await;
    let request = join_request("g").with_group_instance_id(Some(text("host-1")));
    let first = node.send(&request, 5).await;
    node.send(&sync_request("g", &first), 3).await;
    for version in node.versions::<JoinGroupRequest>().await.filter(|version| *version >= 5) {
        let joined = node.send(&request, version).await;
        assert_eq!((joined.error_code, joined.generation_id), (0, 1));
        assert_eq!(joined.skip_assignment, version >= 9);
    }
}

#[tokio::test]
async fn sync_at_every_version() {
    let node = start(&[]).await;
    for version in node.versions::<SyncGroupRequest>().await {
        let group = format!("v{version}");
        let request = sync_request(&group, &node.send(&join_request(&group), 3).await);
        let stale = node.send(&request.clone().with_generation_id(0), version).await;
        assert_eq!(error_of(stale.error_code), Some(IllegalGeneration));
        let synced = node.send(&request, version).await;
        assert_eq!((synced.error_code, &synced.assignment[..]), (0, ASSIGNMENT));
        assert_eq!(synced.protocol_name.as_deref(), (version >= 5).then_some("range"));
    }
}

#[tokio::test]
async fn heartbeat_at_every_version_after_a_restart() {
    let node = start(&[]).await;
    let joined = start_classic(&node, "g").await;
    let node = node.restart().await;
    loaded(&node).await;
    for version in node.versions::<HeartbeatRequest>().await {
        assert_eq!(node.send(&heartbeat_request("g", &joined), version).await.error_code, 0);
        let lost = node.send(&heartbeat_request("other", &joined), version).await;
        assert_eq!(error_of(lost.error_code), Some(UnknownMemberId));
    }
}

#[tokio::test]
async fn leave_at_every_version() {
    let node = start(&[]).await;
    for version in node.versions::<LeaveGroupRequest>().await {
        let member_id = start_classic(&node, "g").await.member_id;
        let request = LeaveGroupRequest::default().with_group_id(id("g"));
        let request = match version {
            ..3 => request.with_member_id(member_id),
            _ => request.with_members(vec![MemberIdentity::default().with_member_id(member_id)]),
        };
        for expected in [None, Some(UnknownMemberId)] {
            let left = node.send(&request, version).await;
            let code = if version < 3 { left.error_code } else { left.members[0].error_code };
            assert_eq!(error_of(code), expected, "v{version}");
        }
    }
}

#[tokio::test]
async fn a_parked_join_is_answered_when_the_other_member_comes_back() {
    let node = start(&[]).await;
    let first = start_classic(&node, "g").await;
    let (other, request) = (Client::connect(&node.address).await, join_request("g"));
    let rejoin = async {
        eventually("the rebalance starts", async || {
            let code = node.send(&heartbeat_request("g", &first), 4).await.error_code;
            (error_of(code) == Some(RebalanceInProgress)).then_some(())
        })
        .await;
        node.send(&join_request("g").with_member_id(first.member_id.clone()), 3).await
    };
    let (follower, leader) = tokio::join!(other.send(&request, 3), rejoin);
    assert_eq!((follower.generation_id, leader.generation_id, leader.members.len()), (2, 2, 2));
    let requests = [&follower, &leader].map(|joined| sync_request("g", joined));
    let (synced, _) = tokio::join!(other.send(&requests[0], 3), node.send(&requests[1], 3));
    assert_eq!(synced.assignment, ASSIGNMENT);
}

#[tokio::test]
async fn a_shard_that_gets_no_requests_still_keeps_time() {
    let node = start(&[("group.initial.rebalance.delay.ms", "50")]).await;
    assert_eq!(node.send(&join_request("g"), 3).await.generation_id, 1);
}

#[tokio::test]
async fn consumer_heartbeat_at_every_version() {
    let node = start(&[("group.consumer.heartbeat.interval.ms", "1234")]).await;
    let topic_id = node.topic_id(TOPIC).await;
    for version in node.versions::<ConsumerGroupHeartbeatRequest>().await {
        let request = consumer_join_request("g", if version == 0 { "" } else { "mine" });
        let joined = node.send(&request, version).await;
        assert_eq!((joined.error_code, joined.heartbeat_interval_ms), (0, 1234));
        let assigned = &joined.assignment.unwrap().topic_partitions[0];
        assert_eq!((assigned.topic_id, &assigned.partitions[..]), (topic_id, &[0, 1][..]));

        let leave = request.with_member_id(joined.member_id.unwrap()).with_member_epoch(-1);
        assert_eq!(node.send(&leave, version).await.member_epoch, -1);
        let again = node.send(&leave, version).await;
        assert_eq!(error_of(again.error_code), Some(UnknownMemberId));
        assert!(again.error_message.unwrap().contains("is not in group g"));
    }
}

#[tokio::test]
async fn a_pattern_picks_up_a_new_topic_after_a_restart() {
    let node = start(&[("group.consumer.session.timeout.ms", "600000")]).await;
    let request = consumer_join_request("g", "m").with_subscribed_topic_regex(Some(text("log-.*")));
    let request = request
        .with_member_epoch(node.send(&consumer_join_request("g", "m"), 1).await.member_epoch);
    let request = request.clone().with_member_epoch(node.send(&request, 1).await.member_epoch);
    let node = node.restart().await;
    loaded(&node).await;
    node.create_topic("log-eu", 1, &[]).await;
    let unchanged = request.with_subscribed_topic_regex(None);
    assert_eq!(node.send(&unchanged, 1).await.assignment.unwrap().topic_partitions.len(), 2);
}
