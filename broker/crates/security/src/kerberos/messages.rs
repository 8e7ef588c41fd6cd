//! Fills in the messages of RFC 4120 that Ferry sends, and reads the KDC's replies.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use picky_asn1::bit_string::BitString;
use picky_asn1::date::GeneralizedTime;
use picky_asn1::restricted_string::Ia5String;
use picky_asn1::wrapper::{Asn1SequenceOf, IntegerAsn1, OctetStringAsn1, Optional};
use picky_asn1_der::application_tag::ApplicationTag;
use picky_asn1_der::from_bytes;
use picky_krb::constants::key_usages::{
    AP_REP_ENC, AS_REP_ENC, AS_REQ_TIMESTAMP, TGS_REP_ENC_SESSION_KEY,
    TGS_REQ_PA_DATA_AP_REQ_AUTHENTICATOR, TGS_REQ_PA_DATA_AP_REQ_AUTHENTICATOR_CKSUM,
};
use picky_krb::constants::types::{
    AP_REP_MSG_TYPE, AP_REQ_MSG_TYPE, AS_REQ_MSG_TYPE, NT_PRINCIPAL, PA_ENC_TIMESTAMP,
    PA_TGS_REQ_TYPE, TGS_REQ_MSG_TYPE,
};
use picky_krb::data_types::{
    Authenticator, AuthenticatorInner, Checksum, EncApRepPart, EncApRepPartInner, EncryptedData,
    KerberosFlags, KerberosStringAsn1, KerberosTime, PaData, PaEncTsEnc, PrincipalName, Ticket,
};
use picky_krb::messages::{
    ApRep, ApRepInner, ApReq, ApReqInner, AsRep, EncAsRepPart, EncTgsRepPart, KdcRep, KdcReq,
    KdcReqBody, KrbError, TgsRep,
};
use time::OffsetDateTime;

use super::key::{ETYPES, EncryptionKey};
use crate::login::{LoginError, refused};

const PROTOCOL_VERSION: u8 = 5;
const REQUESTED_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Principal {
    pub components: Vec<String>,
    pub realm: String,
}

impl Principal {
    pub fn read(name: &PrincipalName, realm: &KerberosStringAsn1) -> Self {
        let components = name.name_string.0.0.iter().map(|it| it.0.to_string());
        Self { components: components.collect(), realm: realm.0.to_string() }
    }

    pub fn name(&self) -> Result<PrincipalName, LoginError> {
        let components = self.components.iter().map(|component| string(component));
        Ok(PrincipalName {
            name_type: integer(NT_PRINCIPAL).into(),
            name_string: Asn1SequenceOf(components.collect::<Result<_, _>>()?).into(),
        })
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.components.join("/"), self.realm)
    }
}

/// A ticket, which only its service can read, and the key that goes with it.
#[derive(Clone)]
pub(super) struct IssuedTicket {
    pub ticket: Ticket,
    pub session_key: EncryptionKey,
}

/// Asks for a ticket-granting ticket. An encrypted timestamp proves that the client has `key`.
pub(super) fn as_req(
    client: &Principal,
    key: &EncryptionKey,
    nonce: u32,
) -> Result<Vec<u8>, LoginError> {
    let realm = &client.realm;
    let krbtgt =
        Principal { components: vec!["krbtgt".into(), realm.clone()], realm: realm.clone() };
    let now = now();
    let timestamp = PaEncTsEnc {
        patimestamp: kerberos_time(now).into(),
        pausec: present(integer(now.microsecond())),
    };
    let padata = encode(&encrypt(key, AS_REQ_TIMESTAMP, &encode(&timestamp)?)?)?;
    let body = kdc_req_body(client, &krbtgt, &[key.etype()], nonce)?;
    kdc_req::<AS_REQ_MSG_TYPE>(&PA_ENC_TIMESTAMP, padata, body)
}

/// Asks for a ticket to `service`, with the ticket-granting ticket `tgt`.
pub(super) fn tgs_req(
    client: &Principal,
    tgt: &IssuedTicket,
    service: &Principal,
    nonce: u32,
) -> Result<Vec<u8>, LoginError> {
    let key = &tgt.session_key;
    let body = kdc_req_body(client, service, &ETYPES.each_ref().map(u32::from), nonce)?;
    let signed = key.checksum(TGS_REQ_PA_DATA_AP_REQ_AUTHENTICATOR_CKSUM, &encode(&body)?)?;
    let checksum = checksum(key.checksum_type(), signed);
    let padata = ap_req(client, tgt, TGS_REQ_PA_DATA_AP_REQ_AUTHENTICATOR, checksum, nonce)?;
    kdc_req::<TGS_REQ_MSG_TYPE>(&PA_TGS_REQ_TYPE, encode(&padata)?, body)
}

/// Shows a ticket to its service. The authenticator proves that the client has its session key.
pub(super) fn ap_req(
    client: &Principal,
    issued: &IssuedTicket,
    usage: i32,
    checksum: Checksum,
    sequence_number: u32,
) -> Result<ApReq, LoginError> {
    let now = now();
    let authenticator = Authenticator::from(AuthenticatorInner {
        authenticator_vno: integer(PROTOCOL_VERSION).into(),
        crealm: string(&client.realm)?.into(),
        cname: client.name()?.into(),
        cksum: present(checksum),
        cusec: integer(now.microsecond()).into(),
        ctime: kerberos_time(now).into(),
        subkey: Optional(None),
        seq_number: present(integer(sequence_number)),
        authorization_data: Optional(None),
    });
    Ok(ApReq::from(ApReqInner {
        pvno: integer(PROTOCOL_VERSION).into(),
        msg_type: integer(AP_REQ_MSG_TYPE).into(),
        ap_options: no_flags().into(),
        ticket: issued.ticket.clone().into(),
        authenticator: encrypt(&issued.session_key, usage, &encode(&authenticator)?)?.into(),
    }))
}

/// Proves to a client that the service could open its ticket.
pub(super) fn ap_rep(
    session_key: &EncryptionKey,
    authenticator: &AuthenticatorInner,
    sequence_number: u32,
) -> Result<ApRep, LoginError> {
    let part = EncApRepPart::from(EncApRepPartInner {
        ctime: authenticator.ctime.0.clone().into(),
        cusec: authenticator.cusec.0.clone().into(),
        subkey: Optional(None),
        seq_number: present(integer(sequence_number)),
    });
    Ok(ApRep::from(ApRepInner {
        pvno: integer(PROTOCOL_VERSION).into(),
        msg_type: integer(AP_REP_MSG_TYPE).into(),
        enc_part: encrypt(session_key, AP_REP_ENC, &encode(&part)?)?.into(),
    }))
}

/// Returns the low 32 bits.
pub(super) fn number(integer: &IntegerAsn1) -> u32 {
    integer.0.iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

pub(super) fn checksum(checksum_type: u32, value: Vec<u8>) -> Checksum {
    Checksum { cksumtype: integer(checksum_type).into(), checksum: OctetStringAsn1(value).into() }
}

/// Why a reply of the KDC gave no ticket.
pub(super) enum NoTicket {
    /// The reply is a KRB-ERROR with this code.
    Refused(u32),
    /// None of the keys opens the reply.
    WrongKey,
    /// The reply cannot be parsed, or it answers another request.
    Malformed,
}

pub(super) fn read_as_rep(
    reply: &[u8],
    keys: &[EncryptionKey],
    nonce: u32,
) -> Result<IssuedTicket, NoTicket> {
    let parsed = from_bytes::<AsRep>(reply).map_err(|_| read_krb_error(reply))?;
    open(parsed.0, keys, AS_REP_ENC, nonce)
}

pub(super) fn read_tgs_rep(
    reply: &[u8],
    tgt: &IssuedTicket,
    nonce: u32,
) -> Result<IssuedTicket, NoTicket> {
    let parsed = from_bytes::<TgsRep>(reply).map_err(|_| read_krb_error(reply))?;
    open(parsed.0, std::slice::from_ref(&tgt.session_key), TGS_REP_ENC_SESSION_KEY, nonce)
}

fn read_krb_error(reply: &[u8]) -> NoTicket {
    from_bytes::<KrbError>(reply)
        .map_or(NoTicket::Malformed, |error| NoTicket::Refused(error.0.error_code.0))
}

fn open(
    reply: KdcRep,
    keys: &[EncryptionKey],
    usage: i32,
    nonce: u32,
) -> Result<IssuedTicket, NoTicket> {
    let ciphertext = &reply.enc_part.0.cipher.0.0;
    let plain = keys.iter().find_map(|key| key.decrypt(usage, ciphertext));
    let plain = plain.ok_or(NoTicket::WrongKey)?;
    // RFC 4120, 5.4.2, lets a KDC use either tag in either reply, and MIT's does.
    let part = from_bytes::<EncTgsRepPart>(&plain)
        .map(|part| part.0)
        .or_else(|_| from_bytes::<EncAsRepPart>(&plain).map(|part| part.0));
    let part = part.ok().filter(|part| part.nonce.0 == integer(nonce));
    let key = part.ok_or(NoTicket::Malformed)?.key.0;
    let etype = ETYPES.iter().map(u32::from).find(|etype| key.key_type.0 == integer(*etype));
    let session_key = etype.and_then(|etype| EncryptionKey::new(etype, &key.key_value.0.0));
    Ok(IssuedTicket {
        ticket: reply.ticket.0,
        session_key: session_key.ok_or(NoTicket::Malformed)?,
    })
}

fn kdc_req<const MESSAGE_TYPE: u8>(
    padata_type: &[u8],
    padata: Vec<u8>,
    body: KdcReqBody,
) -> Result<Vec<u8>, LoginError> {
    let padata = PaData {
        padata_type: IntegerAsn1(padata_type.into()).into(),
        padata_data: OctetStringAsn1(padata).into(),
    };
    encode(&ApplicationTag::<_, MESSAGE_TYPE>(KdcReq {
        pvno: integer(PROTOCOL_VERSION).into(),
        msg_type: integer(MESSAGE_TYPE).into(),
        padata: present(Asn1SequenceOf(vec![padata])),
        req_body: body.into(),
    }))
}

fn kdc_req_body(
    client: &Principal,
    service: &Principal,
    etypes: &[u32],
    nonce: u32,
) -> Result<KdcReqBody, LoginError> {
    Ok(KdcReqBody {
        kdc_options: no_flags().into(),
        cname: present(client.name()?),
        realm: string(&service.realm)?.into(),
        sname: present(service.name()?),
        from: Optional(None),
        till: kerberos_time(now() + REQUESTED_LIFETIME).into(),
        rtime: Optional(None),
        nonce: integer(nonce).into(),
        etype: Asn1SequenceOf(etypes.iter().copied().map(integer).collect()).into(),
        addresses: Optional(None),
        enc_authorization_data: Optional(None),
        additional_tickets: Optional(None),
    })
}

pub(super) fn encrypt(
    key: &EncryptionKey,
    usage: i32,
    message: &[u8],
) -> Result<EncryptedData, LoginError> {
    Ok(EncryptedData {
        etype: integer(key.etype()).into(),
        kvno: Optional(None),
        cipher: OctetStringAsn1(key.encrypt(usage, message)?).into(),
    })
}

pub(super) fn encode(message: &impl serde::Serialize) -> Result<Vec<u8>, LoginError> {
    picky_asn1_der::to_vec(message)
        .map_err(|error| refused(format!("a Kerberos message cannot be encoded ({error})")))
}

/// Never returns the same time twice, since a server takes that for a replay.
fn now() -> OffsetDateTime {
    static LATEST_MICROS: AtomicU64 = AtomicU64::new(0);
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    LATEST_MICROS.fetch_max(since_epoch.as_micros() as u64, Ordering::Relaxed);
    let micros = LATEST_MICROS.fetch_add(1, Ordering::Relaxed);
    OffsetDateTime::UNIX_EPOCH + Duration::from_micros(micros)
}

pub(super) fn kerberos_time(time: OffsetDateTime) -> KerberosTime {
    GeneralizedTime::from(time).into()
}

pub(super) fn integer(number: impl Into<u32>) -> IntegerAsn1 {
    IntegerAsn1::from_bytes_be_unsigned(number.into().to_be_bytes().into())
}

pub(super) fn string(text: &str) -> Result<KerberosStringAsn1, LoginError> {
    let not_ascii = |_| refused(format!("the Kerberos name {text} is not ASCII; use one that is"));
    Ok(Ia5String::from_string(text.into()).map_err(not_ascii)?.into())
}

fn no_flags() -> KerberosFlags {
    BitString::with_bytes(vec![0; 4]).into()
}

fn present<T, Tagged: From<T>>(value: T) -> Optional<Option<Tagged>> {
    Optional(Some(value.into()))
}
