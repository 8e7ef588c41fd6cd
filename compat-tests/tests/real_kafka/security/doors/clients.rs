//! Clients knock at the same listeners of a real Kafka and of Ferry. Each case has a topic that only
//! its expected name may describe, so the answer to Metadata tells who the broker takes it for.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferry_client::{Connection, Properties};
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE, properties};
use ferry_compat_tests::{Ferry, KAFKA_4_4, Kafka, Port, Scratch};
use ferry_wire::security::{Acl, Operation, ResourceType};
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;

use super::super::{AUTHORIZER, client_config, wait_for_rights};
use super::Accepted::{self, Both, Neither};
use super::certificate::*;
use super::chains::{Chains, EMAIL_ADDRESS};
use super::{borrowed, judge, question};

const ANONYMOUS: &str = "ANONYMOUS";
const LOOPBACK: [u8; 4] = [127, 0, 0, 1];

struct Knock {
    what: String,
    listener: &'static str,
    settings: Properties,
    name: &'static str,
    accepted: Accepted,
}

#[derive(Default)]
struct Plan {
    /// Their names and protocols.
    listeners: Vec<(&'static str, &'static str)>,
    settings: Vec<(String, String)>,
    knocks: Vec<Knock>,
    /// In PEM.
    root: String,
}

impl Plan {
    fn listen(&mut self, name: &'static str, protocol: &'static str, settings: &[(&str, &str)]) {
        self.listeners.push((name, protocol));
        let prefixed = |(key, value): &(&str, &str)| {
            (format!("listener.name.{name}.{key}"), value.to_string())
        };
        self.settings.extend(settings.iter().map(prefixed));
    }

    /// At the listener that was added last.
    fn knock(
        &mut self,
        what: &str,
        (shown, more): (Option<&Certificate>, &[(&str, &str)]),
        name: &'static str,
        accepted: Accepted,
    ) {
        let (listener, protocol) = self.listeners[self.listeners.len() - 1];
        let key = shown.map(Certificate::key_store).unwrap_or_default();
        let own = [
            ("security.protocol", protocol),
            ("ssl.truststore.certificates", &self.root),
            ("ssl.keystore.key", &key),
        ];
        let settings = properties(&[&own, more].concat());
        self.knocks.push(Knock { what: what.into(), listener, settings, name, accepted });
    }

    fn show(&mut self, what: &str, shown: &Certificate, name: &'static str, accepted: Accepted) {
        self.knock(what, (Some(shown), &[]), name, accepted);
    }
}

/// Every chain at each type of store, and a key's entry in a trust store.
async fn add_stores(plan: &mut Plan, chains: &Chains, folder: &Scratch) -> Result<()> {
    let (root, trusted) = (&chains.root, &*chains.trusted);
    let holder = Draft::leaf("holder").issued_by(root);
    let mut stores = Vec::new();
    for (name, kind) in [
        ("inline", "PEM"),
        ("pem", "PEM"),
        ("jks", "JKS"),
        ("pkcs12", "PKCS12"),
        ("jks_key", "JKS"),
        ("pkcs12_key", "PKCS12"),
    ] {
        let path = folder.write(name, trusted)?;
        let mut settings = vec![("ssl.truststore.type", kind)];
        settings.push(if name == "inline" {
            ("ssl.truststore.certificates", trusted)
        } else {
            ("ssl.truststore.location", &path)
        });
        settings.extend((kind != "PEM").then_some(("ssl.truststore.password", PASSWORD)));
        plan.listen(name, "SSL", &settings);
        plan.knock("no certificate", (None, &[]), ANONYMOUS, Neither);
        if name.ends_with("_key") {
            stores.push(question(&[
                "store",
                kind,
                &path,
                PASSWORD,
                &holder.pem(),
                &holder.key_base64(),
            ]));
            plan.show("the key's holder", &holder, "CN=holder", Both);
            plan.show("from the holder", &Draft::leaf("admin").issued_by(&holder), "", Neither);
            plan.show("from the holder's root", &Draft::leaf("admin").issued_by(root), "", Neither);
            continue;
        }
        stores.extend(
            (kind != "PEM").then(|| question(&["store", kind, &path, PASSWORD, trusted, ""])),
        );
        for case in &chains.cases {
            plan.show(case.what, &case.shown, case.name, case.as_client);
        }
    }
    let written = judge(&stores).await?;
    ensure!(written.iter().all(Result::is_ok), "{written:?}");
    Ok(())
}

fn add_names(plan: &mut Plan, root: &Certificate) {
    let common = |tag, value: &[u8]| attribute(COMMON_NAME, tag, value);
    let standard = |number, value: &[u8]| attribute(&[0x55, 4, number], UTF8, value);
    let pilot = |number, value: &[u8]| {
        attribute(&[9, 0x92, 0x26, 0x89, 0x93, 0xf2, 0x2c, 100, 1, number], 0x16, value)
    };
    let large_arc = [&[0x69][..], &[0x81; 10], &[0]].concat();
    for (parts, name) in [
        (vec![common(0x14, b"svc_orders")], "CN=svc_orders"),
        (vec![common(0x14, b"M\xfcller")], "CN=Müller"),
        (vec![common(0x14, "é".as_bytes())], "CN=Ã©"),
        (vec![common(0x1e, b"\0a\x04\x16")], "CN=aЖ"),
        (vec![common(0x1c, b"\0\0\0a")], "CN=#1c0400000061"),
        (vec![common(0x13, b"a_b@c")], "CN=a_b@c"),
        (vec![common(0x16, b"a\xe9")], "CN=aé"),
        (vec![common(0x1b, b"general")], "CN=general"),
        (vec![common(0x12, b"12")], "CN=#12023132"),
        (vec![common(0x1a, b"a")], "CN=#1a0161"),
        (vec![common(UTF8, "Ж😀".as_bytes())], "CN=Ж😀"),
        (vec![common(UTF8, b"a\xffb")], "CN=a\u{fffd}b"),
        (vec![common(UTF8, br#"a,=+<>#;"\/b"#)], r#"CN=a\,\=\+\<\>\#\;\"\\/b"#),
        (vec![common(UTF8, b"  a  b \r")], "CN=\\ \\ a  b\\ \\\r"),
        (vec![common(UTF8, b"admin\0\n")], "CN=admin\\00\n"),
        (vec![common(UTF8, b"")], "CN="),
        (
            vec![standard(10, b"o"), [standard(11, b"long"), common(UTF8, b"a")].concat()],
            "OU=long+CN=a,O=o",
        ),
        (
            [6, 8, 7, 9, 10, 11].map(|it| standard(it, b"xy")).into(),
            "OU=xy,O=xy,STREET=xy,L=xy,ST=xy,C=xy",
        ),
        (vec![pilot(25, b"test"), pilot(25, b"a"), pilot(1, b"ann")], "UID=ann,DC=a,DC=test"),
        (vec![attribute(EMAIL_ADDRESS, 0x16, b"a@b")], "1.2.840.113549.1.9.1=#1603614062"),
        (vec![standard(5, b"1"), standard(12, b"t")], "2.5.4.12=#0c0174,2.5.4.5=#0c0131"),
        (vec![attribute(&[0x88, 0x37, 1], UTF8, b"a")], "2.999.1=#0c0161"),
        (vec![attribute(&large_arc, UTF8, b"a")], "2.25.1189887617730934227072=#0c0161"),
    ] {
        plan.show(name, &Draft::with_subject(&parts).no_authority().issued_by(root), name, Both);
    }
}

/// Names, and what a listener's own keys change.
fn add_listeners(plan: &mut Plan, root: &Certificate, trust_store: &str) {
    let listen = |plan: &mut Plan, name, protocol, more: &[(&str, &str)]| {
        let trust = [("ssl.truststore.type", "PEM"), ("ssl.truststore.location", trust_store)];
        plan.listen(name, protocol, &[&trust, more].concat());
    };
    let issued = |name| Draft::leaf(name).issued_by(root);
    let (ann, stranger) = (issued("ann"), Draft::leaf("ann").self_signed());
    listen(plan, "names", "SSL", &[]);
    add_names(plan, root);

    let rules = "RULE:^CN=(.)(.)(.)(.)(.)(.)(.)(.)(.)(.)$/$10$1/U,RULE:^CN=(?<cn>[a-z]+)$/${cn}/";
    listen(plan, "rules", "SSL", &[("ssl.principal.mapping.rules", rules)]);
    plan.show("a named group", &ann, "ann", Both);
    plan.show("the tenth group", &issued("abcdefghij"), "JA", Both);
    plan.show("no rule", &issued("Ann"), "", Neither);
    listen(plan, "no_rules", "SSL", &[("ssl.principal.mapping.rules", "")]);
    plan.show("an empty list of rules", &ann, "", Neither);

    listen(plan, "requested", "SSL", &[("ssl.client.auth", "requested")]);
    plan.knock("no certificate", (None, &[]), ANONYMOUS, Both);
    plan.show("a certificate", &ann, "CN=ann", Both);
    plan.show("a stranger", &stranger, "", Neither);
    listen(plan, "unasked", "SSL", &[("ssl.client.auth", "none")]);
    plan.show("a certificate", &ann, ANONYMOUS, Both);

    let (aes_128, aes_256) = ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384");
    for (name, key, allowed, other) in [
        ("protocols", "ssl.enabled.protocols", "TLSv1.3", "TLSv1.2"),
        ("ciphers", "ssl.cipher.suites", aes_256, aes_128),
    ] {
        listen(plan, name, "SSL", &[(key, allowed)]);
        plan.knock(allowed, (Some(&ann), &[(key, allowed)]), "CN=ann", Both);
        plan.knock(other, (Some(&ann), &[(key, other)]), "", Neither);
    }

    let users =
        format!(r#"{PLAIN_MODULE} required user_bob="b" /* user_old="o" */ user_cy="\103";"#);
    let sasl = [("sasl.enabled.mechanisms", "PLAIN"), ("plain.sasl.jaas.config", &users)];
    let log_in = |plan: &mut Plan, shown, (mechanism, user, password), accepted| {
        let line = format!(r#"{PLAIN_MODULE} required username="{user}" password="{password}";"#);
        let login = [("sasl.mechanism", mechanism), ("sasl.jaas.config", &*line)];
        plan.knock(&format!("{mechanism} {user} {password}"), (shown, &login), user, accepted);
    };
    listen(plan, "login", "SASL_SSL", &sasl);
    log_in(plan, None, ("PLAIN", "bob", "b"), Both);
    log_in(plan, None, ("PLAIN", "cy", "C"), Both);
    log_in(plan, None, ("PLAIN", "bob", "B"), Neither);
    log_in(plan, None, ("PLAIN", "old", "o"), Neither);
    log_in(plan, None, ("PLAIN", "general", "g"), Neither);
    log_in(plan, None, ("SCRAM-SHA-256", "bob", "b"), Neither);
    plan.knock("no login", (Some(&ann), &[("security.protocol", "SSL")]), "", Neither);
    listen(plan, "both", "SASL_SSL", &[&sasl[..], &[("ssl.client.auth", "required")]].concat());
    log_in(plan, Some(&ann), ("PLAIN", "bob", "b"), Both);
    log_in(plan, Some(&stranger), ("PLAIN", "bob", "b"), Neither);
    log_in(plan, None, ("PLAIN", "bob", "b"), Neither);
}

/// Whether it may describe `topic`, and whether it is the super user.
async fn rights(address: &str, settings: &Properties, topic: &str) -> Result<[bool; 2]> {
    let mut config = client_config(address, settings.clone())?;
    // Now and then Kafka answers a certificate that it refuses with silence.
    config.connect_timeout = config.request_timeout;
    let named =
        |name| MetadataRequestTopic::default().with_name(Some(ferry_wire::text(name).into()));
    let request = MetadataRequest::default()
        .with_topics(Some(vec![named(topic), named("forbidden")]))
        .with_allow_auto_topic_creation(false);
    let topics = Connection::connect(address, &config).await?.send(&request).await?.topics;
    Ok([topic, "forbidden"].map(|name| {
        topics.iter().any(|it| {
            it.name.as_ref().is_some_and(|it| it.as_str() == name)
                && it.error_code == ResponseError::UnknownTopicOrPartition.code()
        })
    }))
}

#[tokio::test(flavor = "multi_thread")]
async fn ferry_lets_in_whom_kafka_does_and_by_the_same_name() -> Result<()> {
    let (chains, folder) = (Chains::make(), Scratch::new()?);
    let mut plan = Plan { root: chains.root.pem(), ..Plan::default() };
    add_stores(&mut plan, &chains, &folder).await?;
    add_listeners(&mut plan, &chains.root, &folder.write("root.pem", chains.root.pem())?);

    let own = Draft::leaf("broker").also_named(IP, &LOOPBACK).issued_by(&chains.root);
    let map = String::from_iter(
        plan.listeners.iter().map(|(name, protocol)| format!(",{name}:{protocol}")),
    );
    let general = [
        (
            "listener.security.protocol.map",
            &*format!("PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,CONTROLLER:PLAINTEXT{map}"),
        ),
        ("ssl.keystore.type", "PEM"),
        ("ssl.keystore.location", &folder.write("broker.pem", own.key_store())?),
        ("ssl.client.auth", "required"),
        ("sasl.jaas.config", &format!(r#"{PLAIN_MODULE} required user_general="g";"#)),
        ("authorizer.class.name", AUTHORIZER),
        ("super.users", "User:ANONYMOUS"),
        ("num.network.threads", "1"),
    ];
    let settings = [&general[..], &borrowed(&plan.settings)].concat();
    let claim = |(name, _): &(&'static str, _)| Ok((*name, [Port::claim()?, Port::claim()?]));
    let ports: BTreeMap<_, _> = plan.listeners.iter().map(claim).collect::<Result<_>>()?;
    let kafka = ports.iter().fold(Kafka::builder(KAFKA_4_4), |kafka, (name, [port, _])| {
        kafka.listener(name, &port.address())
    });
    let listeners = Vec::from_iter(
        ports.iter().map(|(name, [_, port])| format!("{name}://{}", port.address())),
    );
    let (kafka, ferry) = tokio::try_join!(
        kafka.set_all(&settings).start(),
        Ferry::start_with_listeners(&listeners, &settings)
    )?;

    let topic = |place: usize| format!("case-{place}");
    let acls = Vec::from_iter(plan.knocks.iter().enumerate().map(|(place, knock)| {
        Acl::allow(
            &format!("User:{}", knock.name),
            Operation::Describe,
            ResourceType::Topic,
            &topic(place),
        )
    }));
    let mut faults = Vec::new();
    for (side, (broker, admin)) in
        [("Kafka", kafka.bootstrap()), ("Ferry", ferry.bootstrap())].into_iter().enumerate()
    {
        ferry_client::Cluster::new(client_config(&admin, Properties::new())?)
            .create_acls(&acls)
            .await?;
        wait_for_rights(&admin, &Properties::new(), &acls).await?;
        // Kafka delays each refusal, so many knock at once.
        let knocks = plan.knocks.iter().enumerate().map(async |(place, knock)| {
            let address = ports[knock.listener][side].address();
            (knock, rights(&address, &knock.settings, &topic(place)).await)
        });
        let answers: Vec<_> = stream::iter(knocks).buffer_unordered(16).collect().await;
        for (Knock { what, listener, name, accepted, .. }, found) in answers {
            let expected = accepted.verdicts()[side].then_some([true, *name == ANONYMOUS]);
            if found.as_ref().ok() != expected.as_ref() {
                faults.push(format!("{broker}, {listener}, {what:?}: {found:?}, not {expected:?}"));
            }
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
