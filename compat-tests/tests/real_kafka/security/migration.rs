//! `playbooks/secured.yaml` from a secured source into a secured cluster, by each way to log in,
//! with no more rights than `docs/security.md` lists.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ferry_client::Properties;
use ferry_compat_tests::{
    Isolation, KAFKA_2_1, KAFKA_3_9, Kafka, Port, Process, Scratch, Version, binary, files_ending,
};
use ferry_wire::security::{AclFilter, ScramMechanism};
use ferry_wire::{Offset, TopicPartition};
use tokio::process::Command;

use super::kdc::Kdc;
use super::rights::Holder;
use super::{
    PASSWORD, PLAIN_MODULE, SCRAM_MODULE, Stores, properties, secured_ferry, wait_for_rights,
};

const PLAYBOOK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../playbooks/secured.yaml");

async fn start_source(
    version: Version,
    stores: &Stores,
    kdc: &Kdc,
    ports: &[Port; 2],
) -> Result<Kafka> {
    let jaas = |mechanism| format!("listener.name.sasl_ssl.{mechanism}.sasl.jaas.config");
    let kafka = Kafka::builder(version)
        .listener("SASL_SSL", &ports[0].address())
        .listener("SSL", &ports[1].address())
        .set(
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
        )
        .set("ssl.keystore.location", &stores.file("broker.jks"))
        .set("ssl.keystore.password", PASSWORD)
        .set("ssl.key.password", PASSWORD)
        .set("ssl.truststore.location", &stores.file("trust.jks"))
        .set("ssl.client.auth", "required")
        .set("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,GSSAPI")
        .set("sasl.kerberos.service.name", "kafka")
        .set(&jaas("plain"), &format!(r#"{PLAIN_MODULE} required user_plain="{PASSWORD}";"#))
        .set(&jaas("scram-sha-256"), &format!("{SCRAM_MODULE} required;"))
        .set(&jaas("gssapi"), &kdc.jaas("broker.keytab", "kafka/127.0.0.1"))
        .set("connections.max.reauth.ms", "5000")
        .set("authorizer.class.name", version.authorizer())
        .set("super.users", "User:ANONYMOUS")
        .jvm_options(&format!(
            "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m -Djava.security.krb5.conf={}",
            kdc.conf()
        ))
        .start()
        .await?;
    if version == KAFKA_2_1 {
        kafka.configure("users", "scram", &format!("SCRAM-SHA-256=[password={PASSWORD}]")).await?;
    } else {
        kafka
            .client()
            .cluster()?
            .set_scram_password("scram", ScramMechanism::Sha256, PASSWORD)
            .await?;
    }
    Ok(kafka)
}

async fn migrates_by_every_login(version: Version) -> Result<()> {
    let (stores, kdc) = tokio::try_join!(Stores::make(), Kdc::start())?;
    let ports = [Port::claim()?, Port::claim()?];
    let (kafka, (ferry, admin)) = tokio::try_join!(
        start_source(version, &stores, &kdc, &ports),
        secured_ferry(&stores, &[])
    )?;
    admin.set_scram_password("mover", ScramMechanism::Sha512, PASSWORD).await?;

    let mut kerberos = stores.sasl("GSSAPI", &kdc.jaas("client.keytab", "kerberos"));
    kerberos.extend(properties(&[
        ("sasl.kerberos.service.name", "kafka"),
        ("sasl.kerberos.krb5.conf", &kdc.conf()),
    ]));
    let logins = [
        ("kerberos", "User:kerberos", &ports[0], kerberos),
        ("scram", "User:scram", &ports[0], stores.login("SCRAM-SHA-256", "scram")),
        ("plain", "User:plain", &ports[0], stores.login("PLAIN", "plain")),
        ("mutual", "User:CN=client,O=Shop", &ports[1], stores.mutual()),
    ];
    let (old, mut shown) = (kafka.client(), String::new());
    for (topic, principal, port, settings) in logins {
        let partition = TopicPartition::new(topic, 0);
        old.create_topic(topic, 1, &[]).await?;
        old.writer(&[])?
            .write(&partition, (0..100).map(|number| format!("{number:01000}")))
            .await?;
        old.commit(topic, &partition, Offset(40)).await?;
        let rights = |cluster, principal| {
            Holder { cluster, principal, topic, playbook: "secured" }.acls(&["Every migration"])
        };
        let (on_source, on_destination) =
            (rights("source", principal), rights("destination", "User:mover"));
        old.cluster()?.create_acls(&on_source).await?;
        admin.create_acls(&on_destination).await?;
        let mover = stores.login("SCRAM-SHA-512", "mover");
        wait_for_rights(&port.address(), &settings, &on_source).await?;
        wait_for_rights(&ferry.bootstrap(), &mover, &on_destination).await?;

        let work = Scratch::new()?;
        let file =
            |name, settings: Properties| work.write_properties(name, &Vec::from_iter(settings));
        let mut migrate = Command::new(binary("migrate")?);
        migrate.args(["run", PLAYBOOK, "--yes", "--state-dir", &work.file("state")]);
        migrate
            .env("SOURCE", port.address())
            .env("SOURCE_CONFIG", file("old.properties", settings)?);
        migrate
            .env("DESTINATION", ferry.bootstrap())
            .env("DESTINATION_CONFIG", file("new.properties", mover)?);
        shown += &Process::run(migrate)
            .await?
            .success()
            .with_context(|| format!("as {principal}"))?
            .text();
        shown += &read_all(work.path().join("state").as_ref())?;

        let copied =
            admin.fetch(&partition, Offset(0), 1 << 20, Isolation::ReadCommitted).await?.records;
        ensure!(copied.starts_with(old.raw_log(&partition).await?.bytes()), "{topic} differs");
        let acls = admin.describe_acls(&AclFilter::ALL).await?;
        ensure!(
            on_source.iter().all(|acl| acls.contains(acl)),
            "the ACLs of {principal} were not copied"
        );
        // So that the next login has only its own rights, and no topic is hidden from it.
        old.cluster()?.delete_topics(&[topic.to_owned()]).await?;
        old.cluster()?.delete_acls(&on_source).await?;
        admin.delete_acls(&on_destination).await?;
    }
    shown.extend(ferry.nodes.iter().map(|node| node.log()));
    ensure!(
        shown.contains("journal.jsonl")
            && !shown.contains(PASSWORD)
            && !shown.contains("PRIVATE KEY")
    );
    Ok(())
}

fn read_all(folder: &Path) -> Result<String> {
    let read = |path: std::path::PathBuf| {
        Ok(format!("{}\n{}", path.display(), std::fs::read_to_string(&path)?))
    };
    files_ending(folder, "")?.into_iter().filter(|path| path.is_file()).map(read).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn from_kafka_2_1() -> Result<()> {
    migrates_by_every_login(KAFKA_2_1).await
}

#[tokio::test(flavor = "multi_thread")]
async fn from_kafka_3_9() -> Result<()> {
    migrates_by_every_login(KAFKA_3_9).await
}
