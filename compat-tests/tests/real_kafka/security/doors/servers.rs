//! Ferry as a client, as in a mirror, in `migrate` and between nodes: it believes no server that
//! Kafka's client would not.

use anyhow::{Result, ensure};
use ferry_client::Connection;
use ferry_compat_tests::stores::properties;
use ferry_compat_tests::{Ferry, Port, Scratch};

use super::super::client_config;
use super::Accepted::{Both, Neither};
use super::certificate::*;
use super::chains::Chains;
use super::{borrowed, judge, question};

#[tokio::test(flavor = "multi_thread")]
async fn ferry_believes_the_servers_that_kafkas_client_does() -> Result<()> {
    let (chains, folder) = (Chains::make(), Scratch::new()?);
    let common =
        |tag, name: &[u8]| Draft::with_subject(&[attribute(COMMON_NAME, tag, name)]).no_authority();
    let hosts = [
        ("its address", Draft::leaf("a").also_named(IP, &[127, 0, 0, 1]), "127.0.0.1", Both),
        ("another address", Draft::leaf("a").also_named(IP, &[127, 0, 0, 2]), "127.0.0.1", Neither),
        ("an address as its common name", Draft::leaf("127.0.0.1"), "127.0.0.1", Neither),
        ("its name", Draft::leaf("a").also_named(DNS, b"LocalHost"), "localhost", Both),
        ("its common name", common(0x14, b"localhost"), "localhost", Both),
        (
            "a name besides",
            Draft::leaf("localhost").also_named(DNS, b"a.test"),
            "localhost",
            Neither,
        ),
        ("any name", Draft::leaf("*"), "localhost", Neither),
    ];
    let hosts = hosts.map(|(what, draft, host, accepted)| {
        (what, draft.issued_by(&chains.root), Some(host), accepted)
    });
    let cases = chains.cases.iter().map(|it| (it.what, it.shown.clone(), None, it.as_server));
    let cases = Vec::from_iter(cases.chain(hosts));

    let ports: Vec<_> = cases.iter().map(|_| Port::claim()).collect::<Result<_>>()?;
    let (mut listeners, mut settings) = (Vec::new(), Vec::new());
    let mut map = String::from("PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT");
    for (place, ((_, shown, ..), port)) in cases.iter().zip(&ports).enumerate() {
        listeners.push(format!("case{place}://{}", port.address()));
        map += &format!(",case{place}:SSL");
        settings.push((format!("listener.name.case{place}.ssl.keystore.key"), shown.key_store()));
    }
    settings.push(("listener.security.protocol.map".into(), map));
    let _servers = Ferry::start_with_listeners(&listeners, &borrowed(&settings)).await?;

    let trust_store = folder.write("trusted.pem", &chains.trusted)?;
    let (mut questions, mut own_verdicts) = (Vec::new(), Vec::new());
    for ((_, _, host, _), port) in cases.iter().zip(&ports) {
        let (check, host) = host.map_or(("", "127.0.0.1"), |host| ("https", host));
        let address = format!("{host}:{}", port.number());
        let client = [
            ("bootstrap.servers", &*address),
            ("security.protocol", "SSL"),
            ("ssl.truststore.type", "PEM"),
            ("ssl.truststore.location", &trust_store),
            ("ssl.endpoint.identification.algorithm", check),
        ];
        let file = folder.write_properties(&format!("{}.properties", port.number()), &client)?;
        questions.push(question(&["connect", &file, host, &port.number().to_string()]));
        let mut config = client_config(&address, properties(&client))?;
        config.connect_timeout = config.request_timeout;
        own_verdicts.push(Connection::connect(&address, &config).await.map(drop));
    }
    let verdicts = judge(&questions).await?.into_iter().zip(own_verdicts);
    let faults = cases.iter().zip(verdicts).filter_map(|((what, .., accepted), (kafka, ferry))| {
        ([kafka.is_ok(), ferry.is_ok()] != accepted.verdicts())
            .then(|| format!("{what}: Kafka {kafka:?}, Ferry {ferry:?}, not {accepted:?}"))
    });
    let faults = Vec::from_iter(faults);
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
