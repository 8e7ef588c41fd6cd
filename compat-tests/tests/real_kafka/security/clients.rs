//! Java and librdkafka log in by each mechanism, and Kafka's tools manage users, ACLs and quotas.

use anyhow::{Result, ensure};
use ferry_client::{NewTopic, Properties};
use ferry_compat_tests::{Java, KAFKA_4_4, Process, Scratch};
use ferry_wire::security::{ResourceType, ScramMechanism};

use super::issuer::Issuer;
use super::{PASSWORD, Stores, properties, secured_ferry};
use crate::clients::python;

const OAUTH_MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule";
const OAUTH_HANDLER: &str =
    "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler";
const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];

/// The first value of the topic `t`. Python's librdkafka has TLS, SCRAM and OAUTHBEARER, which the
/// one that Ferry links is built without.
async fn read_with_librdkafka(settings: &[(&str, &str)], token: &str) -> Result<String> {
    let mut command = python("librdkafka_login.py")?;
    command.arg(token).args(settings.iter().map(|(key, value)| format!("{key}={value}")));
    Ok(Process::run(command).await?.success()?.stdout)
}

#[tokio::test(flavor = "multi_thread")]
async fn real_clients_log_in_and_kafkas_tools_manage_them() -> Result<()> {
    let (stores, folder, issuer) = (Stores::make().await?, Scratch::new()?, Issuer::new("key"));
    let settings = [
        ("sasl.enabled.mechanisms", &*MECHANISMS.join(",")),
        (
            "sasl.oauthbearer.jwks.endpoint.url",
            &format!("file:{}", folder.write("keys.json", issuer.key_set())?),
        ),
        ("sasl.oauthbearer.expected.audience", Issuer::AUDIENCE),
        ("sasl.oauthbearer.expected.issuer", "us"),
        ("connections.max.reauth.ms", "4000"),
    ];
    let (ferry, admin) = secured_ferry(&stores, &settings).await?;
    admin.create_topics(&[NewTopic::new("t", 1, 3)]).await?;
    let file = |name: &str, mut settings: Properties| {
        settings.insert("bootstrap.servers".into(), ferry.bootstrap());
        folder.write_properties(name, &Vec::from_iter(settings))
    };
    let as_admin = file("admin", stores.login("PLAIN", "admin"))?;
    let tool = async |name: &str, line: &str| -> Result<String> {
        let tool = Java::tool(name).args([
            "--bootstrap-server",
            &ferry.bootstrap(),
            "--command-config",
            &as_admin,
        ]);
        Ok(tool.args(line.split(' ')).run().await?.success()?.text())
    };
    let user = "--entity-type users --entity-name plain";
    let add_user =
        format!("--alter {user} --add-config SCRAM-SHA-256=[iterations=8192,password={PASSWORD}]");
    let add_quota = format!("--alter {user} --add-config producer_byte_rate=1000000");
    // One at a time: removing a container blocks the task, and with it any other that it awaits.
    tool("ConfigCommand", &add_user).await?;
    tool("ConfigCommand", &add_quota).await?;
    tool(
        "AclCommand",
        "--add --allow-principal User:plain --producer --consumer --topic t --group *",
    )
    .await?;
    admin.set_scram_password("plain", ScramMechanism::Sha512, PASSWORD).await?;
    let describe = format!("--describe {user}");
    let users = tool("ConfigCommand", &describe).await?;
    let acls = tool("AclCommand", "--list --topic t").await?;
    ensure!(
        users.contains("SCRAM-SHA-256=iterations=8192")
            && users.contains("producer_byte_rate=1000000"),
        "{users}"
    );
    ensure!(
        acls.contains("principal=User:plain, host=*, operation=WRITE, permissionType=ALLOW"),
        "{acls}"
    );

    let token = issuer.token("plain", &[]);
    let token_url = format!("file:{}", folder.write("token", &token)?);
    let mut oauth = stores.sasl("OAUTHBEARER", &format!("{OAUTH_MODULE} required;"));
    oauth.extend(properties(&[
        ("sasl.oauthbearer.token.endpoint.url", &token_url),
        ("sasl.login.callback.handler.class", OAUTH_HANDLER),
    ]));
    let mut files = vec![file("OAUTHBEARER", oauth)?];
    for mechanism in &MECHANISMS[..3] {
        files.push(file(mechanism, stores.login(mechanism, "plain"))?);
    }
    let java = Java::new(KAFKA_4_4, "LogIn.java")
        .args([&token_url])
        .args(&files)
        .run()
        .await?
        .success()?;
    for mechanism in MECHANISMS {
        ensure!(java.stdout.contains(&format!("{mechanism} wrote, and logged in again")), "{java}");
    }

    let (bootstrap, authority) = (ferry.bootstrap(), stores.file("ca.pem"));
    for mechanism in MECHANISMS {
        let settings = [
            ("bootstrap.servers", &*bootstrap),
            ("group.id", "readers"),
            ("enable.auto.commit", "false"),
            ("security.protocol", "SASL_SSL"),
            ("ssl.ca.location", &authority),
            ("sasl.mechanism", mechanism),
            ("sasl.username", "plain"),
            ("sasl.password", PASSWORD),
        ];
        ensure!(read_with_librdkafka(&settings, &token).await? == "from Java\n");
    }

    let remove = format!("--alter {user} --delete-config SCRAM-SHA-256");
    tool("ConfigCommand", &remove).await?;
    tool("AclCommand", "--remove --force --topic t").await?;
    ferry_compat_tests::eventually("the removals", async || {
        ensure!(admin.describe_scram_users().await?["plain"].len() == 1);
        let acls = admin.describe_acls(&ferry_wire::security::AclFilter::ALL).await?;
        ensure!(acls.iter().all(|acl| acl.resource_type != ResourceType::Topic), "{acls:?}");
        Ok(())
    })
    .await
}
