//! Keys and certificates as OpenSSL made them in ZooKeeper's time, and as NSS does.

use anyhow::{Context, Result, ensure};
use ferry_client::Connection;
use ferry_compat_tests::{Ferry, Port, Process, Scratch};
use tokio::process::Command;

use super::{PASSWORD, client_config, properties};

#[tokio::test]
async fn keys_under_old_ciphers_and_a_certificate_signed_with_sha1_work() -> Result<()> {
    for key in
        ["rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-256", "ec -pkeyopt ec_paramgen_curve:P-384"]
    {
        connect_with_old_stores(key).await.context(key)?;
    }
    Ok(())
}

async fn connect_with_old_stores(key: &str) -> Result<()> {
    let (folder, port) = (Scratch::new()?, Port::claim()?);
    let new_key = format!("req -newkey {key} -nodes -sha1");
    for line in [
        format!("{new_key} -x509 -subj /CN=authority -keyout ca.key -out ca.pem"),
        format!("{new_key} -x509 -subj /CN=authority -keyout impostor.key -out impostor.pem"),
        format!(
            "{new_key} -subj /CN=broker -addext subjectAltName=IP:127.0.0.1 -keyout plain.key -out request"
        ),
        "x509 -req -sha1 -in request -copy_extensions copy -CA ca.pem -CAkey ca.key -out own.pem"
            .into(),
        format!(
            "pkcs8 -topk8 -v1 PBE-SHA1-3DES -in plain.key -passout pass:{PASSWORD} -out own.key"
        ),
        format!(
            "pkcs8 -provider legacy -provider default -topk8 -v1 PBE-SHA1-RC2-40 -in plain.key -passout pass:{PASSWORD} -out rc2.key"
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
    let under_rc2 = folder.write("rc2.pem", text("rc2.key")? + &text("own.pem")?)?;
    settings[0].1 = &under_rc2;
    Connection::connect(&port.address(), &config(&settings)?).await?;

    // This authority has the same name, so only the signature tells it from the true one.
    let impostor = folder.file("impostor.pem");
    let misled = [settings[0], ("ssl.truststore.location", &impostor), settings[2]];
    ensure!(Connection::connect(&port.address(), &config(&misled)?).await.is_err());

    settings[2].1 = "another";
    ensure!(config(&settings).is_err_and(|it| it.to_string().contains("ssl.key.password")));
    Ok(())
}

#[tokio::test]
async fn a_pkcs12_store_in_ber_works_unless_its_password_or_its_mac_is_wrong() -> Result<()> {
    let (folder, port) = (Scratch::new()?, Port::claim()?);
    for line in [
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -keyout own.key -out own.pem \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
            .into(),
        format!(
            "openssl pkcs12 -export -name own -in own.pem -inkey own.key -out der.p12 -passout pass:{PASSWORD}"
        ),
        "certutil -N -d . --empty-password".into(),
        format!("pk12util -d . -i der.p12 -W {PASSWORD}"),
        format!("pk12util -d . -o ber.p12 -n own -W {PASSWORD}"),
    ] {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(folder.path());
        Process::run(command).await?.success()?;
    }
    let (store, mut bytes) = (folder.file("ber.p12"), std::fs::read(folder.file("ber.p12"))?);
    ensure!(bytes.starts_with(&[0x30, 0x80]), "it states its length");
    let listener = [
        ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL"),
        ("ssl.keystore.location", &store),
        ("ssl.keystore.password", PASSWORD),
    ];
    let _ferry =
        Ferry::start_with_listeners(&[format!("SSL://{}", port.address())], &listener).await?;
    let trusting = |store: &str, password| {
        let settings = [
            ("security.protocol", "SSL"),
            ("ssl.truststore.location", store),
            ("ssl.truststore.password", password),
        ];
        client_config(&port.address(), properties(&settings))
    };
    Connection::connect(&port.address(), &trusting(&store, PASSWORD)?).await?;

    // The MAC's salt lies just before the end.
    let in_salt = bytes.len() - 12;
    bytes[in_salt] ^= 1;
    for (store, password) in [(store, "another"), (folder.write("changed.p12", bytes)?, PASSWORD)] {
        let refused = trusting(&store, password);
        ensure!(refused.is_err_and(|it| it.to_string().contains("ssl.truststore.password")));
    }
    Ok(())
}
