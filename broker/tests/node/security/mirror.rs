//! A mirror's credentials, and its copies of the source's ACLs.

use std::collections::BTreeSet;

use ferry_client::Properties;
use ferry_wire::security::Operation::{All, Describe, DescribeConfigs, Read, Write};
use ferry_wire::security::ResourceType::{Cluster, Group, Topic};
use ferry_wire::security::{Acl, AclFilter, CLUSTER_NAME};

use super::sasl::PASSWORDS;
use super::{AUTHORIZER, Secured, login, properties};
use crate::support::{TestNode, eventually};

const DESTINATION: [(&str, &str); 5] = [
    AUTHORIZER,
    ("super.users", "User:ANONYMOUS"),
    ("mirror.metadata.refresh.interval.ms", "100"),
    ("mirror.state.topic.num.partitions", "1"),
    ("offsets.topic.num.partitions", "1"),
];

async fn acls(node: &TestNode) -> BTreeSet<Acl> {
    node.cluster.describe_acls(&AclFilter::ALL).await.unwrap()
}

/// Returns the destination's ACLs once a sync has seen all that was done before this call.
async fn synced(source: &TestNode, destination: &TestNode) -> BTreeSet<Acl> {
    let marker = [Acl::allow("User:marker", Read, Group, "marker")];
    source.cluster.create_acls(&marker).await.unwrap();
    eventually("a grant", async || acls(destination).await.contains(&marker[0]).then_some(()))
        .await;
    source.cluster.delete_acls(&marker).await.unwrap();
    eventually("a revocation", async || {
        Some(acls(destination).await).filter(|it| !it.contains(&marker[0]))
    })
    .await
}

#[tokio::test]
async fn acls_follow_the_source_but_for_those_that_are_not_the_mirrors() {
    let source = Secured::start("SASL_PLAINTEXT", &PASSWORDS).await.node;
    let destination = TestNode::with(&DESTINATION).await;
    for topic in ["frozen", "running", "stopped"] {
        source.create_topic(topic, 1, &[]).await;
    }
    let reader = |topic| Acl::allow("User:a", Read, Topic, topic);
    let copied = ["frozen", "running", "stopped", "both"].map(reader);
    source.cluster.create_acls(&copied).await.unwrap();
    source
        .cluster
        .create_acls(&[Acl::allow("User:old-admin", Read, Topic, "running")])
        .await
        .unwrap();
    destination.cluster.create_acls(&["both", "local"].map(reader)).await.unwrap();
    let settings =
        properties(&[("bootstrap.servers", &source.address), ("acls.exclude", ";;;;User:old-.*")]);
    destination.cluster.create_mirror("m", &settings).await.unwrap();
    destination.cluster.start_mirror("m", ".*", "").await.unwrap();
    let all = ["frozen", "running", "stopped", "both", "local"].map(reader);
    assert_eq!(synced(&source, &destination).await, all.into());

    let destination = destination.restart().await;
    destination
        .cluster
        .alter_mirror("m", &properties(&[("frozen.topics", "frozen")]))
        .await
        .unwrap();
    destination.cluster.stop_mirror("m", Some("stopped")).await.unwrap();
    let (deny, open) =
        (|it| Acl::deny("User:*", Write, Topic, it), |it| Acl::allow("User:*", All, Topic, it));
    // Another migration has put this topic here, and fences it on the source.
    destination.create_topic("moved", 1, &[]).await;
    let fences = [
        deny("frozen"),
        open("frozen"),
        deny("stopped"),
        deny("moved"),
        open("moved"),
        reader("__ferry-probe-1"),
    ];
    let others = [deny("stop").prefixed(), deny("*"), deny("running"), reader("*")];
    source.cluster.create_acls(&[&fences[..], &others].concat()).await.unwrap();
    source.cluster.delete_acls(&copied).await.unwrap();
    let expected = others.into_iter().chain(["both", "local"].map(reader)).collect();
    assert_eq!(synced(&source, &destination).await, expected);
}

#[tokio::test]
async fn a_grant_on_a_stopped_topic_stays_deleted_and_nothing_follows_the_last_stop() {
    let source = Secured::start("SASL_PLAINTEXT", &PASSWORDS).await.node;
    let often = [("metadata.log.max.record.bytes.between.snapshots", "1")];
    let destination = TestNode::with(&[&DESTINATION[..], &often].concat()).await;
    for topic in ["running", "stopped"] {
        source.create_topic(topic, 1, &[]).await;
    }
    let reader = |topic| Acl::allow("User:a", Read, Topic, topic);
    let grants = [reader("running"), reader("stopped"), reader("*"), reader("st").prefixed()];
    source.cluster.create_acls(&grants).await.unwrap();
    let settings =
        |rule| properties(&[("bootstrap.servers", &source.address), ("acls.include", rule)]);
    let refusal = destination.cluster.create_mirror("m", &settings("TOPICS")).await.unwrap_err();
    assert!(refusal.to_string().contains("acls.include: in `TOPICS`"), "{refusal}");
    destination.cluster.create_mirror("m", &settings("ANY;;ANY;ANY")).await.unwrap();
    destination.cluster.start_mirror("m", ".*", "").await.unwrap();
    destination.cluster.stop_mirror("m", Some("stopped")).await.unwrap();
    assert_eq!(acls(&destination).await, grants.clone().into());

    destination.cluster.delete_acls(&grants).await.unwrap();
    let destination = destination.restart().await;
    assert_eq!(synced(&source, &destination).await, [reader("running")].into());

    destination.cluster.stop_mirror("m", Some("running")).await.unwrap();
    source.cluster.delete_acls(&grants).await.unwrap();
    destination.cluster.sync_mirror_groups("m", None).await.unwrap();
    assert_eq!(acls(&destination).await, [reader("running")].into());
}

#[tokio::test]
async fn a_group_that_the_source_hides_keeps_its_offsets() {
    let source = Secured::start("SASL_PLAINTEXT", &PASSWORDS).await;
    let destination = TestNode::with(&DESTINATION).await;
    source.node.create_topic("t", 1, &[]).await;
    let (groups, partition) = (["g".to_owned()], ferry_wire::TopicPartition::new("t", 0));
    let offsets = ferry_client::GroupOffsets::from([(partition, Default::default())]);
    source.node.cluster.commit_offsets("g", &offsets).await.unwrap();
    let on_topic = [Read, DescribeConfigs].map(|it| Acl::allow("User:ann", it, Topic, "t"));
    let on_group = [Acl::allow("User:ann", Describe, Group, "g")];
    source.node.cluster.create_acls(&[&on_topic[..], &on_group].concat()).await.unwrap();
    let mut settings = login("PLAIN", "ann", "hunter2");
    settings.insert("bootstrap.servers".into(), source.address.clone());
    destination.cluster.create_mirror("m", &settings).await.unwrap();
    destination.cluster.start_mirror("m", "t", "").await.unwrap();
    let assert_synced = async || {
        destination.cluster.sync_mirror_groups("m", None).await.unwrap();
        let found = destination.cluster.committed_offsets(&groups).await.all().unwrap();
        assert_eq!(found["g"], offsets);
    };
    assert_synced().await;
    for right in [&on_group[..], &on_topic] {
        source.node.cluster.delete_acls(right).await.unwrap();
        assert_synced().await;
        source.node.cluster.create_acls(right).await.unwrap();
    }
}

#[tokio::test]
async fn a_source_that_loses_its_authorizer_revokes_nothing() {
    let ((_port, address), data) = (super::reserve_port(), tempfile::tempdir().unwrap());
    let start = async |more: &[(&str, &str)]| {
        let listeners = format!("PLAINTEXT://{address}");
        let settings = [&[("listeners", &*listeners)], more].concat();
        ferry_broker::Broker::start(
            ferry_broker::BrokerConfig::standalone(&data, settings).unwrap(),
        )
        .await
        .unwrap()
    };
    let (broker, destination) = tokio::join!(start(&DESTINATION), TestNode::with(&DESTINATION));
    let (source, grant) =
        (crate::support::Client::connect(&address).await, Acl::allow("User:a", Read, Topic, "t"));
    source.create_topic("t", 1, &[]).await;
    source.cluster.create_acls(std::slice::from_ref(&grant)).await.unwrap();
    destination
        .cluster
        .create_mirror("m", &properties(&[("bootstrap.servers", &address)]))
        .await
        .unwrap();
    destination.cluster.start_mirror("m", "t", "").await.unwrap();
    eventually("the grant", async || acls(&destination).await.contains(&grant).then_some(())).await;

    broker.shutdown().await.unwrap();
    let _broker = start(&[]).await;
    // A stop syncs once more before it returns.
    destination.cluster.stop_mirror("m", None).await.unwrap().group_sync.result().unwrap();
    assert_eq!(acls(&destination).await, [grant].into());
}

#[tokio::test]
async fn each_mirror_has_its_own_credentials_and_reads_only_what_the_broker_allows() {
    let source = Secured::start("SASL_PLAINTEXT", &PASSWORDS).await;
    let (allowed, private) =
        (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let (allowed_path, private_path) =
        (allowed.path().to_str().unwrap(), private.path().to_str().unwrap());
    std::fs::write(allowed.path().join("ann"), "hunter2\n").unwrap();
    std::fs::write(&private, "password=hunter2").unwrap();
    let providers = [
        ("config.providers", "dir,env,file"),
        ("config.providers.dir.param.allowed.paths", allowed_path),
    ];
    let destination = TestNode::with(&[&DESTINATION[..], &providers].concat()).await;
    let settings = |user, password: &str, more: &[(&str, &str)]| -> Properties {
        let address = properties(&[("bootstrap.servers", &source.address)]);
        [address, login("PLAIN", user, password), properties(more)].into_iter().flatten().collect()
    };
    let oauth =
        |url| [("sasl.mechanism", "OAUTHBEARER"), ("sasl.oauthbearer.token.endpoint.url", url)];
    let private_url = format!("file:{private_path}");
    for (refused, remedy) in [
        (settings("ann", "hunter3", &[]), "the password is wrong"),
        (
            settings("ann", &format!("${{file:{private_path}:password}}"), &[]),
            "file.param.allowed.paths",
        ),
        (settings("ann", "${env:PATH}", &[]), "env.param.allowlist.pattern"),
        (settings("ann", "x", &[("ssl.keystore.location", private_path)]), "mirror.allowed.paths"),
        (
            settings(
                "ann",
                "x",
                &[("sasl.jaas.config", &format!("K required keyTab='{private_path}';"))],
            ),
            "mirror.allowed.paths",
        ),
        (settings("ann", "x", &oauth(&private_url)), "mirror.allowed.paths"),
        (
            settings("ann", "x", &oauth(&format!("http://{}/", source.node.address))),
            "mirror.allowed.urls",
        ),
    ] {
        let error = destination.cluster.create_mirror("m", &refused).await.unwrap_err().to_string();
        assert!(error.contains(remedy) && !error.contains("hunter"), "{error}");
    }

    for (user, topic) in [("User:ann", "a"), ("User:bob", "b")] {
        source.node.create_topic(topic, 1, &[]).await;
        source.node.write(topic, 0, &[topic]).await;
        let on_topic =
            [Read, DescribeConfigs].map(|operation| Acl::allow(user, operation, Topic, topic));
        let on_cluster = Acl::allow(user, Describe, Cluster, CLUSTER_NAME);
        source.node.cluster.create_acls(&[&on_topic[..], &[on_cluster]].concat()).await.unwrap();
    }
    let as_ann = settings("ann", &format!("${{dir:{allowed_path}:ann}}"), &[]);
    for mirror in ["first", "second"] {
        destination.cluster.create_mirror(mirror, &as_ann).await.unwrap();
    }
    destination.cluster.alter_mirror("second", &login("PLAIN", "bob", "b")).await.unwrap();
    for (mirror, topic) in [("first", "a"), ("second", "b")] {
        let started = destination.cluster.start_mirror(mirror, ".*", "").await.unwrap().topics;
        assert_eq!(Vec::from_iter(started.iter().map(|it| &it.name)), [topic]);
        let partition = ferry_wire::TopicPartition::new(topic, 0);
        eventually("the copy", async || {
            let fetch = destination.cluster.fetch(
                &partition,
                ferry_wire::Offset(0),
                1000,
                ferry_client::Isolation::ReadUncommitted,
            );
            (crate::support::values(&fetch.await.ok()?.records) == [topic]).then_some(())
        })
        .await;
    }
}
