//! Who may make a source wait for a mirror.

use ferry_wire::security::Operation::{Alter, Describe, DescribeConfigs, Read};
use ferry_wire::security::ResourceType::{Cluster, Topic};
use ferry_wire::security::{Acl, CLUSTER_NAME};
use ferry_wire::synchronous::SYNC_FETCH_TAG;

use super::sasl::PASSWORDS;
use super::{Secured, connect, login};
use crate::support::*;

#[tokio::test]
async fn a_reader_can_neither_hold_writes_up_nor_see_those_that_wait() {
    let small =
        [("offsets.topic.num.partitions", "1"), ("transaction.state.log.num.partitions", "1")];
    let secured = Secured::start("SASL_PLAINTEXT", &[PASSWORDS, small].concat()).await;
    let source = &secured.node;
    let mirror = TestNode::with(&[small[0], ("mirror.state.topic.num.partitions", "1")]).await;
    source.create_topic("t", 1, &[]).await;
    let rights = ["User:ann", "User:bob"].into_iter().flat_map(|user| {
        let on_topic = [Read, DescribeConfigs].map(|it| Acl::allow(user, it, Topic, "t"));
        on_topic.into_iter().chain([Acl::allow(user, Describe, Cluster, CLUSTER_NAME)])
    });
    source.cluster.create_acls(&Vec::from_iter(rights)).await.unwrap();
    let mut settings = login("PLAIN", "ann", "hunter2");
    settings.extend([
        ("bootstrap.servers".into(), secured.address.clone()),
        ("mode".into(), "sync".into()),
    ]);
    let refusal = mirror.cluster.create_mirror("m", &settings).await.unwrap_err().to_string();
    assert!(refusal.contains("User:ann lacks ALTER on CLUSTER"), "{refusal}");

    // These are the rights that the manual adds for mode=sync.
    let logs = ["__consumer_offsets", "__transaction_state"]
        .map(|it| Acl::allow("User:ann", Read, Topic, it));
    source.cluster.create_acls(&logs).await.unwrap();
    source
        .cluster
        .create_acls(&[Acl::allow("User:ann", Alter, Cluster, CLUSTER_NAME)])
        .await
        .unwrap();
    mirror.cluster.create_mirror("m", &settings).await.unwrap();
    mirror.cluster.start_mirror("m", "t", "").await.unwrap();
    mirror.until_synchronous(1).await;
    mirror.shut_down().await;

    source.send(&produce_request("t", 0, batch(&["waiting"])).with_acks(1), 9).await;
    let fetch =
        fetch_request("t", &[(0, 0)]).with_unknown_tagged_field(SYNC_FETCH_TAG, Default::default());
    for (user, password, expected) in [("ann", "hunter2", &["waiting"][..]), ("bob", "b", &[])] {
        let client = connect(&secured.address, login("PLAIN", user, password)).await.unwrap();
        let mut response = client.send(&fetch, 12).await;
        let answer = response.responses.remove(0).partitions.remove(0);
        assert_eq!(
            (answer.error_code, values(&answer.records.unwrap())),
            (0, expected.iter().map(|it| it.to_string()).collect())
        );
    }
}
