//! TLS listeners, and what a client says when TLS fails.

use ferry_client::{Cluster, Properties};
use ferry_wire::security::{Acl, Operation, ResourceType};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};

use super::{Secured, assert_rejected, client_config, connect, properties};
use crate::support::TestCluster;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn params(name: &str, hosts: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(Vec::from_iter(hosts.iter().map(|it| it.to_string()))).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Shop");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = params(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A key and its certificate, in PEM.
    pub fn issue(&self, name: &str, host: &str, last_year: i32) -> String {
        let (mut params, key) = (params(name, &[host]), KeyPair::generate().unwrap());
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        key.serialize_pem() + &params.signed_by(&key, &self.0).unwrap().pem()
    }

    pub fn valid(&self, name: &str) -> String {
        self.issue(name, "127.0.0.1", 3000)
    }

    pub fn client(&self, own: &str) -> Properties {
        properties(&[
            ("security.protocol", "SSL"),
            ("ssl.truststore.certificates", &self.pem()),
            ("ssl.keystore.key", own),
        ])
    }
}

#[tokio::test]
async fn a_certificate_names_the_user_and_records_pass_whole() {
    let authority = Authority::new("authority");
    let settings = [
        ("ssl.keystore.key", &*authority.valid("broker")),
        ("ssl.truststore.certificates", &authority.pem()),
        ("listener.name.ssl.ssl.client.auth", "required"),
        ("ssl.principal.mapping.rules", "RULE:^CN=(Ann),.*$/$1/L,DEFAULT"),
    ];
    let secured = Secured::start("SSL", &settings).await;
    secured.node.create_topic("t", 1, &[]).await;
    secured
        .node
        .cluster
        .create_acls(&[Acl::allow("User:ann", Operation::All, ResourceType::Topic, "t")])
        .await
        .unwrap();
    let large: String = (0..120_000).map(|number| number.to_string()).collect();
    for (protocol, offset) in [("TLSv1.2", 0), ("TLSv1.3", 1)] {
        let mut settings = authority.client(&authority.valid("Ann"));
        settings.insert("ssl.enabled.protocols".into(), protocol.into());
        let ann = connect(&secured.address, settings).await.unwrap();
        ann.write("t", 0, &[&large]).await;
        assert!(ann.read("t", 0, offset).await == [&*large]);
    }
    let bob = connect(&secured.address, authority.client(&authority.valid("Bob"))).await.unwrap();
    assert_eq!(secured.principal_of(&bob).await, "User:CN=Bob,O=Shop");

    assert_rejected(&secured.address, authority.client(""), &["requires a client certificate"])
        .await;
    for refused in [Authority::new("authority").valid("Ann"), authority.issue("Ann", "ann", 2001)] {
        assert_rejected(&secured.address, authority.client(&refused), &["refused our certificate"])
            .await;
    }
}

#[tokio::test]
async fn a_changed_store_is_read_again_and_each_fault_is_named() {
    let (authority, folder) = (Authority::new("authority"), tempfile::tempdir().unwrap());
    let store = folder.path().join("broker.pem");
    let replace = |content: String, age: u64| {
        std::fs::write(&store, content).unwrap();
        // Two writes can fall into one tick of the file system's clock.
        let modified = std::time::UNIX_EPOCH + std::time::Duration::from_secs(age);
        std::fs::File::open(&store).unwrap().set_modified(modified).unwrap();
    };
    replace(authority.valid("broker"), 0);
    let secured =
        Secured::start("SSL", &[("ssl.keystore.location", store.to_str().unwrap())]).await;
    let early = connect(&secured.address, authority.client("")).await.unwrap();
    replace("half a fi".into(), 1);
    connect(&secured.address, authority.client("")).await.unwrap();

    let faults = [
        (
            Authority::new("stranger").valid("broker"),
            ["unknown authority", "ssl.truststore.location"],
        ),
        (authority.issue("broker", "127.0.0.1", 2001), ["expired on", "renew it"]),
        (
            authority.issue("broker", "other.test", 3000),
            ["other.test", "not for the host name 127.0.0.1"],
        ),
    ];
    for (age, (content, words)) in (2..).zip(faults) {
        replace(content, age);
        assert_rejected(&secured.address, authority.client(""), &words).await;
    }
    let mut unchecked = authority.client("");
    unchecked.insert("ssl.endpoint.identification.algorithm".into(), "".into());
    connect(&secured.address, unchecked).await.unwrap();
    early.connection.send(&kafka_protocol::messages::MetadataRequest::default()).await.unwrap();

    assert_rejected(&secured.address, Properties::new(), &["it speaks TLS", "security.protocol"])
        .await;
    let to_plain_port = connect(&secured.node.address, authority.client("")).await.err().unwrap();
    assert!(to_plain_port.to_string().contains("speaks TLS"), "{to_plain_port}");
}

#[tokio::test]
async fn three_nodes_use_mutual_tls_among_themselves_and_forward_the_callers_name() {
    let authority = Authority::new("authority");
    let settings = [
        super::AUTHORIZER,
        ("listener.security.protocol.map", "PLAINTEXT:SSL,CONTROLLER:SSL"),
        ("ssl.keystore.key", &authority.valid("node")),
        ("ssl.truststore.certificates", &authority.pem()),
        ("ssl.client.auth", "required"),
        ("super.users", "User:CN=node,O=Shop"),
    ];
    let mut cluster = TestCluster::stopped(&[crate::support::BOTH; 3], &settings);
    cluster.start_nodes(&[0, 1, 2]).await;
    let admin = Cluster::new(client_config(
        &cluster.bootstrap(),
        authority.client(&authority.valid("node")),
    ));
    let topic =
        |name| [ferry_client::NewTopic::new(name, 1, 3).with_config("min.insync.replicas", "3")];
    crate::support::eventually("three brokers", async || {
        admin.create_topics(&topic("t")).await.ok()
    })
    .await;
    for id in 0..3 {
        let ann =
            connect(&cluster.address(id), authority.client(&authority.valid("Ann"))).await.unwrap();
        let denial = ann.cluster.create_topics(&topic("u")).await.unwrap_err().to_string();
        assert!(denial.contains("User:CN=Ann,O=Shop lacks CREATE on TOPIC u"), "{denial}");
    }
    crate::support::eventually("a write that all three have", async || {
        for id in 0..3 {
            let node = connect(&cluster.address(id), authority.client(&authority.valid("node")))
                .await
                .unwrap();
            if node.produce("t", 0, crate::support::batch(&["a"])).await.error_code == 0 {
                return Some(());
            }
        }
        None
    })
    .await;
}
