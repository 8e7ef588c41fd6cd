//! What the account must see on an old cluster that changes while a playbook runs.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ferry_client::{ClientConfig, Cluster};
use ferry_compat_tests::{
    Ferry, Java, KAFKA_2_1, KAFKA_2_8, KAFKA_4_4, Kafka, Output, Port, Scratch, eventually,
};
use ferry_wire::security::{
    ANY_USER, Acl, AclFilter, EntityName, Operation, QuotaEntity, ResourceType,
};
use ferry_wire::{Offset, TopicPartition};

use super::{events, migrate};

fn open_codes(output: &Output) -> BTreeSet<String> {
    events(output, "finding")
        .iter()
        .filter_map(|it| Some(it["code"].as_str()?.to_owned()))
        .collect()
}

async fn logs_in(port: &Port, user: &str, password: &str) -> Result<bool> {
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    let jaas = format!(r#"{module} required username="{user}" password="{password}";"#);
    let settings = [
        ("bootstrap.servers", &*port.address()),
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "SCRAM-SHA-256"),
        ("sasl.jaas.config", &jaas),
    ];
    let config =
        ClientConfig::from_properties(&settings.map(|(k, v)| (k.into(), v.into())).into())?;
    Ok(Cluster::new(config).metadata_for(&[]).await.is_ok())
}

async fn zookeeper_shell(kafka: &Kafka, commands: &str) -> Result<()> {
    let shell = Java::new(KAFKA_2_1, "org.apache.zookeeper.ZooKeeperMain");
    let shell =
        shell.args(["-server", &kafka.metadata_address()]).stdin(format!("{commands}\nquit\n"));
    shell.run().await?.success().map(drop)
}

#[tokio::test]
async fn users_follow_the_fence_grants_nothing_and_a_new_topic_of_the_same_length_shows()
-> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1)
        .set("authorizer.class.name", KAFKA_2_1.authorizer())
        .set("allow.everyone.if.no.acl.found", "false")
        .set("super.users", "User:ANONYMOUS")
        .set("quota.producer.default", "5000000");
    let settings =
        [("authorizer.class.name", KAFKA_4_4.authorizer()), ("super.users", "User:ANONYMOUS")];
    let (kafka, mut ferry) = tokio::try_join!(kafka.start(), Ferry::start_with(&settings))?;
    let (old, folder, orders) = (kafka.client(), Scratch::new()?, TopicPartition::new("orders", 0));
    let set_password = async |user, password| {
        kafka.configure("users", user, &format!("SCRAM-SHA-256=[password={password}]")).await
    };
    // No broker 9 has ever run, so this topic has never had a leader.
    let ghost = r#"create /brokers/topics/ghost {"version":1,"partitions":{"0":[0],"1":[9]}}"#;
    tokio::try_join!(
        set_password("gone", "one"),
        set_password("changed", "one"),
        zookeeper_shell(&kafka, ghost)
    )?;
    old.create_topic("orders", 1, &[]).await?;
    old.writer(&[])?.write(&orders, ["a", "b"]).await?;

    let playbook = format!(
        "name: m\nsource: {{bootstrap: '{}', zookeeper: '{}'}}\ndestination: {{bootstrap: '{}'}}\n\
         topics: {{exclude: ghost}}\nsteps: [preflight, copy_users, copy_quotas, create_mirror, \
         discover_topics, run: test -e go, fence_source: {{quiet_for: 0s}}, stop_mirror]",
        kafka.bootstrap(),
        kafka.metadata_address(),
        ferry.bootstrap()
    );
    folder.write("p.yaml", playbook)?;
    let output = migrate(&folder, &["run", "p.yaml"]).await?.exited(1)?;
    ensure!(output.stderr.contains("5 of 8 steps done"), "{}", output.stderr);
    let delete = zookeeper_shell(&kafka, "delete /config/users/gone");
    tokio::try_join!(delete, set_password("changed", "two"), set_password("added", "one"))?;
    folder.write("go", "")?;
    migrate(&folder, &["run", "p.yaml"]).await?.success()?;

    let fence = Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, "orders");
    assert_eq!(old.cluster()?.describe_acls(&AclFilter::ALL).await?, [fence].into());
    let any_client = QuotaEntity { client_id: Some(EntityName::Default), ..QuotaEntity::default() };
    assert_eq!(
        ferry.client().cluster()?.describe_quotas().await?[&any_client]["producer_byte_rate"],
        5e6
    );

    old.cluster()?.delete_topics(&["orders".to_owned()]).await?;
    eventually("the topic to be made again", async || old.create_topic("orders", 1, &[]).await)
        .await?;
    old.writer(&[])?.write(&orders, ["c", "d"]).await?;
    let output = migrate(&folder, &["run", "p.yaml"]).await?.exited(3)?;
    assert_eq!(open_codes(&output), ["topic_replaced".to_owned()].into());

    let port = super::add_sasl_listener(&mut ferry).await?;
    for (user, password, expected) in [
        ("gone", "one", false),
        ("changed", "one", false),
        ("changed", "two", true),
        ("added", "one", true),
    ] {
        assert_eq!(logs_in(&port, user, password).await?, expected, "{user} with {password}");
    }
    Ok(())
}

#[tokio::test]
async fn transactions_that_the_copy_cannot_see_hold_the_stop_up() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(KAFKA_2_8), Ferry::start())?;
    let (old, folder) = (kafka.client(), Scratch::new()?);
    let [orders, other] = ["orders", "other"].map(|topic| TopicPartition::new(topic, 0));
    for place in [&orders, &other] {
        old.create_topic(&place.topic, 1, &[]).await?;
    }
    let long = [("transaction.timeout.ms", "900000")];
    let hanging = old.transactor_with("hanging", &long).await?;
    hanging.begin()?;
    hanging.write(&orders, ["expired"]).await?;
    old.writer(&[])?.write(&orders, (0..500).map(|n| n.to_string())).await?;
    old.delete_records(&orders, Offset(1)).await?;
    old.commit("billing", &orders, Offset(100)).await?;
    let holder = old.transactor_with("holder", &long).await?;
    holder.begin()?;
    holder.write(&other, ["result"]).await?;
    holder.send_offset(&*old.consumer("billing", &[])?, &orders, Offset(500))?;

    let run = async |stop: &str| {
        let (source, destination) = (kafka.bootstrap(), ferry.bootstrap());
        let playbook = format!(
            "name: m\nsource: {{bootstrap: '{source}'}}\ndestination: {{bootstrap: '{destination}'}}\n\
             topics: {{include: orders}}\nsteps: [preflight, create_mirror, discover_topics, \
             wait_for_lag: {{below: 1}}, stop_mirror: {{{stop}}}]"
        );
        folder.write("p.yaml", playbook)?;
        migrate(&folder, &["run", "p.yaml"]).await
    };
    let producers = old.cluster()?.describe_producers(std::slice::from_ref(&orders)).await.all()?;
    let id =
        producers[&orders].iter().find(|it| it.transaction_start.is_some()).expect("it is open").id;
    let said = run("timeout: 1s").await?.exited(3)?.stderr;
    ensure!(said.contains(&format!("producer {id} has a hanging transaction")), "{said}");
    ensure!(said.contains(&format!("producer {id} has a transaction open")), "{said}");

    let said = run(&format!("timeout: 1s, abort_transactions: [{id}]")).await?.exited(3)?.stderr;
    ensure!(said.contains("which holds a group's offsets"), "{said}");
    holder.commit().await?;
    run(&format!("abort_transactions: [{id}]")).await?.success()?;
    assert_eq!(ferry.client().committed("billing", &orders).await?, Some(Offset(500)));
    Ok(())
}
