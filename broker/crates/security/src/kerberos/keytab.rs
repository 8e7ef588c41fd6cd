//! MIT's keytab format, version 2.

use std::collections::BTreeMap;

use ferry_wire::WireError;
use ferry_wire::fields::{Reader, Writer};

use super::key::EncryptionKey;
use super::messages::Principal;
use crate::settings::fault;
use crate::{SettingError, jaas};

const KEYTAB_MAGIC: [u8; 2] = [5, 2];

/// Returns the principal's newest key of each type that Ferry has, the strongest first.
pub(super) fn keys_of(
    keytab: &[u8],
    principal: &Principal,
) -> Result<Vec<EncryptionKey>, SettingError> {
    let newest = BTreeMap::from_iter(
        every_key_of(keytab, principal)?.into_iter().map(|key| (key.etype(), key)),
    );
    Ok(newest.into_values().rev().collect())
}

/// Returns at least one key, the oldest first. Tickets that were issued under an older one are still in use.
pub(super) fn every_key_of(
    keytab: &[u8],
    principal: &Principal,
) -> Result<Vec<EncryptionKey>, SettingError> {
    let mut keys = read(keytab, principal).filter(|keys| !keys.is_empty()).ok_or_else(|| {
        let remedy = "check the principal, and that klist -ke shows aes256-cts-hmac-sha1-96 for it";
        fault(jaas::KEY, format!("the keytab has no AES key of {principal}; {remedy}"))
    })?;
    keys.sort_by_key(|(version, _)| *version);
    Ok(keys.into_iter().map(|(_, key)| key).collect())
}

/// Returns `None` if this is no keytab.
fn read(keytab: &[u8], principal: &Principal) -> Option<Vec<(u32, EncryptionKey)>> {
    let (mut rest, mut keys) = (keytab.strip_prefix(&KEYTAB_MAGIC)?, Vec::new());
    while let Some((length, later)) = rest.split_first_chunk() {
        let length = i32::from_be_bytes(*length);
        let (entry, later) = later.split_at_checked(length.unsigned_abs() as usize)?;
        rest = later;
        // A negative length marks the hole of a removed entry.
        if length > 0
            && let (owner, version, Some(key)) = read_entry(entry).ok()?
            && owner == *principal
        {
            keys.push((version, key));
        }
    }
    Some(keys)
}

fn read_entry(entry: &[u8]) -> Result<(Principal, u32, Option<EncryptionKey>), WireError> {
    let mut input = Reader::new(entry, false);
    let (count, realm): (u16, String) = (input.get()?, input.get()?);
    let components = (0..count).map(|_| input.get()).collect::<Result<_, _>>()?;
    let (_name_type, _created, short_version, etype): (u32, u32, i8, u16) =
        (input.get()?, input.get()?, input.get()?, input.get()?);
    let key = (0..input.get::<u16>()?).map(|_| input.get().map(i8::cast_unsigned));
    let key = EncryptionKey::new(etype.into(), &key.collect::<Result<Vec<_>, _>>()?);
    let version = input.get::<u32>().ok().filter(|version| *version > 0);
    Ok((
        Principal { components, realm },
        version.unwrap_or(short_version.cast_unsigned().into()),
        key,
    ))
}

pub(super) fn write(principal: &Principal, keys: &[EncryptionKey]) -> Vec<u8> {
    let mut out = Writer::new(false);
    out.raw(&KEYTAB_MAGIC);
    for key in keys {
        let mut entry = Writer::new(false);
        entry.put(&(principal.components.len() as u16)).string(&principal.realm);
        for component in &principal.components {
            entry.string(component);
        }
        let (name_type, created, version) = (1u32, 0u32, 1i8);
        entry.put(&name_type).put(&created).put(&version).put(&(key.etype() as u16));
        out.put(&entry.put(&(key.value().len() as u16)).raw(key.value()).take());
    }
    out.take().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keytab_gives_only_the_principals_own_keys() {
        let principal = |name: &str| Principal {
            components: vec![name.into(), "host".into()],
            realm: "R".into(),
        };
        let key = |etype, value: &[u8]| EncryptionKey::new(etype, value).unwrap();
        let keytab = write(&principal("a"), &[key(17, &[1; 16]), key(18, &[2; 32])]);
        let keys = keys_of(&keytab, &principal("a")).unwrap();
        assert_eq!(Vec::from_iter(keys.iter().map(EncryptionKey::value)), [&[2; 32][..], &[1; 16]]);
        assert!(keys_of(&keytab, &principal("b")).is_err());
        assert!(keys_of(&keytab[..20], &principal("a")).is_err());
    }
}
