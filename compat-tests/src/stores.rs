//! Java's stores, made by `keytool`: an authority, a broker and a client.

use anyhow::Result;
use ferry_client::Properties;
use tokio::process::Command;

use crate::{Process, Scratch};

/// Every password and every store's password. It must show up nowhere.
pub const PASSWORD: &str = "planted-hunter2";
pub const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";
pub const SCRAM_MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule";

pub fn properties(pairs: &[(&str, &str)]) -> Properties {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// Holds `ca.pem`, `trust.jks`, `broker.jks`, `broker.p12` and `client.jks`.
pub struct Stores(Scratch);

impl Stores {
    pub async fn make() -> Result<Self> {
        let folder = Scratch::new()?;
        let signed = "-genkeypair -keystore all.p12 -signer ca -ext san=ip:127.0.0.1";
        let copy = format!("-importkeystore -srckeystore all.p12 -srcstorepass {PASSWORD}");
        for line in [
            "-genkeypair -keystore all.p12 -alias ca -keyalg EC -dname CN=authority -ext bc:c"
                .into(),
            format!("{signed} -alias broker -keyalg RSA -keysize 2048 -dname CN=broker,O=Shop"),
            format!("{signed} -alias client -keyalg EC -dname CN=client,O=Shop"),
            "-exportcert -keystore all.p12 -alias ca -rfc -file ca.pem".into(),
            "-importcert -keystore trust.jks -storetype JKS -noprompt -file ca.pem".into(),
            format!("{copy} -srcalias broker -destkeystore broker.p12"),
            format!("{copy} -srcalias broker -destkeystore broker.jks -deststoretype JKS"),
            format!(
                "{copy} -srcalias client -destkeystore client.jks -deststoretype JKS -destkeypass key-{PASSWORD}"
            ),
        ] {
            let mut keytool = Command::new("keytool");
            keytool.args(line.split(' ')).args([
                "-storepass",
                PASSWORD,
                "-J-XX:TieredStopAtLevel=1",
            ]);
            keytool.current_dir(folder.path());
            Process::run(keytool).await?.success()?;
        }
        Ok(Self(folder))
    }

    pub fn file(&self, name: &str) -> String {
        self.0.file(name)
    }

    /// A Java client's settings for SASL_SSL, with this JAAS line.
    pub fn sasl(&self, mechanism: &str, line: &str) -> Properties {
        properties(&[
            ("security.protocol", "SASL_SSL"),
            ("ssl.truststore.location", &self.file("trust.jks")),
            ("ssl.truststore.password", PASSWORD),
            ("sasl.mechanism", mechanism),
            ("sasl.jaas.config", line),
        ])
    }

    pub fn login(&self, mechanism: &str, user: &str) -> Properties {
        let module = if mechanism == "PLAIN" { PLAIN_MODULE } else { SCRAM_MODULE };
        self.sasl(
            mechanism,
            &format!(r#"{module} required username="{user}" password="{PASSWORD}";"#),
        )
    }

    /// For `User:CN=client,O=Shop`.
    pub fn mutual(&self) -> Properties {
        properties(&[
            ("security.protocol", "SSL"),
            ("ssl.truststore.location", &self.file("trust.jks")),
            ("ssl.keystore.location", &self.file("client.jks")),
            ("ssl.keystore.password", PASSWORD),
            ("ssl.key.password", &format!("key-{PASSWORD}")),
        ])
    }
}
