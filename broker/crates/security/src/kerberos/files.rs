//! Keytabs and `krb5.conf`.

use std::collections::BTreeMap;

use ferry_wire::WireError;
use ferry_wire::fields::{Reader, Writer};

use super::cipher::Key;
use super::messages::Principal;

const KEYTAB_MAGIC: [u8; 2] = [5, 2];

/// The principal's newest key of each type that we have, the strongest first. `None` if this is no
/// keytab.
pub(super) fn keys_of(keytab: &[u8], principal: &Principal) -> Option<Vec<Key>> {
    let (mut rest, mut newest) =
        (keytab.strip_prefix(&KEYTAB_MAGIC)?, BTreeMap::<u32, (u32, Key)>::new());
    while let Some((length, later)) = rest.split_first_chunk() {
        let length = i32::from_be_bytes(*length);
        let entry;
        (entry, rest) = later.split_at_checked(length.unsigned_abs() as usize)?;
        // A negative length marks the hole of a removed entry.
        if length > 0
            && let (owner, version, Some(key)) = read_entry(entry).ok()?
            && owner == *principal
            && newest.get(&key.kind()).is_none_or(|(other, _)| *other <= version)
        {
            newest.insert(key.kind(), (version, key));
        }
    }
    Some(newest.into_values().rev().map(|(_, key)| key).collect())
}

fn read_entry(entry: &[u8]) -> Result<(Principal, u32, Option<Key>), WireError> {
    let mut input = Reader::new(entry, false);
    let (count, realm): (u16, String) = (input.get()?, input.get()?);
    let parts = (0..count).map(|_| input.get()).collect::<Result<_, _>>()?;
    let (_name_type, _created, short_version, kind): (u32, u32, i8, u16) =
        (input.get()?, input.get()?, input.get()?, input.get()?);
    let key = (0..input.get::<u16>()?).map(|_| input.get().map(i8::cast_unsigned));
    let key = Key::new(kind.into(), &key.collect::<Result<Vec<_>, _>>()?);
    let version = input.get::<u32>().ok().filter(|version| *version > 0);
    Ok((Principal { parts, realm }, version.unwrap_or(short_version.cast_unsigned().into()), key))
}

pub(super) fn keytab(principal: &Principal, keys: &[Key]) -> Vec<u8> {
    let mut out = Writer::new(false);
    out.raw(&KEYTAB_MAGIC);
    for key in keys {
        let mut entry = Writer::new(false);
        entry.put(&(principal.parts.len() as u16)).string(&principal.realm);
        for part in &principal.parts {
            entry.string(part);
        }
        let (name_type, created, version) = (1u32, 0u32, 1i8);
        entry.put(&name_type).put(&created).put(&version).put(&(key.kind() as u16));
        out.put(&entry.put(&(key.bytes().len() as u16)).raw(key.bytes()).take());
    }
    out.take().to_vec()
}

/// The values of `key` in a `[section]` or in a `block = { ... }` of `krb5.conf`.
pub(super) fn values<'a>(conf: &'a str, place: &str, key: &str) -> Vec<&'a str> {
    let (mut places, mut values) = (Vec::new(), Vec::new());
    for line in conf.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        match line.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            Some((block, "{")) => places.push(block),
            Some((name, value)) if name == key && places.last() == Some(&place) => {
                values.push(value)
            }
            None if line.starts_with('[') => places = vec![line.trim_matches(['[', ']'])],
            None if line.starts_with('}') => drop(places.pop()),
            _ => {}
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keytab_gives_only_the_principals_own_keys() {
        let principal =
            |name: &str| Principal { parts: vec![name.into(), "host".into()], realm: "R".into() };
        let keytab = keytab(&principal("a"), &[Key::Aes128([1; 16]), Key::Aes256([2; 32])]);
        let keys = keys_of(&keytab, &principal("a")).unwrap();
        assert_eq!(Vec::from_iter(keys.iter().map(Key::bytes)), [&[2; 32][..], &[1; 16]]);
        assert!(keys_of(&keytab, &principal("b")).unwrap().is_empty());
        assert!(keys_of(&keytab[..20], &principal("a")).is_none());
    }

    #[test]
    fn each_realm_has_its_own_kdcs() {
        let conf = "[libdefaults]\n default_realm = A\n[realms]\n A = {\n kdc = a1\n# kdc = x\n kdc=a2:89\n }\nB = {\nkdc = b\n}";
        assert_eq!(
            (values(conf, "A", "kdc"), values(conf, "B", "kdc")),
            (vec!["a1", "a2:89"], vec!["b"])
        );
        assert_eq!(values(conf, "libdefaults", "default_realm"), ["A"]);
    }
}
