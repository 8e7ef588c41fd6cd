//! With TLS, logins and ACLs, and no more rights than `docs/security.md` lists, nobody can do
//! through Ferry what the source would refuse them.

use anyhow::{Context, Result, ensure};
use ferry_client::{Cluster, CommittedOffset, Properties};
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE, Stores};
use ferry_compat_tests::{
    Client, Ferry, Isolation, KAFKA_2_1, KAFKA_3_9, KAFKA_4_4, Kafka, Playbook, Port, Version,
    eventually,
};
use ferry_wire::security::{Acl, CLUSTER_NAME, Operation, ResourceType, WILDCARD};
use ferry_wire::{Offset, TopicPartition, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FindCoordinatorRequest, InitProducerIdRequest};

use crate::security::least_rights::may_write;
use crate::security::rights::Holder;
use crate::security::{client_config, wait_for_rights};

const PURPOSES: [&str; 3] = ["Every migration", "`forward_clients`", "A fence of ACLs"];
const STEPS: &str = "create_mirror, discover_topics, forward_clients, \
                     run: 'test -e moved || ! touch moved', switch_over, verify_data, \
                     verify_groups, verify_acls";

#[tokio::test(flavor = "multi_thread")]
async fn from_kafka_2_1() -> Result<()> {
    move_secured(KAFKA_2_1).await
}

#[tokio::test(flavor = "multi_thread")]
async fn from_kafka_3_9() -> Result<()> {
    move_secured(KAFKA_3_9).await
}

async fn move_secured(version: Version) -> Result<()> {
    let (stores, old_port, new_port) = (Stores::make().await?, Port::claim()?, Port::claim()?);
    let users = ["mirror", "mover", "shop", "guest"].map(|it| format!(r#"user_{it}="{PASSWORD}""#));
    let common = [
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_SSL",
        ),
        ("ssl.keystore.location", &stores.file("broker.jks")),
        ("ssl.keystore.password", PASSWORD),
        ("ssl.key.password", PASSWORD),
        ("sasl.enabled.mechanisms", "PLAIN"),
        (
            "listener.name.login.plain.sasl.jaas.config",
            &format!("{PLAIN_MODULE} required {};", users.join(" ")),
        ),
        ("super.users", "User:ANONYMOUS"),
    ];
    let kafka = Kafka::builder(version).listener("LOGIN", &old_port.address()).set_all(&common);
    let kafka = kafka.set("authorizer.class.name", version.authorizer()).start();
    let settings = [&common[..], &[("authorizer.class.name", KAFKA_4_4.authorizer())]].concat();
    let listeners = [format!("LOGIN://{}", new_port.address())];
    let (kafka, ferry) =
        tokio::try_join!(kafka, Ferry::start_with_listeners(&listeners, &settings))?;
    let (old, new, orders) = (kafka.client(), ferry.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &[]).await?;
    old.writer(&[])?.write(&orders, ["old"]).await?;

    let rights = |cluster, principal| {
        Holder { cluster, principal, topic: WILDCARD, playbook: Playbook::NAME }.acls(&PURPOSES)
    };
    let all_of = |user| {
        [
            Acl::allow(user, Operation::All, ResourceType::Topic, "orders"),
            Acl::allow(user, Operation::Read, ResourceType::Group, "billing"),
            Acl::allow(user, Operation::Write, ResourceType::TransactionalId, "till"),
            Acl::allow(user, Operation::IdempotentWrite, ResourceType::Cluster, CLUSTER_NAME),
        ]
    };
    let on_source = [rights("source", "User:mirror"), all_of("User:shop").into()].concat();
    // Only the destination has the guest's rights.
    let on_destination =
        [rights("destination", "User:mover"), all_of("User:guest").into()].concat();
    let login = |user| stores.login("PLAIN", user);
    old.cluster()?.create_acls(&on_source).await?;
    new.cluster()?.create_acls(&on_destination).await?;
    wait_for_rights(&old_port.address(), &login("mirror"), &on_source).await?;
    let playbook = Playbook::from_yaml(&format!(
        "name: {}\nsource: {{bootstrap: '{}', config: mirror.properties}}\n\
         destination: {{bootstrap: '{}', config: mover.properties}}\nsteps: [{STEPS}]\n",
        Playbook::NAME,
        old_port.address(),
        new_port.address()
    ))?;
    for user in ["mirror", "mover"] {
        playbook
            .folder()
            .write_properties(&format!("{user}.properties"), &Vec::from_iter(login(user)))?;
    }
    let forwarded = playbook.migrate(&["run"]).await?.exited(1)?.text();
    ensure!(forwarded.contains("can now use either cluster"), "{forwarded}");

    let user = |name| User { port: &new_port, settings: login(name) };
    let (shop, guest) = (user("shop"), user("guest"));
    ensure!(shop.tries(&orders).await? == [true; 3] && guest.tries(&orders).await? == [false; 3]);
    ensure!(old.committed("billing", &orders).await? == Some(Offset(1)));
    let anonymous = new.writer(&[])?.write(&orders, ["from nobody"]).await;
    ensure!(anonymous.is_err(), "a client with no login has written as the mirror's user");

    old.cluster()?.delete_acls(&all_of("User:shop")).await?;
    eventually("the source's refusal to hold here too", async || {
        ensure!(shop.tries(&orders).await? == [false; 3]);
        Ok(())
    })
    .await?;
    old.cluster()?.create_acls(&all_of("User:shop")).await?;
    playbook.migrate(&["run"]).await?.success()?;
    ensure!(shop.tries(&orders).await? == [true; 3]);
    let direct = User { port: &old_port, settings: login("shop") };
    ensure!(!direct.tries(&orders).await?[0], "the source has no fence");
    let count = async |client: &Client| client.values("orders", Isolation::ReadCommitted).await;
    ensure!(count(&new).await?.len() == count(&old).await?.len() + 1);
    Ok(())
}

struct User<'a> {
    port: &'a Port,
    settings: Properties,
}

impl User<'_> {
    /// Returns whether it may write, commit, and take the transactional id.
    async fn tries(&self, partition: &TopicPartition) -> Result<[bool; 3]> {
        let cluster = Cluster::new(client_config(&self.port.address(), self.settings.clone())?);
        let is_allowed = |error: Option<ResponseError>| match error {
            None => Ok(true),
            Some(error) if format!("{error:?}").ends_with("AuthorizationFailed") => Ok(false),
            Some(error) => Err(anyhow::Error::from(error)),
        };
        let wrote = may_write(&cluster, partition, "a record").await?;
        let offset =
            CommittedOffset { offset: Offset(1), leader_epoch: None, metadata: String::new() };
        let committed =
            cluster.commit_offsets("billing", &[(partition.clone(), offset)].into()).await;
        let committed = committed.err().map(|it| it.kind().context(it)).transpose()?;
        let find = FindCoordinatorRequest::default().with_key(text("till")).with_key_type(1);
        let init = InitProducerIdRequest::default()
            .with_transactional_id(Some(text("till").into()))
            .with_transaction_timeout_ms(60_000);
        let took = eventually("the transaction's coordinator", async || {
            let connection = cluster.any_connection().await?;
            connection.send_at(&find, 2).await?;
            is_allowed(ResponseError::try_from_code(connection.send_at(&init, 1).await?.error_code))
        });
        Ok([wrote, is_allowed(committed)?, took.await?])
    }
}
