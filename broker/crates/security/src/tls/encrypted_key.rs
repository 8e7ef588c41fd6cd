//! PKCS #8's encrypted keys.

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use pkcs8::der::Decode;
use pkcs8::der::asn1::{AnyRef, OctetStringRef};
use pkcs8::{AlgorithmIdentifierRef, EncryptedPrivateKeyInfoRef, PrivateKeyInfoRef};
use pkcs12::kdf::{Pkcs12KeyType, derive_key_utf8};
use pkcs12::pbe_params::Pkcs12PbeParams;

use super::contents::StoreError;

/// Java refuses more too.
const MAX_ITERATIONS: i32 = 5_000_000;

/// The ciphers of PKCS #12, which `pkcs8` lacks and every Java has.
#[derive(Clone, Copy)]
enum OldCipher {
    TripleDes,
    Rc2 { key_bytes: usize },
}

pub(super) fn decrypt(der: &[u8], password: &str) -> Result<Vec<u8>, StoreError> {
    if let Ok(info) = EncryptedPrivateKeyInfoRef::try_from(der) {
        return Ok(info.decrypt(password).map_err(|_| StoreError::KeyPassword)?.as_bytes().into());
    }
    let (cipher, parameters, sealed) = with_old_cipher(der).ok_or(StoreError::KeyCipher)?;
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
        let (key, iv) =
            (|length| derive(Pkcs12KeyType::EncryptionKey, length), derive(Pkcs12KeyType::Iv, 8)?);
        let opened = match cipher {
            OldCipher::TripleDes => {
                let cipher = cbc::Decryptor::<des::TdesEde3>::new_from_slices(&key(24)?, &iv);
                cipher.ok()?.decrypt_padded_vec::<Pkcs7>(sealed)
            }
            OldCipher::Rc2 { key_bytes } => {
                let cipher = cbc::Decryptor::<rc2::Rc2>::new_from_slices(&key(key_bytes)?, &iv);
                cipher.ok()?.decrypt_padded_vec::<Pkcs7>(sealed)
            }
        };
        opened.ok().filter(|key| PrivateKeyInfoRef::try_from(&key[..]).is_ok())
    };
    open().ok_or(StoreError::KeyPassword)
}

fn with_old_cipher(der: &[u8]) -> Option<(OldCipher, Pkcs12PbeParams, &[u8])> {
    let [algorithm, sealed] = Vec::<AnyRef<'_>>::from_der(der).ok()?[..] else { return None };
    let algorithm = algorithm.decode_as::<AlgorithmIdentifierRef<'_>>().ok()?;
    let cipher = match algorithm.oid {
        pkcs12::PKCS_12_PBE_WITH_SHAAND3_KEY_TRIPLE_DES_CBC => OldCipher::TripleDes,
        pkcs12::PKCS_12_PBEWITH_SHAAND40_BIT_RC2_CBC => OldCipher::Rc2 { key_bytes: 5 },
        pkcs12::PKCS_12_PBE_WITH_SHAAND128_BIT_RC2_CBC => OldCipher::Rc2 { key_bytes: 16 },
        _ => return None,
    };
    let parameters = algorithm.parameters?.decode_as::<Pkcs12PbeParams>().ok();
    let parameters = parameters.filter(|it| (1..=MAX_ITERATIONS).contains(&it.iterations))?;
    Some((cipher, parameters, sealed.decode_as::<&OctetStringRef>().ok()?.as_bytes()))
}
