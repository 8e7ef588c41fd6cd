//! The admin calls for ACLs, users and quotas.

use std::collections::{BTreeMap, BTreeSet};

use ferry_security::SaltedPassword;
use ferry_wire::security::{
    Acl, AclFilter, ImportScramCredentialsRequest, Operation, QuotaEntity, Quotas, ResourceType,
    ScramMechanism,
};
use kafka_protocol::ResponseError;

use super::AUTHORIZER;
use crate::support::{TestNode, batch, fetch_request, produce_request};

fn quota(key: &str, limit: f64) -> BTreeMap<QuotaEntity, Quotas> {
    [(QuotaEntity::user("ANONYMOUS"), [(key.to_owned(), limit)].into())].into()
}

#[tokio::test]
async fn acls_take_effect_at_once_and_outlive_a_restart() {
    let node = TestNode::with(&[AUTHORIZER, ("allow.everyone.if.no.acl.found", "true")]).await;
    node.create_topic("orders", 1, &[]).await;
    let grant = Acl::allow("User:*", Operation::All, ResourceType::Topic, "ord").prefixed();
    let denial = Acl::deny("User:ANONYMOUS", Operation::Write, ResourceType::Topic, "orders");
    node.cluster.create_acls(&[grant.clone(), denial.clone()]).await.unwrap();

    let node = node.restart().await;
    let refused = node.produce("orders", 0, batch(&["a"])).await;
    assert_eq!(refused.error_code, ResponseError::TopicAuthorizationFailed.code());
    assert!(refused.error_message.unwrap().contains("User:ANONYMOUS lacks WRITE on TOPIC orders"));
    node.cluster.delete_acls(&[denial]).await.unwrap();
    assert_eq!(node.write("orders", 0, &["a"]).await, 0);
    assert_eq!(node.cluster.describe_acls(&AclFilter::ALL).await.unwrap(), BTreeSet::from([grant]));
}

#[tokio::test]
async fn without_an_authorizer_there_are_no_acls_to_describe() {
    let refusal = TestNode::start().await.cluster.describe_acls(&AclFilter::ALL).await.unwrap_err();
    assert_eq!(refusal.kind(), Some(ResponseError::SecurityDisabled));
}

#[tokio::test]
async fn an_import_keeps_a_different_credential_unless_told_to_replace_it() {
    let node = TestNode::start().await;
    let mechanism = ScramMechanism::Sha512;
    node.cluster.set_scram_password("ann", mechanism, "old").await.unwrap();
    let credentials =
        ["ann", "bob"].map(|user| SaltedPassword::new(mechanism, "new").credential(user));
    for (replace, differed) in
        [(false, [true, false]), (true, [true, false]), (false, [false, false])]
    {
        let request = ImportScramCredentialsRequest {
            credentials: credentials.to_vec(),
            replace,
            validate_only: false,
        };
        assert_eq!(node.cluster.import_scram_credentials(&request).await.unwrap(), differed);
    }
    let users = node.restart().await.cluster.describe_scram_users().await.unwrap();
    assert_eq!(users.keys().collect::<Vec<_>>(), ["ann", "bob"]);
}

#[tokio::test]
async fn a_client_over_its_quota_is_told_to_pause_and_gains_nothing_by_reconnecting() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    let large = "x".repeat(100_000);
    node.write("t", 0, &[&large]).await;
    let connect = || crate::support::Client::connect(&node.address);

    node.cluster.set_quotas(&quota("consumer_byte_rate", 10.0)).await.unwrap();
    assert_eq!(node.cluster.describe_quotas().await.unwrap(), quota("consumer_byte_rate", 10.0));
    for gets_records in [true, false] {
        let response = connect().await.send(&fetch_request("t", &[(0, 0)]), 12).await;
        assert!(response.throttle_time_ms > 9_000_000, "{}", response.throttle_time_ms);
        assert_eq!(
            !response.responses[0].partitions[0].records.as_ref().unwrap().is_empty(),
            gets_records
        );
    }

    let write = produce_request("t", 0, batch(&[&large]));
    assert_eq!(node.send(&write, 9).await.throttle_time_ms, 0);
    node.cluster.set_quotas(&quota("producer_byte_rate", 10.0)).await.unwrap();
    let writer = connect().await;
    assert!(writer.send(&write, 9).await.throttle_time_ms > 9_000_000);
    // This client does not heed a Produce's pause, so it is the broker that holds it back.
    let held = std::time::Duration::from_millis(200);
    assert!(tokio::time::timeout(held, writer.send(&write, 9)).await.is_err());

    let other = connect().await;
    node.cluster.set_quotas(&quota("request_percentage", 1e-9)).await.unwrap();
    let metadata = kafka_protocol::messages::MetadataRequest::default();
    assert!(other.send(&metadata, 12).await.throttle_time_ms > 0);
}
