//! Delegation tokens, asked for at a broker that is not the controller.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferry_client::Properties;
use ferry_wire::security::{Acl, Operation, ResourceType};
use ferry_wire::text;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::create_delegation_token_request::CreatableRenewers;
use kafka_protocol::messages::*;

use super::{AUTHORIZER, assert_rejected, connect, login, properties};
use crate::support::{Client, TestCluster, TestNode, eventually};

const USERS: &str = r#"Plain required username="admin" password="p" user_admin="p" user_ann="p" user_bob="p" user_eve="p";"#;

async fn start() -> TestCluster {
    let settings = [
        AUTHORIZER,
        ("super.users", "User:admin;User:ANONYMOUS"),
        ("listener.security.protocol.map", "PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"),
        ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-512"),
        ("sasl.mechanism.inter.broker.protocol", "PLAIN"),
        ("sasl.jaas.config", USERS),
        ("delegation.token.secret.key", "hunter2"),
        ("metadata.log.max.record.bytes.between.snapshots", "1"),
    ];
    let mut cluster = TestCluster::stopped(&["controller", "broker"], &settings);
    cluster.start_nodes(&[0, 1]).await;
    cluster
}

async fn user(cluster: &TestCluster, name: &str) -> Client {
    connect(&cluster.address(1), login("PLAIN", name, "p")).await.unwrap()
}

fn by_token(token: &CreateDelegationTokenResponse) -> Properties {
    let (id, password) = (&token.token_id, BASE64_STANDARD.encode(&token.hmac));
    properties(&[
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "SCRAM-SHA-512"),
        (
            "sasl.jaas.config",
            &format!(r#"Scram required username="{id}" password="{password}" tokenauth=true;"#),
        ),
    ])
}

async fn described(client: &Client) -> usize {
    client.send(&DescribeDelegationTokenRequest::default().with_owners(None), 3).await.tokens.len()
}

fn error(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

#[tokio::test]
async fn a_token_stands_for_its_owner_until_it_is_expired_and_begets_no_other() {
    let mut cluster = start().await;
    let bob = CreatableRenewers::default()
        .with_principal_type(text("User"))
        .with_principal_name(text("bob"));
    let create = CreateDelegationTokenRequest::default().with_renewers(vec![bob]);
    let token = user(&cluster, "ann").await.send(&create, 3).await;
    assert_eq!(token.expiry_timestamp_ms - token.issue_timestamp_ms, 86_400_000);
    cluster.stop_node(1).await;
    cluster.start_node(1).await;

    let holder = connect(&cluster.address(1), by_token(&token)).await.unwrap();
    let denial = holder.produce("nothing", 0, crate::support::batch(&["a"])).await;
    assert!(denial.error_message.unwrap().starts_with("User:ann lacks"));
    assert_eq!(
        error(holder.send(&create, 3).await.error_code),
        Some(DelegationTokenRequestNotAllowed)
    );
    let forged = token.clone().with_hmac(vec![0; 64].into());
    assert_rejected(&cluster.address(1), by_token(&forged), &["password is wrong"]).await;

    let (bob, eve) = (user(&cluster, "bob").await, user(&cluster, "eve").await);
    assert_eq!((described(&bob).await, described(&eve).await), (1, 0));
    let renew = RenewDelegationTokenRequest::default()
        .with_hmac(token.hmac.clone())
        .with_renew_period_ms(3_600_000);
    assert_eq!(error(eve.send(&renew, 2).await.error_code), Some(DelegationTokenOwnerMismatch));
    let renewed = bob.send(&renew, 2).await.expiry_timestamp_ms;
    assert!((token.issue_timestamp_ms + 3_600_000..token.expiry_timestamp_ms).contains(&renewed));

    let expire = ExpireDelegationTokenRequest::default().with_hmac(token.hmac.clone());
    assert_eq!(bob.send(&expire.with_expiry_time_period_ms(-1), 2).await.error_code, 0);
    eventually("the token is gone", async || (described(&bob).await == 0).then_some(())).await;
    assert_rejected(&cluster.address(1), by_token(&token), &["password is wrong"]).await;
    assert_eq!(error(bob.send(&renew, 2).await.error_code), Some(DelegationTokenNotFound));
}

#[tokio::test]
async fn a_token_for_another_user_takes_a_right_and_none_outlives_its_limit() {
    let cluster = start().await;
    let (admin, bob) = (user(&cluster, "admin").await, user(&cluster, "bob").await);
    let create = CreateDelegationTokenRequest::default()
        .with_owner_principal_type(Some(text("User")))
        .with_owner_principal_name(Some(text("ann")))
        .with_max_lifetime_ms(1);
    assert_eq!(
        error(bob.send(&create, 3).await.error_code),
        Some(DelegationTokenAuthorizationFailed)
    );
    let right = Acl::allow("User:bob", Operation::CreateTokens, ResourceType::User, "User:ann");
    admin.cluster.create_acls(&[right]).await.unwrap();
    let token = bob.send(&create, 3).await;
    assert_eq!((&*token.principal_name, &*token.token_requester_principal_name), ("ann", "bob"));
    eventually("the token has expired", async || (described(&admin).await == 0).then_some(()))
        .await;
    assert_rejected(&cluster.address(1), by_token(&token), &["password is wrong"]).await;
}

#[tokio::test]
async fn nobody_gets_a_token_without_a_login() {
    let node = TestNode::with(&[("delegation.token.secret.key", "hunter2")]).await;
    for version in node.versions::<CreateDelegationTokenRequest>().await {
        let answer = node.send(&CreateDelegationTokenRequest::default(), version).await;
        assert_eq!(error(answer.error_code), Some(DelegationTokenRequestNotAllowed));
    }
}
