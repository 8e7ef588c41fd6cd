//! The messages of Kerberos 5. Fields go by their numbers in RFC 4120.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::cipher::{AES_128, AES_256, Key, Usage};
use crate::der::{
    self, BITS, OCTETS, SEQUENCE, TEXT, TIME, application, field, fields, integer, value,
};

const VERSION: u32 = 5;
const AUTHENTICATOR: u8 = 2;
const AS_REQUEST: u8 = 10;
const TGS_REQUEST: u8 = 12;
const AP_REQUEST: u8 = 14;
const ERROR: u8 = 30;
const PROOF_BY_TICKET: u32 = 1;
const PROOF_BY_TIMESTAMP: u32 = 2;
const NO_OPTIONS: [u8; 5] = [0; 5];
const GSS_CHECKSUM: u32 = 0x8003;
const GSS_INTEGRITY: u32 = 32;

const ASKED_LIFE: Duration = Duration::from_secs(3600);
/// Short, so that a broker's new key is soon picked up, and within any usual ticket's life.
const KEPT_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Principal {
    pub parts: Vec<String>,
    pub realm: String,
}

impl Principal {
    fn name(&self) -> Vec<u8> {
        let parts = self.parts.iter().flat_map(|part| value(TEXT, part.as_bytes()));
        fields(&[(0, integer(1)), (1, value(SEQUENCE, &Vec::from_iter(parts)))])
    }

    fn realm(&self) -> Vec<u8> {
        value(TEXT, self.realm.as_bytes())
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.parts.join("/"), self.realm)
    }
}

#[derive(Clone)]
pub(super) struct Ticket {
    /// Only its service can read it.
    sealed: Vec<u8>,
    pub key: Key,
    issued: Instant,
}

impl Ticket {
    pub fn is_fresh(&self) -> bool {
        self.issued.elapsed() < KEPT_FOR
    }
}

/// Never the same twice, since a server takes that for a replay.
fn now() -> Duration {
    static LATEST: AtomicU64 = AtomicU64::new(0);
    let micros =
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
    LATEST.fetch_max(micros, Ordering::Relaxed);
    Duration::from_micros(LATEST.fetch_add(1, Ordering::Relaxed))
}

fn time(since_epoch: Duration) -> Vec<u8> {
    let text = humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string();
    value(TIME, text.replace(['-', ':', 'T'], "").as_bytes())
}

/// The shape of encrypted data, of a checksum and of a proof: a type and some bytes.
fn typed((kind_field, bytes_field): (u8, u8), kind: u32, bytes: &[u8]) -> Vec<u8> {
    fields(&[(kind_field, integer(kind)), (bytes_field, value(OCTETS, bytes))])
}

fn encrypted(key: &Key, usage: Usage, message: &[u8]) -> Vec<u8> {
    typed((0, 2), key.kind(), &key.encrypt(usage, message))
}

fn request_body(client: &Principal, service: &Principal, kinds: &[u32], nonce: u32) -> Vec<u8> {
    fields(&[
        (0, value(BITS, &NO_OPTIONS)),
        (1, client.name()),
        (2, service.realm()),
        (3, service.name()),
        (5, time(now() + ASKED_LIFE)),
        (7, integer(nonce)),
        (8, value(SEQUENCE, &Vec::from_iter(kinds.iter().copied().flat_map(integer)))),
    ])
}

fn kdc_request(kind: u8, proof_kind: u32, proof: &[u8], body: Vec<u8>) -> Vec<u8> {
    let proofs = value(SEQUENCE, &typed((1, 2), proof_kind, proof));
    value(
        application(kind),
        &fields(&[(1, integer(VERSION)), (2, integer(kind.into())), (3, proofs), (4, body)]),
    )
}

/// Asks for the ticket that gets other tickets, with the client's own key.
pub(super) fn first_request(client: &Principal, key: &Key, nonce: u32) -> Vec<u8> {
    let service = Principal {
        parts: vec!["krbtgt".into(), client.realm.clone()],
        realm: client.realm.clone(),
    };
    let now = now();
    let proof = encrypted(
        key,
        Usage::Timestamp,
        &fields(&[(0, time(now)), (1, integer(now.subsec_micros()))]),
    );
    kdc_request(
        AS_REQUEST,
        PROOF_BY_TIMESTAMP,
        &proof,
        request_body(client, &service, &[key.kind()], nonce),
    )
}

pub(super) fn service_request(
    client: &Principal,
    granting: &Ticket,
    service: &Principal,
    nonce: u32,
) -> Vec<u8> {
    let (key, body) = (&granting.key, request_body(client, service, &[AES_256, AES_128], nonce));
    let checksum = typed((0, 1), key.checksum_kind(), &key.checksum(Usage::TgsChecksum, &body));
    let proof = show_ticket(client, granting, Usage::TgsAuthenticator, checksum, nonce);
    kdc_request(TGS_REQUEST, PROOF_BY_TICKET, &proof, body)
}

pub(super) fn login_request(client: &Principal, ticket: &Ticket, sequence: u32) -> Vec<u8> {
    let no_channel_binding = [0; 16];
    let flags =
        [&16u32.to_le_bytes()[..], &no_channel_binding, &GSS_INTEGRITY.to_le_bytes()].concat();
    show_ticket(
        client,
        ticket,
        Usage::LoginAuthenticator,
        typed((0, 1), GSS_CHECKSUM, &flags),
        sequence,
    )
}

fn show_ticket(
    client: &Principal,
    ticket: &Ticket,
    usage: Usage,
    checksum: Vec<u8>,
    sequence: u32,
) -> Vec<u8> {
    let now = now();
    let authenticator = fields(&[
        (0, integer(VERSION)),
        (1, client.realm()),
        (2, client.name()),
        (3, checksum),
        (4, integer(now.subsec_micros())),
        (5, time(now)),
        (7, integer(sequence)),
    ]);
    let request = fields(&[
        (0, integer(VERSION)),
        (1, integer(AP_REQUEST.into())),
        (2, value(BITS, &NO_OPTIONS)),
        (3, ticket.sealed.clone()),
        (4, encrypted(&ticket.key, usage, &value(application(AUTHENTICATOR), &authenticator))),
    ]);
    value(application(AP_REQUEST), &request)
}

/// `None` if the reply is no error.
pub(super) fn error_code(reply: &[u8]) -> Option<u32> {
    der::integer_field(der::content(reply).filter(|_| reply[0] == application(ERROR))?, 6)
}

/// `None` unless it is sealed with one of `keys` and answers the request with this `nonce`.
pub(super) fn read_reply(reply: &[u8], keys: &[Key], usage: Usage, nonce: u32) -> Option<Ticket> {
    let reply = der::content(reply)?;
    let sealed = der::content(field(field(reply, 6)?, 2)?)?;
    let secret = keys.iter().find_map(|key| key.decrypt(usage, sealed))?;
    let secret =
        der::content(&secret).filter(|secret| der::integer_field(secret, 2) == Some(nonce))?;
    let key = field(secret, 0)?;
    let key = Key::new(der::integer_field(key, 0)?, der::content(field(key, 1)?)?)?;
    Some(Ticket { sealed: field(reply, 5)?.to_vec(), key, issued: Instant::now() })
}
