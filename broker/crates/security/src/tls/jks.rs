//! Java's own key store format.

use ferry_wire::fields::Reader;
use pkcs8::der::Decode;
use pkcs8::der::asn1::{AnyRef, OctetStringRef};
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY as SHA1};
use rustls::pki_types::PrivateKeyDer;

use super::contents::{Contents, OwnIdentity, StoreError};

pub(super) const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const DIGEST_BYTES: usize = 20;
/// The format hashes this between the password and the file.
const SEASONING: &[u8] = b"Mighty Aphrodite";
const KEY_ENTRY: i32 = 1;
const CERTIFICATE_ENTRY: i32 = 2;

fn sha1(parts: &[&[u8]]) -> Vec<u8> {
    digest::digest(&SHA1, &parts.concat()).as_ref().to_vec()
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// As in Java, the file is not checked without a password. Keys are skipped without `key_password`.
pub(super) fn read(
    bytes: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Contents, StoreError> {
    let (body, digest) = bytes.split_last_chunk::<DIGEST_BYTES>().ok_or(StoreError::Damaged)?;
    if password.is_some_and(|password| sha1(&[&utf16(password), SEASONING, body]) != digest) {
        return Err(StoreError::StorePassword);
    }
    let mut input = Reader::new(body, false);
    let (_magic, version, count): (i32, i32, i32) = (input.get()?, input.get()?, input.get()?);
    let certificate = |input: &mut Reader<'_>| -> Result<_, StoreError> {
        if version > 1 {
            skip_text(input)?;
        }
        Ok(input.nullable_bytes()?.ok_or(StoreError::Damaged)?.to_vec().into())
    };
    let mut contents = Contents::default();
    for _ in 0..count {
        let kind: i32 = input.get()?;
        skip_text(&mut input)?;
        let _created: i64 = input.get()?;
        match kind {
            CERTIFICATE_ENTRY => contents.certificates.push(certificate(&mut input)?),
            KEY_ENTRY => {
                let protected = input.nullable_bytes()?.ok_or(StoreError::Damaged)?;
                let chain = (0..input.get::<i32>()?).map(|_| certificate(&mut input));
                let chain: Vec<_> = chain.collect::<Result<_, _>>()?;
                contents.certificates.extend(chain.first().cloned());
                if let (Some(password), None) = (key_password, &contents.own) {
                    contents.own =
                        Some(OwnIdentity { key: unprotect(protected, password)?, chain });
                }
            }
            _ => return Err(StoreError::Damaged),
        }
    }
    Ok(contents)
}

/// Java's text is not quite UTF-8, and nothing here needs it.
fn skip_text(input: &mut Reader<'_>) -> Result<(), StoreError> {
    (0..input.get::<u16>()?).try_for_each(|_| input.get::<i8>().map(drop)).map_err(Into::into)
}

/// Undoes Java's `KeyProtector`.
///
/// The key is a salt, then its bytes masked by a chain of digests, then a digest to check them by.
fn unprotect(protected: &[u8], password: &str) -> Result<PrivateKeyDer<'static>, StoreError> {
    let fields = AnyRef::from_der(protected).and_then(|info| {
        info.sequence(|fields| {
            AnyRef::decode(fields).and_then(|_algorithm| <&OctetStringRef>::decode(fields))
        })
    });
    let data = fields.map_err(|_| StoreError::Damaged)?.as_bytes();
    let (salt, rest) = data.split_first_chunk::<DIGEST_BYTES>().ok_or(StoreError::Damaged)?;
    let (masked, check) = rest.split_last_chunk::<DIGEST_BYTES>().ok_or(StoreError::Damaged)?;
    let (password, mut mask, mut key) = (utf16(password), salt.to_vec(), Vec::new());
    for chunk in masked.chunks(DIGEST_BYTES) {
        mask = sha1(&[&password, &mask]);
        key.extend(chunk.iter().zip(&mask).map(|(byte, mask)| byte ^ mask));
    }
    if sha1(&[&password, &key]) != check {
        return Err(StoreError::KeyPassword);
    }
    Ok(PrivateKeyDer::Pkcs8(key.into()))
}
