//! `aes128-cts-hmac-sha1-96` and `aes256-cts-hmac-sha1-96` (RFC 3961 and 3962).

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};
use aes::{Aes128, Aes256};
use ring::hmac;
use subtle::ConstantTimeEq;

pub(super) const AES_128: u32 = 17;
pub(super) const AES_256: u32 = 18;
pub(super) const CHECKSUM_BYTES: usize = 12;
const BLOCK: usize = 16;

const FOR_CHECKSUM: u8 = 0x99;
const FOR_ENCRYPTION: u8 = 0xaa;
const FOR_INTEGRITY: u8 = 0x55;

type Block = [u8; BLOCK];

/// Each use of a key has keys of its own.
#[derive(Clone, Copy)]
pub(super) enum Usage {
    Timestamp = 1,
    AsReply = 3,
    TgsChecksum = 6,
    TgsAuthenticator = 7,
    TgsReply = 8,
    LoginAuthenticator = 11,
    AcceptorSeal = 22,
    InitiatorSeal = 24,
}

#[derive(Clone)]
pub(super) enum Key {
    Aes128([u8; 16]),
    Aes256([u8; 32]),
}

fn xor(a: Block, b: Block) -> Block {
    std::array::from_fn(|place| a[place] ^ b[place])
}

/// Filled up with zeros.
fn block(bytes: &[u8]) -> Block {
    std::array::from_fn(|place| bytes.get(place).copied().unwrap_or(0))
}

impl Key {
    /// `None` for any other type of encryption.
    pub fn new(kind: u32, bytes: &[u8]) -> Option<Self> {
        match kind {
            AES_128 => bytes.try_into().ok().map(Self::Aes128),
            AES_256 => bytes.try_into().ok().map(Self::Aes256),
            _ => None,
        }
    }

    pub fn kind(&self) -> u32 {
        if matches!(self, Self::Aes128(_)) { AES_128 } else { AES_256 }
    }

    pub fn checksum_kind(&self) -> u32 {
        if matches!(self, Self::Aes128(_)) { 15 } else { 16 }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Aes128(bytes) => bytes,
            Self::Aes256(bytes) => bytes,
        }
    }

    fn forward(&self, block: Block) -> Block {
        let mut block = block.into();
        match self {
            Self::Aes128(key) => Aes128::new(key.into()).encrypt_block(&mut block),
            Self::Aes256(key) => Aes256::new(key.into()).encrypt_block(&mut block),
        }
        block.into()
    }

    fn backward(&self, block: Block) -> Block {
        let mut block = block.into();
        match self {
            Self::Aes128(key) => Aes128::new(key.into()).decrypt_block(&mut block),
            Self::Aes256(key) => Aes256::new(key.into()).decrypt_block(&mut block),
        }
        block.into()
    }

    fn derive(&self, usage: Usage, purpose: u8) -> Self {
        let first = self.forward(fold([0, 0, 0, usage as u8, purpose]));
        match self {
            Self::Aes128(_) => Self::Aes128(first),
            Self::Aes256(_) => {
                let both = [first, self.forward(first)];
                Self::Aes256(std::array::from_fn(|place| both[place / BLOCK][place % BLOCK]))
            }
        }
    }

    fn mac(&self, usage: Usage, purpose: u8, message: &[u8]) -> Vec<u8> {
        let key = hmac::Key::new(
            hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            self.derive(usage, purpose).bytes(),
        );
        hmac::sign(&key, message).as_ref()[..CHECKSUM_BYTES].to_vec()
    }

    pub fn checksum(&self, usage: Usage, message: &[u8]) -> Vec<u8> {
        self.mac(usage, FOR_CHECKSUM, message)
    }

    pub fn verifies(&self, usage: Usage, message: &[u8], checksum: &[u8]) -> bool {
        self.checksum(usage, message).ct_eq(checksum).into()
    }

    /// CBC behind a random block, with the last two blocks swapped and cut to the text's length.
    /// `message` is not empty.
    pub fn encrypt(&self, usage: Usage, message: &[u8]) -> Vec<u8> {
        let (key, plain) =
            (self.derive(usage, FOR_ENCRYPTION), [&rand::random::<Block>(), message].concat());
        let chained = plain.chunks(BLOCK).scan([0; BLOCK], |previous, chunk| {
            *previous = key.forward(xor(*previous, block(chunk)));
            Some(*previous)
        });
        let mut blocks: Vec<_> = chained.collect();
        if let [.., before, last] = &mut blocks[..] {
            std::mem::swap(before, last);
        }
        [&blocks.as_flattened()[..plain.len()], &self.mac(usage, FOR_INTEGRITY, &plain)].concat()
    }

    /// `None` if it was not encrypted with this key, or was changed since.
    pub fn decrypt(&self, usage: Usage, sealed: &[u8]) -> Option<Vec<u8>> {
        let (text, mac) = sealed.split_last_chunk::<CHECKSUM_BYTES>()?;
        let key = self.derive(usage, FOR_ENCRYPTION);
        let mut blocks: Vec<_> = text.chunks(BLOCK).map(block).collect();
        let [.., last, cut] = &mut blocks[..] else { return None };
        // What was cut off shows through the zeros that filled up the last block.
        let kept = (text.len() - 1) % BLOCK + 1;
        cut[kept..].copy_from_slice(&key.backward(*last)[kept..]);
        std::mem::swap(last, cut);
        let previous = [[0; BLOCK]].into_iter().chain(blocks.iter().copied());
        let plain = blocks
            .iter()
            .zip(previous)
            .flat_map(|(block, previous)| xor(key.backward(*block), previous));
        let plain: Vec<_> = plain.take(text.len()).collect();
        bool::from(self.mac(usage, FOR_INTEGRITY, &plain).ct_eq(mac))
            .then(|| plain[BLOCK..].to_vec())
    }
}

/// Stretches five bytes to a block: copies that are each turned 13 bits further, added up in ones'
/// complement.
fn fold(constant: [u8; 5]) -> Block {
    const BITS: u32 = 40;
    let number = constant.iter().fold(0u64, |number, byte| number << 8 | u64::from(*byte));
    let copies = (0..BLOCK as u32).flat_map(|copy| {
        let turn = 13 * copy % BITS;
        (number >> turn | number << (BITS - turn)).to_be_bytes().into_iter().skip(3)
    });
    let sum = Vec::from_iter(copies).chunks(BLOCK).fold(0u128, |sum, chunk| {
        let (sum, carry) = sum.overflowing_add(u128::from_be_bytes(block(chunk)));
        sum + u128::from(carry)
    });
    sum.to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_any_length_opens_only_unchanged_and_for_its_own_use() {
        for key in [Key::Aes128(rand::random()), Key::Aes256(rand::random())] {
            for length in 1..50 {
                let message = Vec::from_iter(0..length);
                let mut sealed = key.encrypt(Usage::AsReply, &message);
                assert_eq!(key.decrypt(Usage::AsReply, &sealed), Some(message));
                assert_eq!(key.decrypt(Usage::TgsReply, &sealed), None);
                sealed[usize::from(length)] ^= 1;
                assert_eq!(key.decrypt(Usage::AsReply, &sealed), None);
            }
        }
    }
}
