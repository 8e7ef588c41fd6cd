//! A cluster that has only Kerberos and delegation tokens, with MIT's KDC and Kafka's own clients.

use anyhow::{Context, Result, ensure};
use ferry_client::{Cluster, NewTopic, Properties};
use ferry_compat_tests::{FerryCluster, Java, KAFKA_4_4, Scratch, eventually};
use ferry_wire::security::{Acl, Operation, ResourceType};

use super::kdc::Kdc;
use super::{AUTHORIZER, PASSWORD, SCRAM_MODULE, client_config, properties};

#[tokio::test(flavor = "multi_thread")]
async fn java_logs_in_with_a_ticket_and_then_with_the_token_that_it_gets() -> Result<()> {
    let (kdc, folder) = (Kdc::start().await?, Scratch::new()?);
    let settings = [
        (
            "listener.security.protocol.map",
            "PLAINTEXT:SASL_PLAINTEXT,INTERNAL:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        ),
        ("sasl.jaas.config", &kdc.jaas("broker.keytab", "kafka/127.0.0.1")),
        ("sasl.kerberos.service.name", "kafka"),
        ("sasl.kerberos.krb5.conf", &kdc.conf()),
        (
            "sasl.kerberos.principal.to.local.rules",
            "RULE:[1:$1@$0](kerb.*)s/eros@.*/-user/U,DEFAULT",
        ),
        // Java asks for a ticket under the name that the address resolves to.
        (
            "listener.name.plaintext.gssapi.sasl.jaas.config",
            &kdc.jaas("broker.keytab", "kafka/localhost"),
        ),
        ("listener.name.plaintext.sasl.enabled.mechanisms", "GSSAPI,SCRAM-SHA-256"),
        (
            "listener.name.plaintext.scram-sha-256.sasl.jaas.config",
            &format!("{SCRAM_MODULE} required;"),
        ),
        ("listener.name.plaintext.connections.max.reauth.ms", "3000"),
        ("delegation.token.secret.key", PASSWORD),
        ("authorizer.class.name", AUTHORIZER),
        ("super.users", "User:kafka"),
    ];
    let mut ferry = FerryCluster::builder().set_all(&settings).spawn().await?;
    let login = |mechanism, line: &str| {
        properties(&[
            ("bootstrap.servers", &ferry.bootstrap()),
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.kerberos.service.name", "kafka"),
            ("sasl.mechanism", mechanism),
            ("sasl.jaas.config", line),
        ])
    };
    let node = ferry_client::read_properties(ferry.nodes[0].config_file())?;
    let internal = node["listeners"]
        .split(',')
        .find_map(|it| it.strip_prefix("INTERNAL://"))
        .context("no listener")?;
    let mut as_node = login("GSSAPI", &node["sasl.jaas.config"]);
    as_node.insert("sasl.kerberos.krb5.conf".into(), kdc.conf());
    let admin = Cluster::new(client_config(internal, as_node)?);
    eventually("a cluster over Kerberos", async || {
        ensure!(
            admin.metadata_for(&[]).await?.brokers.len() == FerryCluster::SIZE,
            "a broker is missing"
        );
        Ok(())
    })
    .await?;
    admin
        .create_acls(&[Acl::allow("User:KERB-USER", Operation::Write, ResourceType::Topic, "t")])
        .await?;
    admin.create_topics(&[NewTopic::new("t", 1, 3)]).await?;

    let file =
        |name, settings: Properties| folder.write_properties(name, &Vec::from_iter(settings));
    let by_ticket = file("ticket", login("GSSAPI", &kdc.jaas("client.keytab", "kerberos")))?;
    let java_options = format!("-XX:TieredStopAtLevel=1 -Djava.security.krb5.conf={}", kdc.conf());
    let tool = async |line: &str| {
        let tool = Java::tool("DelegationTokenCommand").jvm_options(&java_options);
        let tool =
            tool.args(["--bootstrap-server", &ferry.bootstrap(), "--command-config", &by_ticket]);
        anyhow::Ok(tool.args(line.split(' ')).run().await?.success()?.stdout)
    };
    let created = tool("--create --max-life-time-period -1").await?;
    let row = created.lines().find(|line| line.contains("User:KERB-USER")).context("no token")?;
    let [id, hmac, ..] = Vec::from_iter(row.split_whitespace())[..] else {
        anyhow::bail!("{created}")
    };
    let line =
        format!(r#"{SCRAM_MODULE} required username="{id}" password="{hmac}" tokenauth="true";"#);
    let by_token = file("token", login("SCRAM-SHA-256", &line))?;

    let writer = Java::new(KAFKA_4_4, "LogIn.java").jvm_options(&java_options);
    let written = writer.args(["", &by_ticket, &by_token]).run().await?.success()?;
    ensure!(written.stdout.matches("wrote, and logged in again").count() == 2, "{written}");
    ensure!(tool("--describe --owner-principal User:KERB-USER").await?.contains(hmac));
    tool(&format!("--expire --expiry-time-period -1 --hmac {hmac}")).await?;

    // The lines that the check prints make the config one that it accepts.
    ferry.nodes[2].stop().await?;
    let check = ferry.nodes[2].handover_with(&["--check"]).await?;
    let config = ferry.nodes[2].config_file();
    std::fs::write(&config, std::fs::read_to_string(&config)? + &check.stdout)?;
    ferry.nodes[2].handover().await?.success()?;
    ensure!(
        ferry.nodes.iter().all(|node| !node.log().contains(PASSWORD) && !node.log().contains(hmac))
    );
    Ok(())
}
