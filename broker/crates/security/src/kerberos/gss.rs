//! The tokens of a GSSAPI login: those of Kerberos (RFC 4121), in SASL's order (RFC 4752).

use picky_asn1_x509::oids;
use picky_krb::constants::gss_api::AP_REQ_TOKEN_ID;
use picky_krb::constants::key_usages::{ACCEPTOR_SEAL, AP_REQ_AUTHENTICATOR, INITIATOR_SEAL};
use picky_krb::crypto::aes::AES_MAC_SIZE;
use picky_krb::gss_api::{ApplicationTag0, KrbMessage, WrapToken};
use subtle::ConstantTimeEq;

use super::key::EncryptionKey;
use super::messages::{self, IssuedTicket, Principal};
use crate::login::{LoginError, refused};

pub(super) const GSS_CHECKSUM_TYPE: u32 = 0x8003;
const GSS_C_INTEG_FLAG: u32 = 32;
const NO_CHANNEL_BINDING: [u8; 16] = [0; 16];
/// Nothing is protected after the login. Kafka offers no other choice.
pub(super) const NO_SECURITY_LAYER: u8 = 1;

/// A login whose ticket is sent. What remains is to agree on a security layer, in tokens that are
/// signed with the session key. That also proves who the broker is.
pub(crate) struct SecurityContext {
    wrapper: Wrapper,
    is_complete: bool,
}

impl SecurityContext {
    pub(super) fn new(session_key: EncryptionKey) -> Self {
        let sequence_number = rand::random::<u32>() >> 2;
        Self {
            wrapper: Wrapper { side: Side::Initiator, key: session_key, sequence_number },
            is_complete: false,
        }
    }

    pub(super) fn initial_token(
        &self,
        client: &Principal,
        ticket: &IssuedTicket,
    ) -> Result<Vec<u8>, LoginError> {
        // RFC 4121, 4.1.1, carries the context's flags in place of a checksum.
        let binding_length = (NO_CHANNEL_BINDING.len() as u32).to_le_bytes();
        let flags = [&binding_length[..], &NO_CHANNEL_BINDING, &GSS_C_INTEG_FLAG.to_le_bytes()];
        let checksum = messages::checksum(GSS_CHECKSUM_TYPE, flags.concat());
        let request = messages::ap_req(
            client,
            ticket,
            AP_REQ_AUTHENTICATOR,
            checksum,
            self.wrapper.sequence_number,
        )?;
        messages::encode(&ApplicationTag0(KrbMessage {
            krb5_oid: oids::krb5().into(),
            krb5_token_id: AP_REQ_TOKEN_ID,
            krb_msg: request,
        }))
    }

    /// Returns the answer to the broker's token, or `None` once the login is complete.
    pub fn step(&mut self, challenge: &[u8]) -> Result<Option<Vec<u8>>, LoginError> {
        if std::mem::replace(&mut self.is_complete, true) {
            return Ok(None);
        }
        match self.wrapper.unwrap(challenge).as_deref() {
            Some([offered, _, _, _]) if offered & NO_SECURITY_LAYER != 0 => {
                self.wrapper.wrap(&[NO_SECURITY_LAYER, 0, 0, 0]).map(Some)
            }
            _ => {
                Err(refused("the broker did not prove who it is; check its address and its keytab"))
            }
        }
    }
}

/// The numbers are the flags of that side's tokens.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Initiator = 0,
    Acceptor = 1,
}

/// One side's `GSS_Wrap` and `GSS_Unwrap`, with signatures and no encryption.
pub(super) struct Wrapper {
    pub side: Side,
    pub key: EncryptionKey,
    pub sequence_number: u32,
}

impl Wrapper {
    /// Returns the payload of a token that the other side has signed.
    pub fn unwrap(&self, token: &[u8]) -> Option<Vec<u8>> {
        let other = match self.side {
            Side::Initiator => Side::Acceptor,
            Side::Acceptor => Side::Initiator,
        };
        let mut token = WrapToken::decode(token).ok().filter(|it| it.flags == other as u8)?;
        // The library leaves all that follows the header in `checksum`.
        let mut body = std::mem::take(&mut token.checksum);
        let rotation = usize::from(token.rrc).checked_rem(body.len())?;
        body.rotate_left(rotation);
        let (payload, checksum) = body.split_last_chunk::<AES_MAC_SIZE>()?;
        let expected = self.sign(other, &token, payload).ok()?;
        bool::from(expected.ct_eq(checksum)).then(|| payload.to_vec())
    }

    pub fn wrap(&self, payload: &[u8]) -> Result<Vec<u8>, LoginError> {
        let token = WrapToken {
            flags: self.side as u8,
            ec: AES_MAC_SIZE as u16,
            ..WrapToken::with_seq_number(self.sequence_number.into())
        };
        Ok([&token.header()[..], payload, &self.sign(self.side, &token, payload)?].concat())
    }

    /// RFC 4121, 4.2.4, signs the payload and then the header, with its two counts set to zero.
    fn sign(&self, side: Side, token: &WrapToken, payload: &[u8]) -> Result<Vec<u8>, LoginError> {
        let usage = match side {
            Side::Initiator => INITIATOR_SEAL,
            Side::Acceptor => ACCEPTOR_SEAL,
        };
        let header = WrapToken { ec: 0, rrc: 0, ..token.clone() }.header();
        self.key.checksum(usage, &[payload, &header].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(key_byte: u8) -> SecurityContext {
        SecurityContext::new(EncryptionKey::new(17, &[key_byte; 16]).unwrap())
    }

    #[test]
    fn only_a_broker_with_the_session_key_is_believed() {
        let offer = [NO_SECURITY_LAYER, 1, 0, 0];
        let header = WrapToken { flags: Side::Acceptor as u8, ..WrapToken::with_seq_number(9) };
        let checksum = context(1).wrapper.sign(Side::Acceptor, &header, &offer).unwrap();
        for rrc in [0, 12] {
            let mut body = [&offer[..], &checksum].concat();
            body.rotate_right(rrc.into());
            let token = [&WrapToken { rrc, ..header.clone() }.header()[..], &body].concat();
            assert!(context(1).step(&token).unwrap().is_some());
            assert!(context(2).step(&token).is_err());
        }
        let reflected = context(1).wrapper.wrap(&offer).unwrap();
        assert!(context(1).step(&reflected).is_err());
    }
}
