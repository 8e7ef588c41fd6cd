//! A node with TLS, SCRAM, PLAIN and ACLs is handed over with the lines that the check prints.

use anyhow::{Result, ensure};
use ferry_client::{ClientConfig, Cluster, NewTopic, OffsetSpec, Properties};
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE, Stores, properties};
use ferry_compat_tests::{Ferry, KAFKA_4_1, KAFKA_4_4, Playbook, Port, Version, eventually};
use ferry_wire::TopicPartition;
use ferry_wire::security::{Acl, Operation, ResourceType, ScramMechanism};

use super::configs::mended;

#[tokio::test]
async fn kafka_4_1_serves_the_same_users_with_the_same_rights() -> Result<()> {
    hand_over(KAFKA_4_1).await
}

#[tokio::test]
async fn kafka_4_4_serves_the_same_users_with_the_same_rights() -> Result<()> {
    hand_over(KAFKA_4_4).await
}

async fn hand_over(version: Version) -> Result<()> {
    let (stores, sasl, mutual) = (Stores::make().await?, Port::claim()?, Port::claim()?);
    let users = format!(
        r#"{PLAIN_MODULE} required username="node" password="{PASSWORD}" user_node="{PASSWORD}" user_plain="{PASSWORD}" user_stranger="{PASSWORD}";"#
    );
    let listeners =
        [format!("USERS://{}", sasl.address()), format!("MUTUAL://{}", mutual.address())];
    let settings = [
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,USERS:SASL_SSL,MUTUAL:SSL,CONTROLLER:SSL",
        ),
        ("inter.broker.listener.name", "USERS"),
        ("sasl.enabled.mechanisms", "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN"),
        ("sasl.jaas.config", &users),
        ("ssl.keystore.location", &stores.file("broker.p12")),
        ("ssl.keystore.password", PASSWORD),
        ("ssl.truststore.location", &stores.file("ca.pem")),
        ("ssl.client.auth", "required"),
        ("authorizer.class.name", version.authorizer()),
        ("super.users", "User:ANONYMOUS"),
        ("offsets.topic.num.partitions", "2"),
        ("transaction.state.log.num.partitions", "2"),
        ("log.cleaner.dedupe.buffer.size", "8388608"),
        ("group.consumer.heartbeat.interval.ms", "1000"),
    ];
    let mut ferry = Ferry::start_with_listeners(&listeners, &settings).await?;
    let (client, admin) = (ferry.client(), ferry.client().cluster()?);
    admin.create_topics(&[NewTopic::new("open", 1, 1), NewTopic::new("closed", 1, 1)]).await?;
    for mechanism in ScramMechanism::ALL {
        admin.set_scram_password("scram", mechanism, PASSWORD).await?;
    }
    let allowed = ["User:scram", "User:plain", "User:CN=client,O=Shop"];
    admin
        .create_acls(
            &allowed.map(|it| Acl::allow(it, Operation::Read, ResourceType::Topic, "open")),
        )
        .await?;
    let logins = [
        (&sasl, stores.login("SCRAM-SHA-256", "scram")),
        (&sasl, stores.login("SCRAM-SHA-512", "scram")),
        (&sasl, stores.login("PLAIN", "plain")),
        (&mutual, stores.mutual()),
        (&sasl, stores.login("PLAIN", "stranger")),
        (&sasl, stores.login("PLAIN", "nobody")),
        (&sasl, stores.login("SCRAM-SHA-256", "plain")),
    ];
    let have_their_rights = async || {
        let mut seen = Vec::new();
        for (port, login) in &logins {
            seen.push(topics_seen(port, login).await);
        }
        let open = || Some("open".to_owned());
        ensure!(
            seen == [open(), open(), open(), open(), Some(String::new()), None, None],
            "{seen:?}"
        );
        Ok(())
    };
    eventually("the users' rights", have_their_rights).await?;

    let source = Ferry::start().await?;
    let playbook = Playbook::new(&source.bootstrap(), &ferry.bootstrap(), &["verify_handover"])?;
    let refusal = playbook.migrate(&["run"]).await?.exited(3)?.text();
    ensure!(refusal.contains("JAAS entry") && !refusal.contains(PASSWORD), "{refusal}");
    let printed = ferry.handover_with(&["--check"]).await?.exited(1)?.stdout;
    ensure!(!printed.contains(PASSWORD) && !printed.contains("# Remove"), "{printed}");
    let file = ferry.config_file();
    std::fs::write(&file, mended(&std::fs::read_to_string(&file)?, &printed))?;
    ferry.handover_with(&["--check"]).await?.success()?;
    let verified = playbook.migrate(&["run"]).await?.success()?.text();
    ensure!(verified.contains("a config that Apache Kafka takes"), "{verified}");

    let kafka = ferry.hand_over_to(version).await?;
    super::wait_until_whole(&kafka, &client, 1).await?;
    kafka.until("the users' rights", have_their_rights).await?;
    // A transaction needs the node's own logins: to create its topic, and to write its marker.
    let (open, till) = (TopicPartition::new("open", 0), client.transactor("till").await?);
    till.begin()?;
    till.write(&open, ["a"]).await?;
    till.commit().await?;
    let admin = client.cluster()?;
    kafka
        .until("the marker", async || {
            let ends =
                admin.list_offsets(std::slice::from_ref(&open), OffsetSpec::Latest).await.all()?;
            ensure!(ends[&open].0 == 2);
            Ok(())
        })
        .await
}

/// `None` if the login is refused.
async fn topics_seen(port: &Port, login: &Properties) -> Option<String> {
    let mut settings = properties(&[("bootstrap.servers", &port.address())]);
    settings.extend(login.clone());
    let metadata =
        Cluster::new(ClientConfig::from_properties(&settings).ok()?).metadata().await.ok()?;
    Some(Vec::from_iter(metadata.topics.into_keys()).join(","))
}
