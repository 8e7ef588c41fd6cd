//! Logins, their renewal, and what is served before them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::Redirect;
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use ferry_client::{Connection, Properties};
use ferry_security::{ClientSecurity, ServerTls};
use ferry_wire::security::ScramMechanism;
use ferry_wire::text;
use kafka_protocol::messages::{MetadataRequest, SaslAuthenticateRequest, SaslHandshakeRequest};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::issuer::Issuer;
use super::tls::Authority;
use super::{Secured, assert_rejected, connect, login, properties};
use crate::support::{BOTH, PATIENCE, TestCluster, eventually};

pub const PASSWORDS: [(&str, &str); 2] = [
    ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-512"),
    (
        "listener.name.sasl_plaintext.plain.sasl.jaas.config",
        r#"Plain required user_ann="hunter2" user_bob="b";"#,
    ),
];

async fn with_passwords(more: &[(&str, &str)]) -> Secured {
    Secured::start("SASL_PLAINTEXT", &[&PASSWORDS, more].concat()).await
}

#[tokio::test]
async fn a_password_logs_in_and_each_mistake_is_named() {
    let secured = with_passwords(&[]).await;
    secured
        .node
        .cluster
        .set_scram_password("ann", ScramMechanism::Sha512, "hunter2")
        .await
        .unwrap();
    for mechanism in ["PLAIN", "SCRAM-SHA-512"] {
        let ann = connect(&secured.address, login(mechanism, "ann", "hunter2")).await.unwrap();
        assert_eq!(secured.principal_of(&ann).await, "User:ann");
        for (user, password) in [("ann", "hunter3"), ("eve", "hunter2")] {
            let words = ["the user name or the password is wrong", "sasl.jaas.config"];
            assert_rejected(&secured.address, login(mechanism, user, password), &words).await;
        }
    }
    assert_rejected(
        &secured.address,
        login("SCRAM-SHA-256", "ann", "hunter2"),
        &["one of: PLAIN, SCRAM-SHA-512"],
    )
    .await;
    assert_rejected(&secured.node.address, login("PLAIN", "ann", "hunter2"), &["takes no login"])
        .await;
    let stranger = connect(&secured.address, Properties::new()).await.unwrap();
    let error = stranger.connection.send(&MetadataRequest::default()).await.unwrap_err();
    assert!(error.to_string().contains("needs a login"), "{error}");
}

/// Returns the session's lifetime, or `None` if the login is refused.
async fn log_in_by_hand(connection: &Connection, token: &'static str) -> Option<i64> {
    connection.send(&SaslHandshakeRequest::default().with_mechanism(text("PLAIN"))).await.unwrap();
    let reply = connection
        .send(&SaslAuthenticateRequest::default().with_auth_bytes(token.into()))
        .await
        .unwrap();
    (reply.error_code == 0).then_some(reply.session_lifetime_ms)
}

#[tokio::test]
async fn a_session_ends_unless_the_same_user_logs_in_again() {
    let secured = with_passwords(&[("connections.max.reauth.ms", "3000")]).await;
    let renewing = connect(&secured.address, login("PLAIN", "ann", "hunter2")).await.unwrap();
    let (idle, changing) = (
        connect(&secured.address, Properties::new()),
        connect(&secured.address, Properties::new()),
    );
    let (idle, changing) = (idle.await.unwrap().connection, changing.await.unwrap().connection);
    for connection in [&idle, &changing] {
        assert_eq!(log_in_by_hand(connection, "\0ann\0hunter2").await, Some(3000));
    }
    assert_eq!(log_in_by_hand(&changing, "\0bob\0b").await, None);
    eventually("the session ends", async || idle.send(&MetadataRequest::default()).await.err())
        .await;
    assert_eq!(secured.principal_of(&renewing).await, "User:ann");
}

#[tokio::test]
async fn a_stranger_gets_only_small_frames_and_little_time() {
    let closes = async |secured: Secured, bytes: &[u8]| {
        let mut socket = TcpStream::connect(&secured.address).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        // Well before a stalled frame would be given up.
        let read = tokio::time::timeout(Duration::from_secs(25), socket.read(&mut [0])).await;
        assert_eq!(read.unwrap().unwrap_or(0), 0);
    };
    let patient = PATIENCE.as_millis().to_string();
    closes(
        with_passwords(&[("connection.login.timeout.ms", &patient)]).await,
        &524_289u32.to_be_bytes(),
    )
    .await;
    let began = Instant::now();
    closes(
        with_passwords(&[("connection.login.timeout.ms", "200")]).await,
        &524_288u32.to_be_bytes(),
    )
    .await;
    assert!(began.elapsed() >= Duration::from_millis(200));
}

#[tokio::test]
async fn users_from_format_let_a_new_cluster_form_over_scram() {
    let settings = [
        ("listener.security.protocol.map", "PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT"),
        ("sasl.enabled.mechanisms", "SCRAM-SHA-256"),
        ("sasl.mechanism.inter.broker.protocol", "SCRAM-SHA-256"),
        ("sasl.mechanism.controller.protocol", "SCRAM-SHA-256"),
        ("sasl.jaas.config", r#"Scram required username="node" password="hunter2";"#),
    ];
    let mut cluster = TestCluster::stopped(&["controller", BOTH, "broker"], &settings);
    let options = ferry_broker::FormatOptions {
        cluster_id: cluster.id(),
        add_scram: vec!["SCRAM-SHA-256=[name=node,password=hunter2]".into()],
        ..Default::default()
    };
    let format = |cluster: &TestCluster, id| {
        ferry_broker::format(&cluster.config(id, &cluster.id()), &options)
    };
    for id in 0..2 {
        format(&cluster, id).unwrap();
    }
    cluster.start_nodes(&[0, 1, 2]).await;
    let node =
        connect(&cluster.address(2), login("SCRAM-SHA-256", "node", "hunter2")).await.unwrap();
    assert_eq!(
        Vec::from_iter(node.cluster.describe_scram_users().await.unwrap().into_keys()),
        ["node"]
    );
    cluster.crash_node(2).await;
    assert!(format(&cluster, 2).unwrap_err().to_string().contains("has run already"));
}

/// Gives tokens to the client `app`. Returns its URL.
async fn identity_provider(issuer: Arc<Mutex<Issuer>>) -> String {
    let signer = issuer.clone();
    let token = move |headers: HeaderMap, body: String| async move {
        let is_app = headers
            .get("authorization")
            .is_some_and(|it| *it == format!("Basic {}", BASE64_STANDARD.encode("app:hunter2")));
        if is_app && body == "grant_type=client_credentials&scope=a%20b" {
            Ok(json!({ "access_token": signer.lock().token("app", &[]), "expires_in": 3600 })
                .to_string())
        } else {
            Err((StatusCode::UNAUTHORIZED, "hunter3 is wrong"))
        }
    };
    let keys = move || async move { issuer.lock().key_set() };
    let routes = axum::Router::new().route("/token", post(token)).route("/keys", get(keys));
    let moved = async |uri: Uri| Redirect::temporary(uri.query().unwrap());
    let routes = routes.route("/moved", post(moved));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

#[tokio::test]
async fn a_redirect_is_followed_but_takes_the_secret_to_no_other_server() {
    let provider = async || identity_provider(Arc::new(Mutex::new(Issuer::new("first")))).await;
    let (url, other) = (provider().await, provider().await);
    let first_message = async |to: &str| {
        let security = ClientSecurity::new(&properties(&[
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "OAUTHBEARER"),
            ("sasl.oauthbearer.token.endpoint.url", &format!("{url}/moved?{to}")),
            (
                "sasl.jaas.config",
                r#"OAuth required clientId="app" clientSecret="hunter2" scope="a b";"#,
            ),
        ]));
        security
            .unwrap()
            .credentials
            .unwrap()
            .begin("broker")
            .await
            .map(drop)
            .map_err(|it| it.to_string())
    };
    assert_eq!(first_message("token").await, Ok(()));
    assert!(
        first_message(&format!("{other}/token")).await.unwrap_err().contains("not sent the secret")
    );
    assert!(first_message("https://127.0.0.1/").await.unwrap_err().contains("another scheme"));
    assert!(first_message("").await.unwrap_err().contains("keeps redirecting"));
}

/// Puts TLS in front of an `http:` URL, and returns the `https:` one.
async fn behind_tls(url: &str, key_store: &str) -> String {
    let tls = ServerTls::new(&properties(&[("ssl.keystore.key", key_store)])).unwrap();
    let plain = url.trim_start_matches("http://").to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(mut near) = tls.accept(socket).await else { continue };
            let mut far = TcpStream::connect(&plain).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    url
}

#[tokio::test]
async fn a_token_is_fetched_only_from_a_provider_that_the_jaas_line_trusts() {
    let authority = Authority::new("authority");
    let url = identity_provider(Arc::new(Mutex::new(Issuer::new("first")))).await;
    let url = behind_tls(&url, &authority.valid("provider")).await;
    let first_message = async |trusted: &Authority| {
        let line = format!(
            r#"OAuth required clientId="app" clientSecret="hunter2" scope="a b"
               ssl.truststore.certificates="{}";"#,
            trusted.pem()
        );
        let security = ClientSecurity::new(&properties(&[
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "OAUTHBEARER"),
            ("sasl.oauthbearer.token.endpoint.url", &format!("{url}/token")),
            ("sasl.jaas.config", &line),
        ]));
        security.unwrap().credentials.unwrap().begin("broker").await.map(|(_, message)| message)
    };
    assert!(first_message(&authority).await.unwrap().starts_with(b"n,,\x01auth=Bearer ey"));
    let error = first_message(&Authority::new("other")).await.unwrap_err().to_string();
    assert!(error.contains("unknown authority") && !error.contains("hunter"), "{error}");
}

#[tokio::test]
async fn only_a_token_that_the_provider_signed_for_this_cluster_logs_in() {
    let issuer = Arc::new(Mutex::new(Issuer::new("first")));
    let url = identity_provider(issuer.clone()).await;
    let settings = [
        ("sasl.enabled.mechanisms", "OAUTHBEARER"),
        ("sasl.oauthbearer.jwks.endpoint.url", &format!("{url}/keys")),
        ("sasl.oauthbearer.expected.audience", Issuer::AUDIENCE),
        ("sasl.oauthbearer.expected.issuer", "us"),
    ];
    let secured = Secured::start("SASL_PLAINTEXT", &settings).await;
    let client = |endpoint: &str, secret: &str| {
        properties(&[
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "OAUTHBEARER"),
            ("sasl.oauthbearer.token.endpoint.url", endpoint),
            (
                "sasl.jaas.config",
                &format!(r#"OAuth required clientId="app" clientSecret="{secret}" scope="a b";"#),
            ),
        ])
    };
    let endpoint = format!("{url}/token");
    let app = connect(&secured.address, client(&endpoint, "hunter2")).await.unwrap();
    assert_eq!(secured.principal_of(&app).await, "User:app");
    assert_rejected(&secured.address, client(&endpoint, "hunter3"), &["401", "secret"]).await;

    let file = tempfile::NamedTempFile::new().unwrap();
    let with = |name, value| issuer.lock().token("app", &[(name, value)]);
    let good = with("sub", json!("app"));
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap());
    for (token, cause) in [
        (with("exp", json!(1_000)), "expired"),
        (with("nbf", json!(u32::MAX)), "not valid yet"),
        (with("aud", json!("others")), "another audience"),
        (with("aud", json!(null)), "no claim aud"),
        (with("iss", json!("others")), "another issuer"),
        (with("iss", json!(["us"])), "malformed iss"),
        (with("iat", json!(null)), "lacks iat"),
        (with("sub", json!(" ")), "no claim sub"),
        (Issuer::new("first").token("app", &[]), "not validly signed"),
        (Issuer::new("other").token("app", &[]), "unknown key"),
        (unsigned, "not validly signed"),
    ] {
        std::fs::write(&file, token).unwrap();
        assert_rejected(
            &secured.address,
            client(&format!("file:{}", file.path().display()), ""),
            &[cause],
        )
        .await;
    }

    *issuer.lock() = Issuer::new("second");
    eventually("the new key is fetched", async || {
        connect(&secured.address, client(&endpoint, "hunter2")).await.ok()
    })
    .await;
}
