//! PKCS12 stores in BER, as NSS's `pk12util` writes them. Java reads those, and `p12-keystore` reads
//! only DER.

use p12_keystore::Pkcs12Archive;
use p12_keystore::error::Error;
use pkcs8::der::asn1::Any;
use pkcs8::der::{Decode, Encode, Length, Tag};
use pkcs12::pfx::Pfx;
use x509_parser::asn1_rs::{self, FromBer};

use super::contents::StoreError;

const OCTET_STRING: u8 = 0x04;
const SEQUENCE: u8 = 0x30;
const CONSTRUCTED: u8 = 0x20;
const CONTEXT_0: u8 = 0x80;
/// A store's envelope has about a dozen levels.
const MAX_DEPTH: usize = 32;

/// Returns the store in DER. One that had to be rewritten has lost its MAC, which is checked here.
pub(super) fn store_in_der(bytes: &[u8], password: &str) -> Result<Vec<u8>, StoreError> {
    let outer = to_der(bytes, MAX_DEPTH).ok_or(StoreError::Damaged)?;
    let mut store = Pfx::from_der(&outer).or(Err(StoreError::Damaged))?;
    let safes = to_der(store.auth_safe.content.value(), MAX_DEPTH).ok_or(StoreError::Damaged)?;
    if safes == store.auth_safe.content.value() {
        return Ok(outer);
    }
    // The MAC covers the safes as they were written, and is checked before they are parsed.
    match Pkcs12Archive::from_pkcs12(&outer, password) {
        Ok(_) | Err(Error::DerError(_)) => store.mac_data = None,
        Err(error) => return Err(error.into()),
    }
    store.auth_safe.content = Any::new(Tag::OctetString, safes).or(Err(StoreError::Damaged))?;
    store.to_der().or(Err(StoreError::Damaged))
}

/// Gives each value its length, and joins the pieces of each OCTET STRING.
fn to_der(mut values: &[u8], depth: usize) -> Option<Vec<u8>> {
    let (mut der, mut last_tag) = (Vec::new(), None);
    while let Some(&(mut tag)) = values.first() {
        let (rest, value) = asn1_rs::Any::from_ber(values).ok()?;
        let mut content = value.data.to_vec();
        if tag & CONSTRUCTED != 0 {
            content = to_der(value.data, depth.checked_sub(1)?)?;
            // The encrypted content after an algorithm's SEQUENCE is a string with an implicit tag.
            let is_sealed = tag == CONTEXT_0 | CONSTRUCTED && last_tag == Some(SEQUENCE);
            if tag == OCTET_STRING | CONSTRUCTED || is_sealed {
                content = join(&content)?;
                tag &= !CONSTRUCTED;
            }
        }
        der.push(tag);
        der.extend(Length::try_from(content.len()).ok()?.to_der().ok()?);
        der.extend(content);
        last_tag = Some(tag);
        values = rest;
    }
    Some(der)
}

fn join(mut pieces: &[u8]) -> Option<Vec<u8>> {
    let mut joined = Vec::new();
    while !pieces.is_empty() {
        let (rest, piece) = asn1_rs::OctetString::from_ber(pieces).ok()?;
        joined.extend(piece.as_ref());
        pieces = rest;
    }
    Some(joined)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_no_stated_length_get_one_and_endless_nesting_is_refused() {
        let ber = [0x30, 0x80, 0x24, 0x80, 4, 1, 7, 4, 2, 8, 9, 0, 0, 0, 0];
        assert_eq!(to_der(&ber, MAX_DEPTH).unwrap(), [0x30, 5, 4, 3, 7, 8, 9]);
        let nested = [[0x30, 0x80].repeat(100_000), vec![0; 200_000]].concat();
        assert_eq!(store_in_der(&nested, "").unwrap_err(), StoreError::Damaged);
    }
}
