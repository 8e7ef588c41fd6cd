//! `migrate` reads a ZooKeeper that asks for a login, or for a client certificate.

use anyhow::Result;
use ferry_compat_tests::stores::{PASSWORD, Stores};
use ferry_compat_tests::{
    Ferry, Java, KAFKA_2_1, KAFKA_3_9, Kafka, Output, Port, Scratch, Version,
};

use super::{assert_proven, migrate};

const DIGEST: &str = "org.apache.zookeeper.server.auth.DigestLoginModule required";
const SMALL_JVM: &str = "-Xmx384m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC";

fn login(password: &str) -> String {
    format!("zookeeper.sasl.jaas.config={DIGEST} username=\"kafka\" password=\"{password}\";\n")
}

/// A cluster with one SCRAM user, whose node in ZooKeeper only the brokers' login may read.
struct Secured {
    kafka: Kafka,
    ferry: Ferry,
    folder: Scratch,
}

impl Secured {
    async fn start(version: Version, more_settings: &[(&str, &str)]) -> Result<Self> {
        let folder = Scratch::new()?;
        let jaas = format!(
            "Server {{ {DIGEST} user_kafka=\"{PASSWORD}\"; }};\n\
             Client {{ {DIGEST} username=\"kafka\" password=\"{PASSWORD}\"; }};\n"
        );
        let jaas = folder.write("jaas.conf", jaas)?;
        let options = format!("{SMALL_JVM} -Djava.security.auth.login.config={jaas}");
        let sasl =
            ("authProvider.1", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider");
        let kafka = Kafka::builder(version).set("zookeeper.set.acl", "true").jvm_options(&options);
        let kafka = kafka.zookeeper(&[&[sasl], more_settings].concat(), &options);
        let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start())?;
        let tool = Java::new(version, "kafka.admin.ConfigCommand")
            .jvm_options(&options)
            .args(["--zookeeper", &kafka.metadata_address(), "--alter"])
            .args(["--add-config", "SCRAM-SHA-256=[password=secret]"])
            .args(["--entity-type", "users", "--entity-name", "alice"]);
        tool.run().await?.success()?;
        Ok(Self { kafka, ferry, folder })
    }

    /// Runs `copy_users` with a new journal. An empty `config` leaves `zookeeper_config` out.
    async fn copy_users(&self, zookeeper: &str, config: &str) -> Result<Output> {
        self.folder.write("zk.properties", config)?;
        let config = if config.is_empty() { "" } else { "zookeeper_config: zk.properties" };
        let playbook = format!(
            "name: m\nsource: {{bootstrap: '{}', zookeeper: '{zookeeper}', {config}}}\n\
             destination: {{bootstrap: '{}'}}\npatience: 0s\nsteps: [copy_users]",
            self.kafka.bootstrap(),
            self.ferry.bootstrap()
        );
        self.folder.write("p.yaml", playbook)?;
        let state = Scratch::new()?;
        let arguments = ["run", "p.yaml", "--state-dir", &state.file("state")];
        let output = migrate(&self.folder, &arguments).await?;
        assert!(!output.stdout.contains(PASSWORD) && !output.stderr.contains(PASSWORD));
        Ok(output)
    }

    async fn refuses(&self, zookeeper: &str, config: &str, code: i32, text: &str) -> Result<()> {
        let output = self.copy_users(zookeeper, config).await?.exited(code)?;
        assert!(output.stderr.contains(text), "no {text:?} in\n{}", output.stderr);
        Ok(())
    }

    async fn copies(&self, zookeeper: &str, config: &str) -> Result<()> {
        let output = self.copy_users(zookeeper, config).await?.success()?;
        assert_proven(&output, "1 SCRAM credential copied, and equal to the source's");
        Ok(())
    }

    async fn asks_for_the_login(&self) -> Result<()> {
        let plain = &self.kafka.metadata_address();
        let denial = "does not let this client read /config/users";
        self.refuses(plain, "", 3, denial).await?;
        let plan = migrate(&self.folder, &["plan", "p.yaml"]).await?.exited(3)?.text();
        assert!(plan.contains(denial), "{plan}");
        self.refuses(plain, &login(&format!("{PASSWORD}-not")), 1, "Check the username").await?;
        self.copies(plain, &login(PASSWORD)).await
    }
}

#[tokio::test]
async fn zookeeper_3_4_takes_a_login() -> Result<()> {
    Secured::start(KAFKA_2_1, &[]).await?.asks_for_the_login().await
}

#[tokio::test]
async fn zookeeper_takes_a_login_and_a_certificate() -> Result<()> {
    let (stores, port) = (Stores::make().await?, Port::claim()?);
    let (own, trusted) = (stores.file("broker.jks"), stores.file("trust.jks"));
    let settings = [
        ("secureClientPortAddress", "127.0.0.1"),
        ("secureClientPort", &port.number().to_string()),
        ("serverCnxnFactory", "org.apache.zookeeper.server.NettyServerCnxnFactory"),
        ("ssl.keyStore.location", &own),
        ("ssl.keyStore.password", PASSWORD),
        ("ssl.trustStore.location", &trusted),
        ("ssl.trustStore.password", PASSWORD),
        ("ssl.clientAuth", "need"),
    ];
    let cluster = Secured::start(KAFKA_3_9, &settings).await?;
    cluster.asks_for_the_login().await?;

    let store = |kind: &str, file: &str| {
        format!("zookeeper.ssl.{kind}.location={file}\nzookeeper.ssl.{kind}.password={PASSWORD}\n")
    };
    // This is the start of a file that Kafka's own tools take.
    let tls = "zookeeper.ssl.client.enable=true\n\
               zookeeper.clientCnxnSocket=org.apache.zookeeper.ClientCnxnSocketNetty\n";
    let (trust, key) =
        (store("truststore", &trusted), store("keystore", &stores.file("broker.p12")));
    let (secure, user) = (&port.address(), login(PASSWORD));
    let whole = format!("{tls}{trust}{key}{user}");
    cluster.copies(secure, &whole).await?;
    // A server that is down is passed over.
    cluster.copies(&format!("{},{secure}", Port::claim()?.address()), &whole).await?;

    let wrong = format!("{tls}{trust}{key}{}", login("other"));
    cluster.refuses(secure, &wrong, 1, "Check the username").await?;
    cluster.refuses(secure, &format!("{tls}{trust}{key}"), 3, "does not let this client").await?;
    cluster.refuses(secure, &format!("{tls}{trust}{user}"), 1, "zookeeper.ssl.keystore").await?;
    cluster.refuses(secure, &format!("{tls}{key}{user}"), 1, "zookeeper.ssl.truststore").await?;
    cluster.refuses(secure, &user, 1, "needs zookeeper.ssl.client.enable=true").await?;
    let plain = &cluster.kafka.metadata_address();
    cluster.refuses(plain, &whole, 1, "has the secure client port").await?;

    // The certificate is for 127.0.0.1 alone.
    let by_name = &format!("localhost:{}", port.number());
    cluster.refuses(by_name, &whole, 1, "not for the host name localhost").await?;
    cluster
        .copies(by_name, &format!("{whole}zookeeper.ssl.endpoint.identification.algorithm="))
        .await
}
