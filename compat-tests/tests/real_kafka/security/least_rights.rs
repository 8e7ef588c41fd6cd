//! Preflight, a worker, a fence of ACLs and a rollback, from a Kafka 2.1 that allows nothing by
//! default, with no more rights than the docs list.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use ferry_client::{Cluster, OffsetSpec, Properties};
use ferry_compat_tests::{Ferry, Isolation, KAFKA_2_1, Kafka, Playbook, Port, eventually};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::security::{
    Acl, AclFilter, Operation, QuotaEntity, ResourceType, ScramMechanism, WILDCARD,
};
use ferry_wire::{Offset, Timestamp, TopicPartition, topic_name};
use kafka_protocol::ResponseError::TopicAuthorizationFailed;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use super::rights::Holder;
use super::{AUTHORIZER, PASSWORD, PLAIN_MODULE, client_config, properties, wait_for_rights};

const PURPOSES: [&str; 6] = [
    "Every migration",
    "A fence of ACLs",
    "`copy_users`, `copy_quotas`",
    "`throttle`",
    "A rollback after the promotion",
    "Its transactions and gaps, and `mirror_back`",
];
const STEPS: &str = "preflight, copy_users, copy_quotas, throttle: 50MB, create_mirror, \
                     discover_topics, run: 'until test -e proven; do sleep 0.1; done', \
                     fence_source: {method: acls, quiet_for: 0s}, \
                     wait_for_zero_lag: {quiet_for: 0s}, verify_data, stop_mirror";
/// Kafka 2.1's newest.
const PRODUCE_VERSION: i16 = 7;

fn login(user: &str) -> Properties {
    let line = format!(r#"{PLAIN_MODULE} required username="{user}" password="{PASSWORD}";"#);
    properties(&[
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.jaas.config", &line),
    ])
}

fn client(port: &Port, user: &str) -> Result<Cluster> {
    Ok(Cluster::new(client_config(&port.address(), login(user))?))
}

async fn shop_writes(port: &Port, place: &TopicPartition, value: &str) -> Result<bool> {
    may_write(&client(port, "shop")?, place, value).await
}

/// Writes one record, and returns whether the client's rights let it.
pub(crate) async fn may_write(
    cluster: &Cluster,
    place: &TopicPartition,
    value: &str,
) -> Result<bool> {
    let mut batch = BatchBuilder::new(Timestamp::from(SystemTime::now()));
    let records = batch.push(None, Some(value.as_bytes())).finish();
    let data = vec![PartitionProduceData::default().with_records(Some(records.into()))];
    let topic = TopicProduceData::default().with_name(topic_name(&place.topic));
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000);
    let request = request.with_topic_data(vec![topic.with_partition_data(data)]);
    let connection = cluster.any_connection().await?;
    let reply = connection.send_at(&request, PRODUCE_VERSION).await?;
    let code = reply.responses[0].partition_responses[0].error_code;
    ensure!([0, TopicAuthorizationFailed.code()].contains(&code), "the write got error {code}");
    Ok(code == 0)
}

async fn stranger_sees(port: &Port, place: &TopicPartition) -> Result<bool> {
    let stranger = client(port, "stranger")?;
    match stranger.list_offsets(std::slice::from_ref(place), OffsetSpec::Latest).await.all() {
        Err(error) if error.kind() == Some(TopicAuthorizationFailed) => Ok(false),
        answer => Ok(answer.map(|_| true)?),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn there_and_back_from_kafka_2_1() -> Result<()> {
    let (old_port, new_port) = (Port::claim()?, Port::claim()?);
    let users =
        ["reader", "mover", "shop", "stranger"].map(|it| format!(r#"user_{it}="{PASSWORD}""#));
    let users = format!("{PLAIN_MODULE} required {};", users.join(" "));
    let common = [
        ("sasl.enabled.mechanisms", "PLAIN"),
        ("listener.name.login.plain.sasl.jaas.config", &users),
        ("allow.everyone.if.no.acl.found", "false"),
        ("super.users", "User:ANONYMOUS"),
    ];
    let kafka = Kafka::builder(KAFKA_2_1)
        .listener("LOGIN", &old_port.address())
        .set(
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,LOGIN:SASL_PLAINTEXT",
        )
        .set("authorizer.class.name", KAFKA_2_1.authorizer())
        .set_all(&common);
    let own = [
        ("authorizer.class.name", AUTHORIZER),
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_PLAINTEXT",
        ),
    ];
    let settings = [&common[..], &own].concat();
    let listeners = [format!("LOGIN://{}", new_port.address())];
    let (kafka, ferry) =
        tokio::try_join!(kafka.start(), Ferry::start_with_listeners(&listeners, &settings))?;
    let (old, new, orders) = (kafka.client(), ferry.client(), TopicPartition::new("orders", 0));
    old.create_topic("orders", 1, &[]).await?;
    old.writer(&[])?.write(&orders, ["a", "b", "c"].map(String::from)).await?;
    old.commit("billing", &orders, Offset(2)).await?;
    let identity = format!("SCRAM-SHA-256=[password={PASSWORD}],producer_byte_rate=5000000");
    kafka.configure("users", "shop", &identity).await?;

    let rights = |cluster, principal| {
        Holder { cluster, principal, topic: WILDCARD, playbook: Playbook::NAME }.acls(&PURPOSES)
    };
    let (mut on_source, mut on_destination) =
        (rights("source", "User:reader"), rights("destination", "User:mover"));
    on_source.push(Acl::allow("User:shop", Operation::Write, ResourceType::Topic, "orders"));
    // These are the further rights of a worker, from `docs/proof.md`.
    let workers = "ferry-migrate-move:workers";
    on_destination.push(Acl::allow("User:mover", Operation::Read, ResourceType::Group, workers));
    on_destination.extend([Operation::Create, Operation::Write].map(|operation| {
        Acl::allow("User:mover", operation, ResourceType::Topic, "__ferry_proof_move")
    }));
    old.cluster()?.create_acls(&on_source).await?;
    new.cluster()?.create_acls(&on_destination).await?;
    wait_for_rights(&old_port.address(), &login("reader"), &on_source).await?;
    wait_for_rights(&new_port.address(), &login("mover"), &on_destination).await?;

    let playbook = Playbook::from_yaml(&format!(
        "name: {}\n\
         source: {{bootstrap: '{}', config: reader.properties, zookeeper: '{}'}}\n\
         destination: {{bootstrap: '{}', config: mover.properties}}\n\
         steps: [{STEPS}]\n",
        Playbook::NAME,
        old_port.address(),
        kafka.metadata_address(),
        new_port.address()
    ))?;
    for user in ["reader", "mover"] {
        let settings = Vec::from_iter(login(user));
        playbook.folder().write_properties(&format!("{user}.properties"), &settings)?;
    }
    let worker = playbook.spawn_migrate(&["worker"])?;
    let says = async |text: &str| {
        let has_said = async || {
            ensure!(worker.stderr().contains(text), "{}", worker.stderr());
            Ok(())
        };
        eventually(text, has_said).await
    };
    says("taking 24 of the 24 shares").await?;
    let run = playbook.spawn_migrate(&["run"])?;
    says("found 3 records equal").await?;
    playbook.folder().write("proven", "")?;
    let output = run.wait().await?.success()?;
    ensure!(output.text().contains("workers have compared 3 records"), "{output}");
    worker.wait().await?.success()?;

    let admin = new.cluster()?;
    let copied = admin.describe_scram_users().await?;
    ensure!(copied.get("shop").is_some_and(|it| it.contains_key(&ScramMechanism::Sha256)));
    ensure!(admin.describe_quotas().await?.contains_key(&QuotaEntity::user("shop")));
    let both = BTreeSet::from_iter(on_source.iter().chain(&on_destination).cloned());
    ensure!(admin.describe_acls(&AclFilter::ALL).await? == both, "the ACLs differ");
    ensure!(new.committed("billing", &orders).await? == Some(Offset(2)));
    ensure!(!shop_writes(&old_port, &orders, "fenced").await?, "the source has no fence");
    ensure!(
        shop_writes(&new_port, &orders, "d").await? && shop_writes(&new_port, &orders, "e").await?
    );
    ensure!(!stranger_sees(&old_port, &orders).await? && !stranger_sees(&new_port, &orders).await?);
    new.commit("billing", &orders, Offset(4)).await?;
    let till = new.transactor("till").await?;
    till.begin()?;
    till.write(&orders, ["aborted"]).await?;
    till.abort().await?;

    playbook.migrate(&["rollback", "--yes"]).await?.success()?;
    ensure!(old.offsets(&orders).await?.end == Offset(7), "the offsets have shifted");
    ensure!(!shop_writes(&new_port, &orders, "fenced").await?, "the destination has no fence");
    ensure!(shop_writes(&old_port, &orders, "f").await?, "the source is still fenced");
    ensure!(
        old.values("orders", Isolation::ReadCommitted).await? == ["a", "b", "c", "d", "e", "f"]
    );
    ensure!(old.committed("billing", &orders).await? == Some(Offset(4)));
    let left = old.cluster()?.describe_acls(&AclFilter::ALL).await?;
    ensure!(left == BTreeSet::from_iter(on_source), "the source's ACLs have changed: {left:?}");
    ensure!(!stranger_sees(&old_port, &orders).await? && !stranger_sees(&new_port, &orders).await?);
    Ok(())
}
