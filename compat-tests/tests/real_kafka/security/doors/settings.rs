//! Listener settings with which Kafka does not start do not start Ferry either.

use anyhow::{Result, ensure};
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE};
use ferry_compat_tests::{Process, Scratch, binary};
use tokio::process::Command;

use super::super::issuer::Issuer;
use super::Accepted::{self, Both, Neither, OnlyKafka};
use super::certificate::Draft;
use super::{judge, question};

const NODE: &str = "node.id=1
    process.roles=broker,controller
    controller.quorum.voters=1@localhost:2
    controller.listener.names=CONTROLLER
    listeners=PLAINTEXT://localhost:1,CONTROLLER://localhost:2";

/// A word in capitals stands for these lines. FOLDER holds the stores.
const SHORTHANDS: [(&str, &str); 8] = [
    (
        "NAMED_SASL",
        "listeners=SASL_PLAINTEXT://localhost:1,CONTROLLER://localhost:2
        security.inter.broker.protocol=SASL_PLAINTEXT
        sasl.mechanism.inter.broker.protocol=PLAIN
        sasl.enabled.mechanisms=PLAIN
        listener.name.sasl_plaintext.plain.sasl.jaas.config=USERS",
    ),
    (
        "SECOND",
        "listeners=PLAINTEXT://localhost:1,CONTROLLER://localhost:2,second://localhost:3
        MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,Second",
    ),
    ("MAP", "listener.security.protocol.map"),
    ("KEYS", "ssl.keystore.type=PEM\nssl.keystore.location=FOLDER/own.pem\nssl.client.auth=required"),
    ("TRUST", "ssl.truststore.location=FOLDER/trust.jks"),
    ("LOGIN", "sasl.enabled.mechanisms=PLAIN\nlistener.name.second.plain.sasl.jaas.config=USERS"),
    (
        "TOKENS",
        "sasl.enabled.mechanisms=OAUTHBEARER
        sasl.oauthbearer.jwks.endpoint.url=file:FOLDER/keys.json
        listener.name.second.oauthbearer.sasl.jaas.config=PACKAGE.oauthbearer.OAuthBearerLoginModule required;
        listener.name.second.oauthbearer.sasl.server.callback.handler.class=PACKAGE.oauthbearer.OAuthBearerValidatorCallbackHandler",
    ),
    ("PACKAGE", "org.apache.kafka.common.security"),
];

/// Lines are parted by spaces here.
const CASES: &[(&str, Accepted)] = &[
    ("", Both),
    ("zookeeper.connection.timeout.ms=18000 zookeeper.set.acl=true ssl.protocol=TLSv1.3", Both),
    ("NAMED_SASL", Neither),
    ("NAMED_SASL MAP=SASL_PLAINTEXT:SASL_PLAINTEXT", Neither),
    ("NAMED_SASL MAP=SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT", Both),
    ("NAMED_SASL process.roles=broker node.id=2 listeners=SASL_PLAINTEXT://localhost:1", Neither),
    (
        "listeners=PLAINTEXT://localhost:1,CONTROLLER://localhost:2,SSL://localhost:3 KEYS TRUST",
        Neither,
    ),
    ("MAP=", Neither),
    ("MAP=PLAINTEXT:PLAINTEXT", Neither),
    ("MAP=CONTROLLER:PLAINTEXT", Neither),
    ("MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OTHER:TLS", Neither),
    ("MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,controller:SSL", Neither),
    ("MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,CONTROLLER:SSL KEYS TRUST", OnlyKafka),
    ("inter.broker.listener.name=CONTROLLER", Neither),
    ("inter.broker.listener.name=PLAINTEXT security.inter.broker.protocol=SSL", Neither),
    ("security.inter.broker.protocol=SSL", Neither),
    ("SECOND:SSL KEYS TRUST", Both),
    ("SECOND:SSL KEYS", OnlyKafka),
    ("SECOND:SSL KEYS TRUST ssl.client.auth=requierd", Neither),
    ("SECOND:SSL KEYS TRUST ssl.truststore.password=wrong", Neither),
    ("SECOND:SSL KEYS TRUST ssl.truststore.type=PKCS12", Both),
    ("SECOND:SSL KEYS TRUST ssl.truststore.type=PEM", Neither),
    ("SECOND:SSL KEYS TRUST ssl.truststore.type=BCFKS", Neither),
    ("SECOND:SSL KEYS ssl.truststore.location=FOLDER/own.pem ssl.truststore.type=JKS", Neither),
    (
        "SECOND:SSL KEYS ssl.truststore.location=FOLDER/trust.p12 ssl.truststore.password=SECRET",
        Both,
    ),
    (
        "SECOND:SSL KEYS ssl.truststore.location=FOLDER/trust.p12 ssl.truststore.password=wrong",
        Neither,
    ),
    ("SECOND:SSL KEYS ssl.truststore.location=FOLDER/open.p12 ssl.truststore.password=", Both),
    // Kafka starts with these two, and trusts nobody.
    ("SECOND:SSL KEYS ssl.truststore.location=FOLDER/trust.p12", OnlyKafka),
    ("SECOND:SSL KEYS ssl.truststore.location=FOLDER/open.p12", OnlyKafka),
    ("SECOND:SSL KEYS TRUST ssl.engine.factory.class=a.B", Neither),
    ("SECOND:SSL KEYS TRUST ssl.provider=BCJSSE", Neither),
    ("SECOND:SSL KEYS TRUST ssl.trustmanager.algorithm=spiffe", Neither),
    ("SECOND:SSL KEYS TRUST principal.builder.class=a.B", Neither),
    ("SECOND:SSL KEYS TRUST ssl.principal.mapping.rules=RULE:a/b/l", Neither),
    ("SECOND:SSL KEYS TRUST ssl.principal.mapping.rules=RULE:(?!a).*/b/", OnlyKafka),
    ("SECOND:SSL KEYS TRUST listener.name.Second.ssl.client.auth=required", OnlyKafka),
    ("SECOND:SSL KEYS TRUST ssl.client.auht=required", OnlyKafka),
    ("SECOND:SASL_SSL KEYS TRUST LOGIN", OnlyKafka),
    ("SECOND:SASL_SSL KEYS TRUST LOGIN listener.name.second.ssl.client.auth=required", Both),
    ("SECOND:SASL_PLAINTEXT", Neither),
    ("SECOND:SASL_PLAINTEXT LOGIN", Both),
    ("SECOND:SASL_PLAINTEXT LOGIN connections.max.reauth.ms=soon", Neither),
    (
        "SECOND:SASL_PLAINTEXT LOGIN listener.name.second.plain.sasl.server.callback.handler.class=PACKAGE.Mine",
        Neither,
    ),
    ("SECOND:PLAINTEXT LOGIN", OnlyKafka),
    ("SECOND:SASL_PLAINTEXT TOKENS sasl.oauthbearer.expected.audience=a", Neither),
    ("SECOND:SASL_PLAINTEXT TOKENS sasl.oauthbearer.expected.issuer=i", Neither),
    (
        "SECOND:SASL_PLAINTEXT TOKENS sasl.oauthbearer.expected.audience=a sasl.oauthbearer.expected.issuer=i",
        Both,
    ),
    (
        "SECOND:SASL_PLAINTEXT TOKENS sasl.oauthbearer.expected.audience=a sasl.oauthbearer.allow.unverified.issuer=true",
        Both,
    ),
    ("authorizer.classname=org.apache.kafka.metadata.authorizer.StandardAuthorizer", OnlyKafka),
    ("super.users=User:admin", OnlyKafka),
];

#[tokio::test]
async fn ferry_starts_with_no_listener_settings_that_kafka_refuses() -> Result<()> {
    let (folder, own) = (Scratch::new()?, Draft::authority("own").self_signed());
    folder.write("own.pem", own.key_store())?;
    folder.write("keys.json", Issuer::new("key").key_set())?;
    let stores = [
        ("JKS", "trust.jks", PASSWORD),
        ("PKCS12", "trust.p12", PASSWORD),
        ("PKCS12", "open.p12", ""),
    ];
    let mut questions = Vec::from(stores.map(|(kind, name, password)| {
        question(&["store", kind, &folder.file(name), password, &own.pem(), ""])
    }));
    let mut files = Vec::new();
    for (place, (case, _)) in CASES.iter().enumerate() {
        let lines = SHORTHANDS
            .iter()
            .fold(case.replace(' ', "\n"), |text, (word, lines)| text.replace(word, lines));
        let lines = lines
            .replace("FOLDER", &folder.path().display().to_string())
            .replace(
                "USERS",
                &format!(r#"{PLAIN_MODULE} required username=a password=b user_a=b;"#),
            )
            .replace("SECRET", PASSWORD);
        let text = format!("{NODE}\nlog.dirs={}\n{lines}\n", folder.file(&format!("data-{place}")));
        files.push(folder.write(&format!("{place}.properties"), text)?);
    }
    questions.extend(files.iter().map(|file| question(&["start", file])));
    let answers = judge(&questions).await?;

    let mut faults = Vec::new();
    for (((case, accepted), file), kafka) in CASES.iter().zip(&files).zip(&answers[stores.len()..])
    {
        // It checks the settings as a start does, and needs no ports.
        let mut format = Command::new(binary("ferry-broker")?);
        format.args(["format", "--config", file, "--cluster-id", "doors"]);
        let ferry = Process::run(format).await?;
        if [kafka.is_ok(), ferry.code == 0] != accepted.verdicts() {
            faults.push(format!(
                "{case}: Kafka {kafka:?}, Ferry {:?}, not {accepted:?}",
                ferry.text()
            ));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
