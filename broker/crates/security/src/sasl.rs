//! Both sides of a SASL login, as steps from one token to the next.

use std::sync::Arc;

use ferry_wire::security::ScramMechanism;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::jaas::{self, Jaas};
use crate::keys::{KAFKA_PACKAGE, refuse_plug_ins};
use crate::login::{Identity, LoginError, check_authzid, refused, wrong_password};
use crate::settings::{fault, get};
use crate::{
    Mechanism, ScramAccount, ScramName, SettingError, Settings, kerberos, msk_iam, oauth, scram,
};

pub(crate) fn mechanism_name(settings: &Settings) -> &str {
    get(settings, "sasl.mechanism").unwrap_or("GSSAPI")
}

/// What a client logs in with.
pub struct Credentials {
    pub mechanism: Mechanism,
    secret: Secret,
}

enum Secret {
    Password { user: String, password: String, is_token: bool },
    Token(oauth::TokenSource),
    Keytab(kerberos::Initiator),
    Aws(msk_iam::Signer),
}

impl Credentials {
    pub(crate) fn new(settings: &Settings) -> Result<Self, SettingError> {
        let mechanism = Mechanism::from_name(mechanism_name(settings)).ok_or_else(|| {
            let remedy =
                "use PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER, GSSAPI or AWS_MSK_IAM";
            fault("sasl.mechanism", format!("not a mechanism that Ferry has; {remedy}"))
        })?;
        refuse_plug_ins(settings, "sasl.")?;
        let jaas = Jaas::of(settings)?;
        let secret = match mechanism {
            Mechanism::OAuthBearer => Secret::Token(oauth::TokenSource::new(settings, &jaas)?),
            Mechanism::Gssapi => Secret::Keytab(kerberos::Initiator::new(settings, &jaas)?),
            Mechanism::AwsMskIam => Secret::Aws(msk_iam::Signer::new(jaas)?),
            _ => Secret::Password {
                user: jaas.required("username")?.into(),
                password: jaas.required("password")?.into(),
                is_token: get(&jaas.options, "tokenauth")
                    .is_some_and(|it| it.eq_ignore_ascii_case("true")),
            },
        };
        Ok(Self { mechanism, secret })
    }

    /// Begins a login to the broker on `host`, and returns its first token.
    pub async fn begin(&self, host: &str) -> Result<(ClientLogin, Vec<u8>), LoginError> {
        let (next, token) = match (&self.secret, self.mechanism) {
            (Secret::Password { user, password, is_token }, Mechanism::Scram(mechanism)) => {
                let (client, token) = scram::Client::begin(
                    ScramName { name: user, mechanism, is_token: *is_token },
                    password,
                );
                (ClientState::Scram(client), token)
            }
            (Secret::Password { user, password, .. }, _) => {
                (ClientState::Done, format!("\0{user}\0{password}").into())
            }
            (Secret::Token(source), _) => (ClientState::OAuth, source.first_message().await?),
            (Secret::Aws(signer), _) => {
                (ClientState::Done, Box::pin(signer.first_message(host)).await?)
            }
            (Secret::Keytab(initiator), _) => {
                let (context, token) = initiator.begin(host).await?;
                (ClientState::Kerberos(context), token)
            }
        };
        Ok((ClientLogin(next), token))
    }
}

pub struct ClientLogin(ClientState);

enum ClientState {
    Done,
    Scram(scram::Client),
    OAuth,
    Kerberos(kerberos::SecurityContext),
}

impl ClientLogin {
    /// The answer to the server's token, or `None` once the login is complete.
    pub async fn step(&mut self, challenge: &[u8]) -> Result<Option<Vec<u8>>, LoginError> {
        match &mut self.0 {
            ClientState::Done => Ok(None),
            ClientState::Scram(client) => client.step(challenge).await,
            ClientState::OAuth if challenge.is_empty() => Ok(None),
            ClientState::OAuth => Err(refused(
                "the broker refused the token; check its issuer, audience and scope against the broker's settings",
            )),
            ClientState::Kerberos(context) => context.step(challenge),
        }
    }
}

/// What a listener checks one mechanism's logins against.
#[derive(Clone)]
pub struct Verifier(Authenticator);

#[derive(Clone)]
enum Authenticator {
    /// Users and their passwords.
    Plain(Arc<Settings>),
    Scram(ScramMechanism),
    OAuth(Arc<oauth::Validator>),
    Kerberos(Arc<kerberos::Acceptor>),
}

impl Verifier {
    pub fn new(mechanism: Mechanism, settings: &Settings) -> Result<Self, SettingError> {
        refuse_plug_ins(settings, "sasl.")?;
        let jaas = Jaas::of(settings)?;
        // Kafka takes PLAIN's users from its own module only. A name without a package is no class.
        let expected = match mechanism {
            Mechanism::Plain | Mechanism::Gssapi => mechanism.login_module(),
            _ => KAFKA_PACKAGE,
        };
        if jaas.module.contains('.') && !jaas.module.starts_with(expected) {
            let remedy = format!("name Kafka's login module for {}", mechanism.name());
            return Err(fault(jaas::KEY, format!("Ferry runs no Java classes; {remedy}")));
        }
        Ok(Self(match mechanism {
            Mechanism::Plain => {
                let options = jaas.options.into_iter();
                let users: Settings = options
                    .filter_map(|(name, password)| {
                        Some((name.strip_prefix("user_")?.to_owned(), password))
                    })
                    .collect();
                if users.is_empty() {
                    let remedy = "list them as user_NAME=\"password\" in listener.name.LISTENER.plain.sasl.jaas.config";
                    return Err(fault(jaas::KEY, format!("PLAIN has no users; {remedy}")));
                }
                Authenticator::Plain(Arc::new(users))
            }
            Mechanism::Scram(mechanism) => Authenticator::Scram(mechanism),
            Mechanism::AwsMskIam => {
                let problem = "only Amazon MSK can check AWS_MSK_IAM; use another mechanism";
                return Err(fault("sasl.enabled.mechanisms", problem));
            }
            Mechanism::OAuthBearer => {
                Authenticator::OAuth(Arc::new(oauth::Validator::new(settings, &jaas)?))
            }
            Mechanism::Gssapi => {
                Authenticator::Kerberos(Arc::new(kerberos::Acceptor::new(settings, &jaas)?))
            }
        }))
    }

    /// The user as whom a node with the listener's own keytab logs in. It is `None` but for GSSAPI.
    pub fn own_kerberos_user(&self) -> Option<Result<String, LoginError>> {
        let Authenticator::Kerberos(acceptor) = &self.0 else { return None };
        Some(acceptor.own_user())
    }

    pub fn begin(&self) -> ServerLogin {
        ServerLogin(ServerState::New(self.0.clone()))
    }
}

pub struct ServerLogin(ServerState);

enum ServerState {
    New(Authenticator),
    Scram(Box<scram::Server>),
    Kerberos(kerberos::AcceptedLogin),
}

impl ServerLogin {
    /// The answer to the client's token and, once the login is complete, who it is.
    pub async fn step(
        &mut self,
        token: &[u8],
        find: impl FnOnce(ScramName<'_>) -> Option<ScramAccount>,
    ) -> Result<(Vec<u8>, Option<Identity>), LoginError> {
        let (state, challenge) = match &mut self.0 {
            ServerState::New(Authenticator::Plain(users)) => {
                return Ok((Vec::new(), Some(Identity::lasting(check_plain(users, token)?))));
            }
            ServerState::New(Authenticator::OAuth(validator)) => {
                return Ok((Vec::new(), Some(validator.check(token).await?)));
            }
            ServerState::New(Authenticator::Scram(mechanism)) => {
                let (server, challenge) = scram::Server::begin(*mechanism, token, find)?;
                (ServerState::Scram(Box::new(server)), challenge)
            }
            ServerState::New(Authenticator::Kerberos(acceptor)) => {
                let (login, challenge) = acceptor.accept(token)?;
                (ServerState::Kerberos(login), challenge)
            }
            ServerState::Scram(server) => {
                return server.finish(token).map(|(proof, identity)| (proof, Some(identity)));
            }
            ServerState::Kerberos(login) => {
                return login
                    .step(token)
                    .map(|(answer, user)| (answer, user.map(Identity::lasting)));
            }
        };
        self.0 = state;
        Ok((challenge, None))
    }
}

fn check_plain(users: &Settings, token: &[u8]) -> Result<String, LoginError> {
    let parts: Vec<_> = str::from_utf8(token).unwrap_or_default().splitn(4, '\0').collect();
    let [authzid, user, password] = parts[..] else {
        return Err(refused("the token is not one of PLAIN; check sasl.mechanism"));
    };
    // Digests have one length, so the comparison's time tells nothing.
    let hashed = |text: &str| digest(&SHA256, text.as_bytes());
    let expected = users.get(user).filter(|it| !it.is_empty());
    let matches =
        hashed(expected.map_or("", String::as_str)).as_ref().ct_eq(hashed(password).as_ref());
    if !bool::from(matches) || expected.is_none() {
        return Err(wrong_password());
    }
    check_authzid(authzid, user).map(|()| user.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_takes_only_a_listed_user_with_their_own_password() {
        let users = Settings::from([("ann".into(), "a".into()), ("bob".into(), "b".into())]);
        for good in ["\0ann\0a", "ann\0ann\0a"] {
            assert_eq!(check_plain(&users, good.as_bytes()).unwrap(), "ann");
        }
        for bad in ["\0ann\0b", "\0eve\0", "\0ann\0", "bob\0ann\0a", "ann\0a", "\0ann\0a\0", ""] {
            assert!(check_plain(&users, bad.as_bytes()).is_err(), "{bad:?}");
        }
    }
}
