//! TLS, logins and rights, with real Kafka as source, as client and as the judge of answers.

mod clients;
mod doors;
#[path = "../../../../broker/tests/node/security/issuer.rs"]
pub(crate) mod issuer;
mod kdc;
mod kerberos;
pub(crate) mod least_rights;
mod migration;
mod old_stores;
#[path = "../../../../migrate/tests/promise/rights.rs"]
pub(crate) mod rights;
mod secrets;
#[path = "../../../../broker/tests/node/security/walk.rs"]
#[allow(dead_code, reason = "only the broker's own test matches rows to advertised keys")]
mod walk;

use anyhow::{Result, ensure};
use ferry_client::{ClientConfig, Cluster, Connection, Properties};
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE, SCRAM_MODULE, Stores, properties};
use ferry_compat_tests::{FerryCluster, KAFKA_4_4, Kafka, Port, eventually};
use ferry_wire::security::{Acl, AclFilter};

const AUTHORIZER: &str = KAFKA_4_4.authorizer();

pub(crate) fn client_config(bootstrap: &str, mut settings: Properties) -> Result<ClientConfig> {
    settings.insert("bootstrap.servers".into(), bootstrap.into());
    Ok(ClientConfig::from_properties(&settings)?)
}

/// Three nodes with SASL_SSL for clients, and mutual TLS on INTERNAL and between controllers.
/// Returns them with a client for the super user `admin`.
async fn secured_ferry(stores: &Stores, more: &[(&str, &str)]) -> Result<(FerryCluster, Cluster)> {
    let users =
        format!(r#"{PLAIN_MODULE} required user_admin="{PASSWORD}" user_plain="{PASSWORD}";"#);
    let settings = [
        ("listener.security.protocol.map", "PLAINTEXT:SASL_SSL,INTERNAL:SSL,CONTROLLER:SSL"),
        ("ssl.keystore.location", &stores.file("broker.p12")),
        ("ssl.keystore.password", PASSWORD),
        ("ssl.truststore.location", &stores.file("trust.jks")),
        ("ssl.client.auth", "required"),
        ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-512"),
        ("listener.name.plaintext.plain.sasl.jaas.config", &users),
        ("authorizer.class.name", AUTHORIZER),
        ("super.users", "User:admin;User:CN=broker,O=Shop"),
    ];
    let ferry = FerryCluster::builder().set_all(&settings).set_all(more).spawn().await?;
    let admin = Cluster::new(client_config(&ferry.bootstrap(), stores.login("PLAIN", "admin"))?);
    eventually("a secured cluster", async || {
        ensure!(
            admin.metadata_for(&[]).await?.brokers.len() == FerryCluster::SIZE,
            "a broker is missing"
        );
        Ok(())
    })
    .await?;
    Ok((ferry, admin))
}

/// Returns once each broker takes this login, and has these ACLs.
pub(crate) async fn wait_for_rights(
    bootstrap: &str,
    settings: &Properties,
    acls: &[Acl],
) -> Result<()> {
    for broker in bootstrap.split(',') {
        let client = Cluster::new(client_config(broker, settings.clone())?);
        eventually("the rights", async || {
            let known = client.describe_acls(&AclFilter::ALL).await?;
            ensure!(acls.iter().all(|acl| known.contains(acl)), "an ACL is missing");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_table_of_rights_has_kafkas_answers() -> Result<()> {
    let (rows, port) = (walk::broker_rows(), Port::claim()?);
    let (users, acls) = walk::users(&rows);
    let kafka = Kafka::builder(KAFKA_4_4)
        .listener("LOGIN", &port.address())
        .set(
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_PLAINTEXT",
        )
        .set("sasl.enabled.mechanisms", "PLAIN")
        .set("listener.name.login.plain.sasl.jaas.config", &users)
        .set("authorizer.class.name", AUTHORIZER)
        .set("super.users", "User:ANONYMOUS")
        .start()
        .await?;
    walk::prepare(&kafka.client().cluster()?, &acls).await?;
    let log_in = async |user: &str| {
        let line =
            format!(r#"{PLAIN_MODULE} required username="{user}" password="{}";"#, walk::PASSWORD);
        let login = [
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "PLAIN"),
            ("sasl.jaas.config", &line),
        ];
        let config =
            client_config(&port.address(), properties(&login)).expect("the settings are sound");
        Connection::connect(&port.address(), &config).await.expect("the user can log in")
    };
    let faults = walk::walk(&rows, log_in).await;
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
