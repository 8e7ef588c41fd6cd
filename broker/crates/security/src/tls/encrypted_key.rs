//! PKCS #8's encrypted keys.

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use pkcs8::der::Decode;
use pkcs8::der::asn1::{AnyRef, OctetStringRef};
use pkcs8::{AlgorithmIdentifierRef, EncryptedPrivateKeyInfoRef, PrivateKeyInfoRef};
use pkcs12::PKCS_12_PBE_WITH_SHAAND3_KEY_TRIPLE_DES_CBC;
use pkcs12::kdf::{Pkcs12KeyType, derive_key_utf8};
use pkcs12::pbe_params::Pkcs12PbeParams;

use super::contents::StoreError;

/// Java refuses more too.
const MAX_ITERATIONS: i32 = 5_000_000;

pub(super) fn decrypt(der: &[u8], password: &str) -> Result<Vec<u8>, StoreError> {
    if let Ok(info) = EncryptedPrivateKeyInfoRef::try_from(der) {
        return Ok(info.decrypt(password).map_err(|_| StoreError::KeyPassword)?.as_bytes().into());
    }
    let (parameters, sealed) = with_triple_des(der).ok_or(StoreError::Damaged)?;
    let derive = |kind, length| {
        derive_key_utf8::<sha1::Sha1>(
            password,
            parameters.salt.as_bytes(),
            kind,
            parameters.iterations,
            length,
        )
        .ok()
    };
    let open = || {
        let (key, iv) = (derive(Pkcs12KeyType::EncryptionKey, 24)?, derive(Pkcs12KeyType::Iv, 8)?);
        let cipher = cbc::Decryptor::<des::TdesEde3>::new_from_slices(&key, &iv).ok()?;
        cipher
            .decrypt_padded_vec::<Pkcs7>(sealed)
            .ok()
            .filter(|key| PrivateKeyInfoRef::try_from(&key[..]).is_ok())
    };
    open().ok_or(StoreError::KeyPassword)
}

/// Reads a key under `pbeWithSHA1And3-KeyTripleDES-CBC`, which `pkcs8` lacks and every Java has.
fn with_triple_des(der: &[u8]) -> Option<(Pkcs12PbeParams, &[u8])> {
    let [algorithm, sealed] = Vec::<AnyRef<'_>>::from_der(der).ok()?[..] else { return None };
    let algorithm = algorithm.decode_as::<AlgorithmIdentifierRef<'_>>().ok()?;
    let parameters = algorithm
        .parameters
        .filter(|_| algorithm.oid == PKCS_12_PBE_WITH_SHAAND3_KEY_TRIPLE_DES_CBC)?;
    let parameters = parameters.decode_as::<Pkcs12PbeParams>().ok();
    let parameters = parameters.filter(|it| (1..=MAX_ITERATIONS).contains(&it.iterations))?;
    Some((parameters, sealed.decode_as::<&OctetStringRef>().ok()?.as_bytes()))
}
