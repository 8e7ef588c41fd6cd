//! Keys and certificates from JKS, PKCS12 and PEM. A file's content tells its type.

use std::collections::BTreeMap;

use p12_keystore::{CertificateBag, KeyStore, Pkcs12Archive, Pkcs12ImportPolicy};
use pkcs8::PrivateKeyInfoRef;
use pkcs8::der::Encode;
use pkcs8::der::asn1::OctetStringRef;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use sec1::EcPrivateKey;

use super::contents::{Certificates, Contents, OwnIdentity, StoreError};
use super::{ber, jks, pem};
use crate::settings::{fault, get, read_file};
use crate::{SettingError, Settings};

pub(crate) const KEY_STORE: &str = "ssl.keystore.location";
pub(crate) const TRUST_STORE: &str = "ssl.truststore.location";
const KEY_STORE_PASSWORD: &str = "ssl.keystore.password";
const TRUST_STORE_PASSWORD: &str = "ssl.truststore.password";
const KEY_PASSWORD: &str = "ssl.key.password";
const INLINE_KEY: &str = "ssl.keystore.key";
const INLINE_CHAIN: &str = "ssl.keystore.certificate.chain";
const INLINE_AUTHORITIES: &str = "ssl.truststore.certificates";

impl StoreError {
    fn explain(self, key: &'static str, what: &str) -> SettingError {
        match self {
            Self::Damaged if [INLINE_KEY, INLINE_AUTHORITIES].contains(&key) => fault(
                key,
                "its value is not whole PEM text; end each of its lines but the last with a backslash, \
                 and put no space after that",
            ),
            Self::Damaged => fault(
                key,
                format!(
                    "{what} is not a JKS, PKCS12 or PEM store that Ferry can read; convert it with keytool -importkeystore"
                ),
            ),
            Self::StorePassword => fault(
                if key == KEY_STORE { KEY_STORE_PASSWORD } else { TRUST_STORE_PASSWORD },
                format!("it does not open {what}; give the store's password"),
            ),
            Self::KeyCipher => fault(
                key,
                format!(
                    "Ferry cannot decrypt the key in {what}; encrypt it anew with openssl pkcs8 -topk8 -v2 aes256"
                ),
            ),
            Self::KeyPassword => fault(
                KEY_PASSWORD,
                format!("it does not open the key in {what}; give the key's password"),
            ),
        }
    }
}

impl OwnIdentity {
    pub fn signer(self, provider: &CryptoProvider) -> Result<CertifiedKey, SettingError> {
        let own = self.chain.first().and_then(|it| x509_parser::parse_x509_certificate(it).ok());
        let load = |key| provider.key_provider.load_private_key(key);
        let public_key = own.as_ref().map(|(_, it)| &*it.public_key().subject_public_key.data);
        let completed = public_key.and_then(|it| with_public_key(self.key.secret_der(), it));
        let key = load(self.key).or_else(|error| load(completed.ok_or(error)?)).map_err(|_| {
            let remedy = "use RSA of 2048 to 4096 bits, EC on P-256 or P-384, or Ed25519";
            fault(
                KEY_STORE,
                format!("the key is of a kind that Ferry cannot use, such as DSA; {remedy}"),
            )
        })?;

        let certified = own.map(|(_, certificate)| certificate.tbs_certificate.subject_pki.raw);
        if certified.is_none() || key.public_key().is_some_and(|it| Some(it.as_ref()) != certified)
        {
            return Err(fault(
                KEY_STORE,
                "the key does not belong to the first certificate; put its own first",
            ));
        }
        Ok(CertifiedKey::new(self.chain, key))
    }
}

/// Java stores an EC key without its public half, which `ring` insists on, and then checks.
fn with_public_key(pkcs8: &[u8], public_key: &[u8]) -> Option<PrivateKeyDer<'static>> {
    let info = PrivateKeyInfoRef::try_from(pkcs8).ok()?;
    let secret = EcPrivateKey::try_from(info.private_key.as_bytes()).ok()?.private_key;
    // Java also drops the secret's leading zeros.
    let leading_zeros = vec![0; (public_key.len() / 2).checked_sub(secret.len())?];
    let private_key = &[&leading_zeros, secret].concat();
    let completed = EcPrivateKey { private_key, parameters: None, public_key: Some(public_key) };
    let completed = completed.to_der().ok()?;
    let info = PrivateKeyInfoRef::new(info.algorithm, OctetStringRef::new(&completed).ok()?);
    Some(PrivateKeyDer::Pkcs8(info.to_der().ok()?.into()))
}

pub(super) fn own_identity(settings: &Settings) -> Result<Option<OwnIdentity>, SettingError> {
    let password = get(settings, KEY_STORE_PASSWORD);
    let key_password = get(settings, KEY_PASSWORD).or(password).unwrap_or_default();
    let (key, what, contents) = match (get(settings, INLINE_KEY), get(settings, KEY_STORE)) {
        (Some(_), Some(_)) => {
            return Err(fault(INLINE_KEY, format!("{KEY_STORE} is set too; keep one")));
        }
        (Some(key), None) => {
            let text = format!("{key}\n{}", get(settings, INLINE_CHAIN).unwrap_or_default());
            (INLINE_KEY, "its value", pem::read(&text, Some(key_password)))
        }
        (None, Some(path)) => {
            (KEY_STORE, path, read(&read_file(KEY_STORE, path)?, password, Some(key_password)))
        }
        (None, None) => return Ok(None),
    };
    let own =
        contents.map_err(|error| error.explain(key, what))?.own.filter(|own| !own.chain.is_empty());
    own.map(Some).ok_or_else(|| {
        fault(key, format!("{what} has no key with a certificate; is it a trust store?"))
    })
}

/// Returns `None` if the settings name no authorities.
pub(super) fn named_authorities(settings: &Settings) -> Result<Option<Certificates>, SettingError> {
    let password = settings.get(TRUST_STORE_PASSWORD).map(|it| it.trim_ascii());
    let (key, what, contents) =
        match (get(settings, INLINE_AUTHORITIES), get(settings, TRUST_STORE)) {
            (Some(_), Some(_)) => {
                return Err(fault(
                    INLINE_AUTHORITIES,
                    format!("{TRUST_STORE} is set too; keep one"),
                ));
            }
            (Some(text), None) => (INLINE_AUTHORITIES, "its value", pem::read(text, None)),
            (None, Some(path)) => {
                (TRUST_STORE, path, read(&read_file(TRUST_STORE, path)?, password, None))
            }
            (None, None) if get(settings, TRUST_STORE_PASSWORD).is_some() => {
                let problem = "it is not set, though its password is; name the store";
                return Err(fault(TRUST_STORE, problem));
            }
            (None, None) => return Ok(None),
        };
    match contents.map_err(|error| error.explain(key, what))?.certificates {
        none if none.is_empty() => {
            let remedy = "add the authority's with keytool -importcert, or name a PEM file";
            Err(fault(key, format!("{what} has no certificate that Java trusts; {remedy}")))
        }
        certificates => Ok(Some(certificates)),
    }
}

/// Refuses a listener's store that is not of the type stated for it, as Kafka does. Java takes JKS
/// and PKCS12 for each other.
pub(super) fn check_types(settings: &Settings) -> Result<(), SettingError> {
    for (type_key, key) in [("ssl.keystore.type", KEY_STORE), ("ssl.truststore.type", TRUST_STORE)]
    {
        let (Some(stated), Some(path)) = (get(settings, type_key), get(settings, key)) else {
            continue;
        };
        let bytes = read_file(key, path)?;
        let is_binary = bytes.starts_with(&jks::MAGIC) || is_pkcs12(&bytes);
        let types = if is_binary { &["JKS", "PKCS12"][..] } else { &["PEM"] };
        if !types.iter().any(|it| it.eq_ignore_ascii_case(stated)) {
            let problem = format!("{path} is not of this type; write {}", types.join(" or "));
            return Err(fault(type_key, problem));
        }
    }
    Ok(())
}

/// Returns the authorities that the settings name, or else the system's.
pub(super) fn authorities(settings: &Settings) -> Result<Certificates, SettingError> {
    Ok(named_authorities(settings)?
        .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs))
}

/// See [`crate::embed_files`].
pub(crate) fn embed_stores(settings: &mut Settings) -> Result<(), SettingError> {
    let is_here = |settings: &Settings, keys: &[&str]| {
        get(settings, keys[0]).is_some_and(|path| std::path::Path::new(path).is_file())
            && keys.iter().all(|key| get(settings, key).is_none_or(|value| !value.contains("${")))
    };
    if is_here(settings, &[TRUST_STORE, TRUST_STORE_PASSWORD]) {
        let text = pem::write_certificates(&authorities(settings)?);
        // Empty rather than absent, so that altering a mirror replaces what it had.
        settings.extend([TRUST_STORE, TRUST_STORE_PASSWORD].map(|key| (key.into(), String::new())));
        settings.insert(INLINE_AUTHORITIES.into(), text);
    }
    let keys = [KEY_STORE, KEY_STORE_PASSWORD, KEY_PASSWORD];
    if is_here(settings, &keys)
        && let Some(own) = own_identity(settings)?
    {
        settings.extend(keys.map(|key| (key.into(), String::new())));
        settings.insert(INLINE_KEY.into(), pem::write_key(&own.key));
        settings.insert(INLINE_CHAIN.into(), pem::write_certificates(&own.chain));
    }
    Ok(())
}

/// Keys are skipped without `key_password`.
fn read(
    bytes: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Contents, StoreError> {
    if bytes.starts_with(&jks::MAGIC) {
        jks::read(bytes, password.filter(|it| !it.is_empty()), key_password)
    } else if !is_pkcs12(bytes) {
        pem::read(&String::from_utf8_lossy(bytes), key_password)
    } else if key_password.is_some() {
        read_pkcs12_key(bytes, password.unwrap_or_default())
    } else {
        read_pkcs12_trusted(bytes, password)
    }
}

/// A PKCS12 file begins with the tag of a SEQUENCE and a long length, which no text does.
pub(super) fn is_pkcs12(bytes: &[u8]) -> bool {
    matches!(bytes, [0x30, 0x80..=0xff, ..])
}

/// Java trusts the certificates that carry its own mark, and the first of each key's chain. It does
/// not trust the rest of a chain, nor what `openssl pkcs12 -export -nokeys` writes.
fn read_pkcs12_trusted(bytes: &[u8], password: Option<&str>) -> Result<Contents, StoreError> {
    // Without a password Java reads only what is not encrypted, so the empty one is not tried.
    let password = password.unwrap_or("no password was given");
    let archive = Pkcs12Archive::from_pkcs12(&ber::store_in_der(bytes, password)?, password)?;
    let of_keys = archive.keys.iter().filter_map(|key| {
        let id: &[u8] = key.local_key_id.as_ref()?.as_ref();
        archive.certs.iter().rfind(|bag| !bag.trusted && bag.local_key_id.as_deref() == Some(id))
    });
    // Of several entries with one alias, the last counts.
    let alias = |place: usize, bag: &CertificateBag| {
        bag.friendly_name.as_ref().map(|name| name.to_lowercase()).ok_or(place)
    };
    let entries = archive.certs.iter().filter(|bag| bag.trusted).chain(of_keys).enumerate();
    let entries = BTreeMap::from_iter(entries.map(|(place, bag)| (alias(place, bag), bag)));
    let certificates = entries.values().map(|bag| bag.cert.as_der().to_vec().into());
    Ok(Contents { own: None, certificates: certificates.collect() })
}

fn read_pkcs12_key(bytes: &[u8], password: &str) -> Result<Contents, StoreError> {
    let der = ber::store_in_der(bytes, password)?;
    let store = KeyStore::from_pkcs12(&der, password, Pkcs12ImportPolicy::Strict)?;
    let own = store.private_key_chain().map(|(_, entry)| OwnIdentity {
        key: PrivateKeyDer::Pkcs8(entry.key().as_der().to_vec().into()),
        chain: entry.certs().iter().map(|it| it.as_der().to_vec().into()).collect(),
    });
    Ok(Contents { own, certificates: Vec::new() })
}
