//! How a client secures its connections.

use std::fmt;
use std::sync::Arc;

use crate::settings::{fault, get};
use crate::{
    ClientTls, Credentials, SecurityProtocol, SettingError, Settings, kerberos, oauth, tls,
};

/// Clones share certificates, tokens and tickets.
#[derive(Clone, Default)]
pub struct ClientSecurity {
    pub protocol: SecurityProtocol,
    pub tls: Option<Arc<ClientTls>>,
    pub credentials: Option<Arc<Credentials>>,
}

fn protocol(settings: &Settings) -> Result<SecurityProtocol, SettingError> {
    SecurityProtocol::from_name(get(settings, "security.protocol").unwrap_or("PLAINTEXT"))
        .ok_or_else(|| {
            fault(
                "security.protocol",
                "not a known protocol; use PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL",
            )
        })
}

impl ClientSecurity {
    /// Reads `security.protocol`, `ssl.*` and `sasl.*`, and the files that they name.
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let protocol = protocol(settings)?;
        let tls = protocol.has_tls().then(|| ClientTls::new(settings)).transpose()?;
        let credentials = protocol.has_sasl().then(|| Credentials::new(settings)).transpose()?;
        Ok(Self { protocol, tls: tls.map(Arc::new), credentials: credentials.map(Arc::new) })
    }
}

impl fmt::Debug for ClientSecurity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.protocol)
    }
}

/// Puts the content of stores and of a keytab in place of their paths, so that the settings work
/// on another machine. A path stays if there is no such file here, or if only the other machine
/// can resolve its password.
pub fn embed_files(settings: &mut Settings) -> Result<(), SettingError> {
    let Ok(protocol) = protocol(settings) else { return Ok(()) };
    if protocol.has_tls() {
        tls::embed_stores(settings)?;
    }
    if protocol.has_sasl() && crate::sasl::mechanism_name(settings) == "GSSAPI" {
        kerberos::embed_keytab(settings)?;
    }
    Ok(())
}

/// Every file and URL that a client with these settings could open, each with the key that names it.
pub fn outside_resources(settings: &Settings) -> Vec<(&'static str, String)> {
    let keys = [tls::KEY_STORE, tls::TRUST_STORE, oauth::TOKEN_URL, kerberos::KRB5_CONF];
    let named = keys.into_iter().filter_map(|key| Some((key, get(settings, key)?.to_owned())));
    let jaas = crate::jaas::Jaas::of(settings).ok();
    let keytab = get(settings, kerberos::EMBEDDED_KEYTAB).is_none().then_some("keyTab");
    let options = [tls::KEY_STORE, tls::TRUST_STORE].into_iter().chain(keytab);
    let in_jaas = options.filter_map(|option| jaas.as_ref()?.options.get(option).cloned());
    let is_aws = crate::sasl::mechanism_name(settings) == crate::Mechanism::AwsMskIam.name();
    let named = named.chain(is_aws.then(|| ("sasl.mechanism", crate::AWS_CREDENTIALS.to_owned())));
    named.chain(in_jaas.map(|path| (crate::jaas::KEY, path.trim().to_owned()))).collect()
}
