//! Settings under Kafka's keys, and the files that they name.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;

/// The JDK's whole trust store has some 200 KiB.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Values may be secrets: do not print them.
pub type Settings = BTreeMap<String, String>;

/// It never holds the value of a setting that could be a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct SettingError {
    pub key: String,
    /// It is worded as "cause; remedy".
    pub problem: String,
}

pub(crate) fn fault(key: &str, problem: impl Into<String>) -> SettingError {
    SettingError { key: key.into(), problem: problem.into() }
}

/// An empty value counts as none. As in Java, a no-break space is not trimmed from a password.
pub(crate) fn get<'a>(settings: &'a Settings, key: &str) -> Option<&'a str> {
    settings.get(key).map(|value| value.trim_ascii()).filter(|value| !value.is_empty())
}

pub(crate) fn list<'a>(settings: &'a Settings, key: &str) -> Vec<&'a str> {
    let items = get(settings, key).unwrap_or_default().split(',');
    items.map(str::trim).filter(|item| !item.is_empty()).collect()
}

pub(crate) fn number(
    settings: &Settings,
    key: &'static str,
    default: u64,
) -> Result<u64, SettingError> {
    let parsed = get(settings, key).map_or(Ok(default), str::parse);
    parsed.map_err(|_| fault(key, "not a number; write a whole number from 0"))
}

pub(crate) fn read_file(key: &'static str, path: &str) -> Result<Vec<u8>, SettingError> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= MAX_FILE_BYTES => Ok(bytes),
        Ok(_) => Err(fault(key, format!("{path} is larger than 4 MiB; check the path"))),
        Err(error) => Err(fault(key, format!("cannot read {path}: {error}; check the path"))),
    }
}

/// The numbers are those that a broker's registration carries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SecurityProtocol {
    #[default]
    Plaintext = 0,
    Ssl = 1,
    SaslPlaintext = 2,
    SaslSsl = 3,
}

impl SecurityProtocol {
    pub fn from_name(name: &str) -> Option<Self> {
        let all = [Self::Plaintext, Self::Ssl, Self::SaslPlaintext, Self::SaslSsl];
        all.into_iter().find(|protocol| protocol.to_string().eq_ignore_ascii_case(name))
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

impl fmt::Display for SecurityProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"][*self as usize])
    }
}
