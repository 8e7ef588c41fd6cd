//! MIT Kerberos on loopback, with keytabs for a broker and for the user `kerberos`.

use anyhow::Result;
use ferry_compat_tests::{Port, Process, Scratch};
use tokio::net::TcpStream;
use tokio::process::Command;

const REALM: &str = "SHOP.TEST";

pub struct Kdc {
    _process: Process,
    folder: Scratch,
    _port: Port,
}

impl Kdc {
    pub async fn start() -> Result<Self> {
        let (folder, port) = (Scratch::new()?, Port::claim()?);
        let (address, path) = (port.address(), folder.path().display());
        // The claim on the port holds its UDP side, and every client here uses TCP.
        let unused = format!("127.0.0.2:{}", port.number());
        let conf = format!(
            "[libdefaults]\ndefault_realm = {REALM}\ndns_lookup_kdc = false\ndns_lookup_realm = false\n\
             udp_preference_limit = 1\n\
             [realms]\n{REALM} = {{\nkdc = {address}\nkdc_listen = {unused}\nkdc_tcp_listen = {address}\n\
             database_name = {path}/database\nkey_stash_file = {path}/stash\n}}\n\
             [logging]\nkdc = STDERR\n"
        );
        let conf = folder.write("krb5.conf", conf)?;
        let command = |program: &str, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.args(arguments).env("KRB5_CONFIG", &conf).env("KRB5_KDC_PROFILE", &conf);
            command.current_dir(folder.path());
            command
        };
        Process::run(command("kdb5_util", &["create", "-s", "-P", "master"])).await?.success()?;
        for (principal, keytab) in [
            ("kafka/127.0.0.1", "broker.keytab"),
            ("kafka/localhost", "broker.keytab"),
            ("kerberos", "client.keytab"),
        ] {
            let add = ["addprinc", "-randkey", "+requires_preauth", principal];
            for query in [add, ["ktadd", "-k", keytab, principal]] {
                Process::run(command("kadmin.local", &[&["-p", "test"], &query[..]].concat()))
                    .await?
                    .success()?;
            }
        }
        let mut process = Process::spawn(command("krb5kdc", &["-n"]))?;
        process.until("the KDC", async || Ok(TcpStream::connect(&address).await?)).await?;
        Ok(Self { _process: process, folder, _port: port })
    }

    pub fn conf(&self) -> String {
        self.folder.file("krb5.conf")
    }

    pub fn jaas(&self, keytab: &str, principal: &str) -> String {
        let (module, keytab) =
            ("com.sun.security.auth.module.Krb5LoginModule", self.folder.file(keytab));
        format!(
            r#"{module} required useKeyTab=true storeKey=true keyTab="{keytab}" principal="{principal}@{REALM}";"#
        )
    }
}
