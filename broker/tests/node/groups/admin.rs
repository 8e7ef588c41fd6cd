use kafka_protocol::ResponseError::*;

use super::*;

/// Has the groups "classic", "modern" and "idle", which only holds an offset.
async fn start_with_groups() -> TestNode {
    let node = start(&[("group.consumer.session.timeout.ms", "600000")]).await;
    start_classic(&node, "classic").await;
    assert_eq!(node.send(&consumer_join_request("modern", "m"), 1).await.error_code, 0);
    commit(&node, "idle", 1).await;
    node
}

#[tokio::test]
async fn before_the_first_group_there_is_no_coordinator_and_nothing_to_list() {
    let node = TestNode::start().await;
    assert_eq!(committed(&node, "g").await, Err(NotCoordinator));
    let oldest = node.send(&fetch_request("g"), 1).await;
    assert_eq!(error_of(oldest.topics[0].partitions[1].error_code), Some(NotCoordinator));
    assert!(loaded(&node).await.is_empty());
}

#[tokio::test]
async fn list_at_every_version() {
    let node = start_with_groups().await;
    for version in node.versions::<ListGroupsRequest>().await {
        let list = async |request: ListGroupsRequest| {
            let groups = node.send(&request, version).await.groups;
            let mut names: Vec<_> =
                groups.iter().map(|it| format!("{}:{}", *it.group_id, it.protocol_type)).collect();
            names.sort();
            names
        };
        let all = ListGroupsRequest::default;
        assert_eq!(list(all()).await, ["classic:consumer", "idle:", "modern:consumer"]);
        if version >= 4 {
            assert_eq!(list(all().with_states_filter(vec![text("empty")])).await, ["idle:"]);
        }
        if version >= 5 {
            let request = all().with_types_filter(vec![text("Consumer")]);
            assert_eq!(list(request).await, ["modern:consumer"]);
        }
    }
}

#[tokio::test]
async fn describe_at_every_version() {
    let node = start_with_groups().await;
    for version in node.versions::<DescribeGroupsRequest>().await {
        let request = DescribeGroupsRequest::default()
            .with_groups(["classic", "idle", "modern", "missing"].map(id).into())
            .with_include_authorized_operations(version >= 3);
        let groups = node.send(&request, version).await.groups;
        let states: Vec<_> =
            groups.iter().map(|it| (&*it.group_state, error_of(it.error_code))).collect();
        let missing = ("Dead", (version >= 6).then_some(GroupIdNotFound));
        assert_eq!(states, [("Stable", None), ("Empty", None), missing, missing], "v{version}");
        let member = &groups[0].members[0];
        assert_eq!(
            (&*member.client_host, &member.member_assignment[..]),
            ("/127.0.0.1", ASSIGNMENT)
        );
        assert_eq!(groups[0].authorized_operations > 0, version >= 3);
    }
}

#[tokio::test]
async fn consumer_describe_at_every_version() {
    let node = start_with_groups().await;
    for version in node.versions::<ConsumerGroupDescribeRequest>().await {
        let request = ConsumerGroupDescribeRequest::default()
            .with_group_ids(["modern", "classic", "missing", ""].map(id).into());
        let groups = node.send(&request, version).await.groups;
        let errors: Vec<_> = groups.iter().map(|group| error_of(group.error_code)).collect();
        assert_eq!(
            errors,
            [None, Some(GroupIdNotFound), Some(GroupIdNotFound), Some(InvalidGroupId)]
        );
        assert_eq!((&*groups[0].group_state, &*groups[0].assignor_name), ("Stable", "uniform"));
        let assigned = &groups[0].members[0].assignment.topic_partitions[0];
        assert_eq!((assigned.topic_name.as_str(), &assigned.partitions[..]), (TOPIC, &[0, 1][..]));
    }
}

#[tokio::test]
async fn delete_at_every_version() {
    let node = start_with_groups().await;
    for version in node.versions::<DeleteGroupsRequest>().await {
        commit(&node, "idle", 1).await;
        let request = DeleteGroupsRequest::default()
            .with_groups_names(["idle", "classic", "modern", "missing"].map(id).into());
        let results = node.send(&request, version).await.results;
        let errors: Vec<_> = results.iter().map(|result| error_of(result.error_code)).collect();
        assert_eq!(errors, [None, Some(NonEmptyGroup), Some(NonEmptyGroup), Some(GroupIdNotFound)]);
        assert_eq!(committed(&node, "idle").await, Ok(-1));
    }
    let node = node.restart().await;
    assert_eq!(loaded(&node).await.len(), 2);
}
