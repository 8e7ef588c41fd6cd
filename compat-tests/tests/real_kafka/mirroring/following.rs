//! What follows a real source besides its records: configs, ACLs and groups.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_client::{Cluster, ConfigResource, GroupType};
use ferry_compat_tests::{
    Ferry, Java, KAFKA_2_1, KAFKA_2_8, KAFKA_4_4, Kafka, Scratch, eventually,
};
use ferry_mirror::behaviour;
use ferry_wire::security::Operation::{Describe, Read, Write};
use ferry_wire::security::ResourceType::Topic;
use ferry_wire::security::{ANY_USER, Acl, AclFilter, Operation};
use ferry_wire::{NodeId, Offset, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest,
    TxnOffsetCommitRequest,
};

use super::{BRISK, mirror};

const AUTHORIZER: &str = "authorizer.class.name";
const ALLOW_EVERYONE: (&str, &str) = ("allow.everyone.if.no.acl.found", "true");

#[tokio::test]
async fn behaviour_acls_and_groups_follow_kafka_2_1() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1).brokers(2).set(AUTHORIZER, KAFKA_2_1.authorizer());
    let secured = [(AUTHORIZER, KAFKA_4_4.authorizer()), ("super.users", "User:ANONYMOUS")];
    let ferry = Ferry::start_with(&[&BRISK[..], &secured].concat()).await?;
    let kafka = kafka.set_all(&[ALLOW_EVERYONE]).start().await?;
    let (old, new) = (kafka.client(), ferry.client());
    let (source, copy) = (old.cluster()?, new.cluster()?);

    let odd = [
        ("retention.ms", "-2"),
        ("cleanup.policy", "delete, compact"),
        ("segment.bytes", "4096"),
        ("message.timestamp.difference.max.ms", "86400000"),
    ];
    old.create_topic_on("odd", &[&[0]], &odd).await?;
    old.create_topic_on("plain", &[&[0]], &[]).await?;
    old.create_topic_on("spread", &[&[0], &[1]], &[]).await?;
    let longer = [("log.retention.ms".into(), Some("999999999999".into()))].into();
    source.alter_configs(&[(ConfigResource::Broker(NodeId(1)), longer)].into()).await.all()?;
    mirror(&ferry, &kafka.bootstrap(), ".*", &[]).await?;
    for topic in ["odd", "plain"] {
        let theirs = behaviour(&old.topic_configs(topic).await?);
        let mut ours = behaviour(&new.topic_configs(topic).await?);
        // The broker that answered may be the one that does not lead it.
        let retention = ours.insert("retention.ms".into(), theirs["retention.ms"].clone());
        assert_eq!(ours, theirs, "{topic}");
        assert_eq!(retention.as_deref(), Some(if topic == "odd" { "-1" } else { "604800000" }));
    }
    let ahead = &new.topic_configs("plain").await?["message.timestamp.after.max.ms"];
    assert_eq!(*ahead, i64::MAX.to_string());
    eventually("the longer retention, and the disagreement", async || {
        ensure!(new.topic_configs("spread").await?["retention.ms"] == "999999999999");
        let errors = copy.describe_mirrors(Some("m")).await?.remove(0).refresh_errors;
        ensure!(errors.concat().contains("604800000 on broker 0"), "{errors:?}");
        Ok(())
    })
    .await?;

    // The wildcard grant keeps this client in, now that topics have ACLs.
    let ours = Acl::allow("User:ANONYMOUS", Operation::All, Topic, "*");
    let hide = Acl::deny("User:ANONYMOUS", Describe, Topic, "__consumer_offsets");
    let revoked = Acl::allow("User:a", Read, Topic, "*");
    let denial = Acl::deny("User:b", Read, Topic, "*");
    let holds = async |acls: &[&Acl]| {
        eventually("the ACLs", async || {
            let found = copy.describe_acls(&AclFilter::ALL).await?;
            ensure!(found.iter().eq(BTreeSet::from_iter(acls.iter().copied())), "{found:?}");
            Ok(())
        })
        .await
    };
    source.create_acls(&[ours.clone(), revoked.clone()]).await?;
    holds(&[&ours, &revoked]).await?;
    copy.stop_mirror("m", Some("odd")).await?;
    source.create_acls(&[Acl::deny(ANY_USER, Write, Topic, "odd")]).await?;
    source.create_acls(&[denial.clone(), hide.clone()]).await?;
    source.delete_acls(&[revoked]).await?;
    holds(&[&ours, &denial, &hide]).await?;
    eventually("the offsets topic to be hidden", async || {
        ensure!(source.metadata_for(&["__consumer_offsets".into()]).await.is_err());
        Ok(())
    })
    .await?;

    assert_eq!(source.list_groups().await?, BTreeSet::new());
    // Consecutive names fall on all four partitions of the offsets topic.
    let groups = BTreeSet::from(["g1", "g2", "g3", "g4"].map(String::from));
    for group in &groups {
        old.commit(group, &TopicPartition::new("plain", 0), Offset(0)).await?;
    }
    assert_eq!(source.list_groups().await?, groups);
    kafka.broker(1)?.stop().await?;
    let impatient = source.with_timeout(Duration::from_secs(1));
    let listing = eventually("the broker to be gone", async || {
        ensure!(impatient.metadata_for(&[]).await?.brokers.len() == 1);
        Ok(impatient.survey_groups().await?)
    })
    .await?;
    assert_eq!(listing.groups.len(), 2);
    let gap = listing.gap.and_then(|gap| gap.kind());
    assert_eq!(gap, Some(ResponseError::CoordinatorNotAvailable));
    assert!(impatient.list_groups().await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_stop_tells_of_offsets_in_an_open_transaction() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_2_8).await?, Ferry::start().await?);
    let (old, new) = (kafka.client(), ferry.client());
    let (source, copy) = (old.cluster()?, new.cluster()?);
    let partitions = ["a", "b"].map(|topic| TopicPartition::new(topic, 0));
    for partition in &partitions {
        old.create_topic(&partition.topic, 1, &[]).await?;
        old.writer(&[])?.write(partition, ["x", "y"]).await?;
    }
    // The transaction's offset on "b" is the group's first there.
    old.commit("g", &partitions[0], Offset(1)).await?;
    mirror(&ferry, &kafka.bootstrap(), ".*", &[]).await?;
    let commit = send_offsets(&source, &partitions).await?;
    let pending = source.pending_offsets(&["g".into()], &partitions).await.all()?;
    assert_eq!(pending, BTreeMap::from([("g".into(), partitions.clone().into())]));

    ferry.caught_up(&old, "a").await?;
    let stopped = copy.stop_mirror("m", Some("a")).await?;
    let status = stopped.groups[0].status.result().map_err(|error| error.kind);
    assert_eq!(status, Err(ResponseError::UnstableOffsetCommit));
    assert_eq!(new.committed("g", &partitions[0]).await?, Some(Offset(1)));

    ferry.caught_up(&old, "b").await?;
    let (stopped, _) = tokio::try_join!(copy.stop_mirror("m", Some("b")), source.send(&commit))?;
    assert_eq!(stopped.groups[0].status.result(), Ok(()));
    assert_eq!(new.committed("g", &partitions[1]).await?, Some(Offset(2)));
    Ok(())
}

/// Opens a transaction that moves the group "g" to offset 2. Returns the request that commits it.
async fn send_offsets(broker: &Cluster, partitions: &[TopicPartition]) -> Result<EndTxnRequest> {
    let name = || text("mover");
    let producer = eventually("a producer id", async || {
        broker.send(&FindCoordinatorRequest::default().with_key(name()).with_key_type(1)).await?;
        let request = InitProducerIdRequest::default().with_transactional_id(Some(name().into()));
        let reply = broker.send(&request.with_transaction_timeout_ms(900_000)).await?;
        ensure!(reply.error_code == 0, "error {}", reply.error_code);
        Ok(reply)
    })
    .await?;
    let (id, epoch) = (producer.producer_id, producer.producer_epoch);
    let add = AddOffsetsToTxnRequest::default().with_transactional_id(name().into());
    let add = add.with_producer_id(id).with_producer_epoch(epoch).with_group_id(text("g").into());
    ensure!(broker.send(&add).await?.error_code == 0);
    let topics = partitions.iter().map(|partition| {
        let offset = TxnOffsetCommitRequestPartition::default().with_committed_offset(2);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(topic_name(&partition.topic));
        topic.with_partitions(vec![offset])
    });
    let offsets = TxnOffsetCommitRequest::default().with_transactional_id(name().into());
    let offsets = offsets.with_producer_id(id).with_producer_epoch(epoch);
    broker.send(&offsets.with_group_id(text("g").into()).with_topics(topics.collect())).await?;
    let end = EndTxnRequest::default().with_transactional_id(name().into()).with_committed(true);
    Ok(end.with_producer_id(id).with_producer_epoch(epoch))
}

#[tokio::test]
async fn share_and_streams_groups_are_seen_with_their_topics() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_4_4).set("share.coordinator.state.topic.num.partitions", "1");
    let (kafka, state) = (kafka.start().await?, Scratch::new()?);
    let (client, bootstrap) = (kafka.client(), kafka.bootstrap());
    let source = client.cluster()?;
    for topic in ["jobs", "words", "counts"] {
        client.create_topic(topic, 1, &[]).await?;
    }
    let worker = Java::tool("consumer.ConsoleShareConsumer").args([
        "--bootstrap-server",
        &bootstrap,
        "--topic",
        "jobs",
        "--group",
        "queue",
    ]);
    let application = Java::new(KAFKA_4_4, "CountWords.java")
        .jvm_options("-Dgroup.protocol=streams")
        .args([&bootstrap, &state.file("state"), "words", "counts"]);
    let (worker, application) = (worker.spawn().await?, application.spawn().await?);
    let names = ["count-words", "queue", "unknown"].map(String::from);
    let describe = async || anyhow::Ok(source.describe_groups(&names).await.all()?);
    let groups = application
        .until("both groups to know their topics", async || {
            let groups = describe().await?;
            groups["count-words"]
                .members
                .first()
                .and_then(|it| it.topics.as_ref())
                .context("none")?;
            ensure!(!groups["queue"].share_topics.is_empty(), "{groups:?}");
            Ok(groups)
        })
        .await?;
    let seen = |group: &str| {
        (groups[group].group_type, ["jobs", "words"].map(|it| groups[group].may_consume(it)))
    };
    assert_eq!(seen("queue"), (GroupType::Share, [true, false]));
    assert_eq!(seen("count-words"), (GroupType::Streams, [false, true]));
    assert_eq!(groups["unknown"].state, "Dead");
    assert!(source.list_groups().await?.iter().eq(&names[..2]));
    assert!(source.committed_offsets(&names).await.all()?["queue"].is_empty());
    let jobs = [TopicPartition::new("jobs", 0)];
    assert!(source.pending_offsets(&names, &jobs).await.all()?["queue"].is_empty());

    worker.stop().await?;
    eventually("an empty share group that keeps its positions", async || {
        let queue = &describe().await?["queue"];
        ensure!(queue.members.is_empty() && queue.share_topics.contains("jobs"), "{queue:?}");
        Ok(())
    })
    .await
}
