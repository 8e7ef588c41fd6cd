//! GSSAPI as a server. A client's ticket is opened with the keytab, so the KDC is never asked.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use parking_lot::Mutex;
use picky_asn1_der::from_bytes;
use picky_asn1_x509::oids;
use picky_krb::constants::gss_api::{AP_REP_TOKEN_ID, AP_REQ_TOKEN_ID};
use picky_krb::constants::key_usages::{AP_REQ_AUTHENTICATOR, TICKET_REP};
use picky_krb::data_types::{
    Authenticator, AuthenticatorInner, EncTicketPart, EncTicketPartInner, KerberosTime,
};
use picky_krb::gss_api::{ApplicationTag0, KrbMessage};
use picky_krb::messages::ApReq;
use time::OffsetDateTime;

use super::gss::{GSS_CHECKSUM_TYPE, NO_SECURITY_LAYER, Side, Wrapper};
use super::key::EncryptionKey;
use super::messages::{self, Principal, number};
use super::replays::{MAX_CLOCK_SKEW, ReplayCache};
use super::short_names::ShortNamer;
use super::{default_realm, keytab, principal, read_conf};
use crate::jaas::{self, Jaas};
use crate::login::{LoginError, check_authzid, refused};
use crate::settings::{fault, get, read_file};
use crate::{SettingError, Settings};

const GSS_C_MUTUAL_FLAG: u8 = 2;
/// The flags follow the hash of the channel binding, and its length.
const FLAGS_POSITION: usize = 20;
const INVALID_TICKET_FLAG: usize = 7;

/// Listeners may share a principal, so they share this too.
static REPLAYS: LazyLock<Mutex<ReplayCache>> = LazyLock::new(Mutex::default);

pub(crate) struct Acceptor {
    service: Principal,
    keytab: String,
    /// The keys of the last keytab that could be read, in every version.
    keys: Mutex<Vec<EncryptionKey>>,
    names: ShortNamer,
}

/// A login whose ticket is accepted.
pub(crate) struct AcceptedLogin {
    acceptor: Arc<Acceptor>,
    client: Principal,
    wrapper: Wrapper,
    has_offered: bool,
}

fn malformed<E>(_: E) -> LoginError {
    refused("the token is not one of Kerberos; check sasl.mechanism")
}

impl Acceptor {
    pub fn new(settings: &Settings, jaas: &Jaas) -> Result<Self, SettingError> {
        let keytab = get(&jaas.options, "keyTab").ok_or_else(|| {
            let remedy = "give keyTab and principal in listener.name.LISTENER.gssapi.sasl.jaas.config, \
                or list other mechanisms in sasl.enabled.mechanisms";
            fault(jaas::KEY, format!("GSSAPI, Kafka's default mechanism, has no keytab; {remedy}"))
        })?;
        let default_realm = default_realm(settings, &read_conf(settings)?);
        let service = principal(jaas, default_realm.as_deref())?;
        Ok(Self {
            keys: keytab::every_key_of(&read_file(jaas::KEY, keytab)?, &service)?.into(),
            names: ShortNamer::new(settings, default_realm.as_ref().unwrap_or(&service.realm))?,
            keytab: keytab.into(),
            service,
        })
    }

    /// The user as whom a node with this keytab logs in here.
    pub fn own_user(&self) -> Result<String, LoginError> {
        self.names.apply(&self.service)
    }

    /// Takes the client's first token, and returns the answer.
    pub fn accept(self: &Arc<Self>, token: &[u8]) -> Result<(AcceptedLogin, Vec<u8>), LoginError> {
        let message =
            KrbMessage::<ApReq>::decode_application_krb_message(token).map_err(malformed)?.0;
        if message.krb5_oid.0 != oids::krb5() || message.krb5_token_id != AP_REQ_TOKEN_ID {
            return Err(malformed(()));
        }
        let request = message.krb_msg.0;
        let ticket = self.open(&request.ticket.0.0)?;
        let session_key = key(&ticket.key.0)?;
        let sealed = &request.authenticator.0.cipher.0.0;
        let opened = session_key.decrypt(AP_REQ_AUTHENTICATOR, sealed);
        let opened =
            opened.ok_or_else(|| refused("the ticket is not the client's own; get a new one"))?;
        let authenticator = from_bytes::<Authenticator>(&opened).map_err(malformed)?.0;
        let client = check(&ticket, &authenticator, OffsetDateTime::now_utc())?;
        let checksum = authenticator
            .cksum
            .0
            .as_ref()
            .filter(|it| number(&it.cksumtype.0) == GSS_CHECKSUM_TYPE);
        let flags =
            checksum.and_then(|it| it.checksum.0.0.get(FLAGS_POSITION)).ok_or(malformed(()))?;
        REPLAYS.lock().admit(sealed, Instant::now()).map_err(refused)?;

        let subkey = authenticator.subkey.0.as_ref().map(|it| key(&it.0)).transpose()?;
        // Both sides count from the client's number, as they must where there is no AP-REP.
        let sequence_number = authenticator.seq_number.0.as_ref().map_or(0, |it| number(&it.0));
        let wrapper = Wrapper {
            side: Side::Acceptor,
            key: subkey.unwrap_or(session_key.clone()),
            sequence_number,
        };
        let mut login =
            AcceptedLogin { acceptor: self.clone(), client, wrapper, has_offered: false };
        let answer = if flags & GSS_C_MUTUAL_FLAG == 0 {
            login.offer()?
        } else {
            messages::encode(&ApplicationTag0(KrbMessage {
                krb5_oid: oids::krb5().into(),
                krb5_token_id: AP_REP_TOKEN_ID,
                krb_msg: messages::ap_rep(&session_key, &authenticator, sequence_number)?,
            }))?
        };
        Ok((login, answer))
    }

    /// The keytab is read for each login, so that a key that is added or removed counts at once.
    fn open(
        &self,
        ticket: &picky_krb::data_types::TicketInner,
    ) -> Result<EncTicketPartInner, LoginError> {
        let (asked, service) = (Principal::read(&ticket.sname.0, &ticket.realm.0), &self.service);
        if !asked.to_string().eq_ignore_ascii_case(&service.to_string()) {
            return Err(refused(format!(
                "the ticket is not for {service}; check sasl.kerberos.service.name, and use the broker's full host name"
            )));
        }
        let read =
            read_file(jaas::KEY, &self.keytab).and_then(|it| keytab::every_key_of(&it, service));
        let keys = match read {
            Ok(keys) => {
                self.keys.lock().clone_from(&keys);
                keys
            }
            Err(_) => self.keys.lock().clone(),
        };
        let sealed = &ticket.enc_part.0;
        let mut keys = keys.iter().filter(|key| key.etype() == number(&sealed.etype.0));
        let opened = keys.find_map(|key| key.decrypt(TICKET_REP, &sealed.cipher.0.0)).ok_or_else(|| {
            refused(format!("the broker's keytab has no AES-SHA1 key that opens the ticket; export the current keys of {service}"))
        })?;
        Ok(from_bytes::<EncTicketPart>(&opened).map_err(malformed)?.0)
    }
}

fn key(key: &picky_krb::data_types::EncryptionKey) -> Result<EncryptionKey, LoginError> {
    EncryptionKey::new(number(&key.key_type.0), &key.key_value.0.0).ok_or_else(|| {
        refused("the session key is of a type that Ferry lacks; put aes256-cts-hmac-sha1-96 first in the client's krb5.conf")
    })
}

/// Makes the checks of RFC 4120, 3.2.3, and returns the client.
fn check(
    ticket: &EncTicketPartInner,
    authenticator: &AuthenticatorInner,
    now: OffsetDateTime,
) -> Result<Principal, LoginError> {
    let time = |time: &KerberosTime| OffsetDateTime::try_from(time.0.clone()).map_err(malformed);
    let client = Principal::read(&ticket.cname.0, &ticket.crealm.0);
    let start = time(ticket.starttime.0.as_ref().map_or(&ticket.auth_time.0, |it| &it.0))?;
    let problem = if client != Principal::read(&authenticator.cname.0, &authenticator.crealm.0) {
        "the ticket is another client's; get a new one"
    } else if (time(&authenticator.ctime.0)? - now).unsigned_abs() > MAX_CLOCK_SKEW {
        "the client's clock is more than five minutes off the broker's; set both right"
    } else if now + MAX_CLOCK_SKEW < start || ticket.flags.0.0.is_set(INVALID_TICKET_FLAG) {
        "the ticket is not valid yet; get a new one"
    } else if now - MAX_CLOCK_SKEW > time(&ticket.endtime.0)? {
        "the ticket has expired; get a new one"
    } else {
        return Ok(client);
    };
    Err(refused(problem))
}

impl AcceptedLogin {
    fn offer(&mut self) -> Result<Vec<u8>, LoginError> {
        self.has_offered = true;
        self.wrapper.wrap(&[NO_SECURITY_LAYER, 0, 0, 0])
    }

    /// Returns the answer to the client's token and, once the login is complete, the user.
    pub fn step(&mut self, token: &[u8]) -> Result<(Vec<u8>, Option<String>), LoginError> {
        if !self.has_offered {
            return Ok((self.offer()?, None));
        }
        let choice = self.wrapper.unwrap(token);
        let Some([NO_SECURITY_LAYER, _, _, _, authzid @ ..]) = choice.as_deref() else {
            return Err(refused(
                "the client did not agree on the login's last step; use sasl.qop=auth",
            ));
        };
        check_authzid(&String::from_utf8_lossy(authzid), &self.client.to_string())?;
        Ok((Vec::new(), Some(self.acceptor.names.apply(&self.client)?)))
    }
}

pub(super) fn parse_as_everything(bytes: &[u8]) {
    drop(KrbMessage::<ApReq>::decode_application_krb_message(bytes));
    drop(from_bytes::<Authenticator>(bytes));
}

#[cfg(test)]
mod tests {
    use picky_asn1::bit_string::BitString;
    use picky_asn1::wrapper::{OctetStringAsn1, Optional};
    use picky_krb::data_types::{TicketInner, TransitedEncoding};

    use super::super::SecurityContext;
    use super::super::messages::{IssuedTicket, encode, encrypt, integer, kerberos_time, string};
    use super::*;

    const HOUR: time::Duration = time::Duration::HOUR;

    fn named(name: &str) -> Principal {
        Principal { components: name.split('/').map(String::from).collect(), realm: "SHOP".into() }
    }

    fn aes(byte: u8) -> EncryptionKey {
        EncryptionKey::new(17, &[byte; 16]).unwrap()
    }

    /// A ticket for `ann` with the session key 9, as a KDC issues it.
    fn ticket(service: &str, service_key: u8, starts_in: time::Duration) -> IssuedTicket {
        let (start, realm) = (OffsetDateTime::now_utc() + starts_in, || string("SHOP").unwrap());
        let key = picky_krb::data_types::EncryptionKey {
            key_type: integer(17u8).into(),
            key_value: OctetStringAsn1(vec![9; 16]).into(),
        };
        let part = EncTicketPart::from(EncTicketPartInner {
            flags: picky_krb::data_types::KerberosFlags::from(BitString::with_bytes(vec![0; 4]))
                .into(),
            key: key.into(),
            crealm: realm().into(),
            cname: named("ann").name().unwrap().into(),
            transited: TransitedEncoding {
                tr_type: integer(1u8).into(),
                contents: OctetStringAsn1(vec![1]).into(),
            }
            .into(),
            auth_time: kerberos_time(start).into(),
            starttime: Optional(None),
            endtime: kerberos_time(start + HOUR).into(),
            renew_till: Optional(None),
            caddr: Optional(None),
            authorization_data: Optional(None),
        });
        let ticket = TicketInner {
            tkt_vno: integer(5u8).into(),
            realm: realm().into(),
            sname: named(service).name().unwrap().into(),
            enc_part: encrypt(&aes(service_key), TICKET_REP, &encode(&part).unwrap())
                .unwrap()
                .into(),
        };
        IssuedTicket { ticket: picky_krb::data_types::Ticket::from(ticket), session_key: aes(9) }
    }

    fn acceptor() -> Arc<Acceptor> {
        let (service, names) =
            (named("kafka/host"), ShortNamer::new(&Settings::new(), "SHOP").unwrap());
        Arc::new(Acceptor {
            service,
            keytab: String::new(),
            keys: vec![aes(1), aes(2)].into(),
            names,
        })
    }

    fn log_in(client: &str, ticket: &IssuedTicket) -> Result<Option<String>, LoginError> {
        let mut context = SecurityContext::new(ticket.session_key.clone());
        let first = context.initial_token(&named(client), ticket)?;
        let (mut login, offer) = acceptor().accept(&first)?;
        assert!(acceptor().accept(&first).err().unwrap().to_string().contains("used before"));
        assert!(login.step(&offer).is_err(), "its own token is no answer");
        Ok(login.step(&context.step(&offer)?.unwrap())?.1)
    }

    #[test]
    fn only_the_holder_of_a_current_ticket_for_this_broker_logs_in() {
        let now = time::Duration::ZERO;
        for key in [1, 2] {
            assert_eq!(log_in("ann", &ticket("kafka/host", key, now)), Ok(Some("ann".into())));
        }
        let stolen = IssuedTicket { session_key: aes(8), ..ticket("kafka/host", 1, now) };
        for (client, ticket, words) in [
            ("admin", ticket("kafka/host", 1, now), "another client's"),
            ("ann", ticket("kafka/host", 3, now), "no AES-SHA1 key"),
            ("ann", ticket("http/host", 1, now), "not for kafka/host@SHOP"),
            ("ann", ticket("kafka/host", 1, HOUR), "not valid yet"),
            ("ann", ticket("kafka/host", 1, -HOUR * 2), "has expired"),
            ("ann", stolen, "not the client's own"),
        ] {
            let error = log_in(client, &ticket).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_damaged_token_is_refused_without_a_panic() {
        let ticket = ticket("kafka/host", 1, time::Duration::ZERO);
        let token = SecurityContext::new(aes(9)).initial_token(&named("ann"), &ticket).unwrap();
        assert!(acceptor().accept(&token).is_ok());
        for place in 0..token.len() {
            assert!(acceptor().accept(&token[..place]).is_err());
            for byte in [0, 0x84, 0xff] {
                assert!(
                    acceptor()
                        .accept(&[&token[..place], &[byte], &token[place + 1..]].concat())
                        .is_err()
                );
            }
        }
    }
}
