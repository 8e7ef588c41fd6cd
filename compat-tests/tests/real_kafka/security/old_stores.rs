//! Keys and certificates as OpenSSL made them in ZooKeeper's time.

use anyhow::{Result, ensure};
use ferry_client::Connection;
use ferry_compat_tests::{Ferry, Port, Process, Scratch};
use tokio::process::Command;

use super::{PASSWORD, client_config, properties};

#[tokio::test]
async fn a_key_under_triple_des_and_a_certificate_signed_with_sha1_work() -> Result<()> {
    let (folder, port) = (Scratch::new()?, Port::claim()?);
    let new_key = "req -newkey rsa:2048 -nodes -sha1";
    for line in [
        format!("{new_key} -x509 -subj /CN=authority -keyout ca.key -out ca.pem"),
        format!(
            "{new_key} -subj /CN=broker -addext subjectAltName=IP:127.0.0.1 -keyout plain.key -out request"
        ),
        "x509 -req -sha1 -in request -copy_extensions copy -CA ca.pem -CAkey ca.key -out own.pem"
            .into(),
        format!(
            "pkcs8 -topk8 -v1 PBE-SHA1-3DES -in plain.key -passout pass:{PASSWORD} -out own.key"
        ),
    ] {
        let mut openssl = Command::new("openssl");
        openssl.args(line.split(' ')).current_dir(folder.path());
        Process::run(openssl).await?.success()?;
    }
    let text = |name| std::fs::read_to_string(folder.file(name));
    let store = folder.write("store.pem", text("own.key")? + &text("own.pem")?)?;
    let mut settings = [
        ("ssl.keystore.location", &*store),
        ("ssl.truststore.location", &folder.file("ca.pem")),
        ("ssl.key.password", PASSWORD),
    ];
    let listener = [
        ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL"),
        ("ssl.client.auth", "required"),
    ];
    let _ferry = Ferry::start_with_listeners(
        &[format!("SSL://{}", port.address())],
        &[&settings[..], &listener].concat(),
    )
    .await?;
    let config = |settings: &[(&str, &str)]| {
        client_config(
            &port.address(),
            properties(&[settings, &[("security.protocol", "SSL")]].concat()),
        )
    };
    Connection::connect(&port.address(), &config(&settings)?).await?;

    settings[2].1 = "another";
    ensure!(config(&settings).is_err_and(|it| it.to_string().contains("ssl.key.password")));
    Ok(())
}
