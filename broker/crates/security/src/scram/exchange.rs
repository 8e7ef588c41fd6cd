//! SCRAM's four messages.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ferry_wire::security::{ScramCredential, ScramMechanism};
use subtle::ConstantTimeEq;

use super::{DEFAULT_ITERATIONS, SaltedPassword, ScramAccount, ScramName, hash, hmac};
use crate::login::{Identity, LoginError, check_authzid, refused, wrong_password};

const NO_CHANNEL_BINDING: &str = "n,,";

fn malformed() -> LoginError {
    refused("a message is not one of SCRAM; check sasl.mechanism")
}

fn nonce() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn attribute<'a>(message: &'a str, name: &str) -> Result<&'a str, LoginError> {
    message
        .split(',')
        .find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
        .ok_or_else(malformed)
}

fn decoded(message: &str, name: &str) -> Result<Vec<u8>, LoginError> {
    BASE64.decode(attribute(message, name)?).map_err(|_| malformed())
}

fn unescaped(name: &str) -> String {
    name.replace("=2C", ",").replace("=3D", "=")
}

fn xor(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(a, b)| a ^ b).collect()
}

pub(crate) struct Client {
    mechanism: ScramMechanism,
    password: String,
    client_first_bare: String,
    /// It is known once the proof is sent.
    server_signature: Option<Vec<u8>>,
}

impl Client {
    pub fn begin(
        ScramName { name, mechanism, is_token }: ScramName<'_>,
        password: &str,
    ) -> (Self, Vec<u8>) {
        let (name, extension) = (
            name.replace('=', "=3D").replace(',', "=2C"),
            if is_token { ",tokenauth=true" } else { "" },
        );
        let first = format!("n={name},r={}{extension}", nonce());
        let token = format!("{NO_CHANNEL_BINDING}{first}").into();
        (
            Self {
                mechanism,
                password: password.into(),
                client_first_bare: first,
                server_signature: None,
            },
            token,
        )
    }

    pub async fn step(&mut self, challenge: &[u8]) -> Result<Option<Vec<u8>>, LoginError> {
        let challenge = str::from_utf8(challenge).map_err(|_| malformed())?;
        if let Some(expected) = &self.server_signature {
            if bool::from(decoded(challenge, "v")?.ct_eq(expected)) {
                return Ok(None);
            }
            return Err(refused(
                "the broker does not know this user's password; check its address",
            ));
        }
        let (nonce, salt, iterations) = self.read_challenge(challenge)?;
        let (mechanism, password) = (self.mechanism, std::mem::take(&mut self.password));
        let derive = move || SaltedPassword::derive(mechanism, &password, salt.into(), iterations);
        let salted = tokio::task::spawn_blocking(derive).await;
        let salted = salted.map_err(|error| LoginError::Unavailable(error.to_string()))?;

        let without_proof = format!("c={},r={nonce}", BASE64.encode(NO_CHANNEL_BINDING));
        let auth_message = format!("{},{challenge},{without_proof}", self.client_first_bare);
        let keys = salted.credential("");
        let proof =
            xor(&salted.client_key(), &hmac(mechanism, &keys.stored_key, auth_message.as_bytes()));
        self.server_signature = Some(hmac(mechanism, &keys.server_key, auth_message.as_bytes()));
        Ok(Some(format!("{without_proof},p={}", BASE64.encode(proof)).into()))
    }

    fn read_challenge<'a>(
        &self,
        challenge: &'a str,
    ) -> Result<(&'a str, Vec<u8>, i32), LoginError> {
        let nonce = attribute(challenge, "r")?;
        if !nonce.starts_with(attribute(&self.client_first_bare, "r")?) {
            return Err(malformed());
        }
        let iterations = attribute(challenge, "i")?
            .parse()
            .ok()
            .filter(|it| ScramCredential::ITERATIONS.contains(it));
        let iterations = iterations.ok_or_else(|| {
            refused("the user's credential has too few or too many iterations; store it with 4096 to 16384")
        })?;
        Ok((nonce, decoded(challenge, "s")?, iterations))
    }
}

pub(crate) struct Server {
    account: ScramAccount,
    gs2_header: String,
    nonce: String,
    auth_message: String,
}

impl Server {
    pub fn begin(
        mechanism: ScramMechanism,
        token: &[u8],
        find: impl FnOnce(ScramName<'_>) -> Option<ScramAccount>,
    ) -> Result<(Self, Vec<u8>), LoginError> {
        let parts: Vec<_> =
            str::from_utf8(token).map_err(|_| malformed())?.splitn(3, ',').collect();
        let [binding @ ("n" | "y"), authzid, first] = parts[..] else { return Err(malformed()) };
        let user = unescaped(attribute(first, "n")?);
        check_authzid(&unescaped(authzid.strip_prefix("a=").unwrap_or(authzid)), &user)?;
        let is_token =
            attribute(first, "tokenauth").is_ok_and(|it| it.eq_ignore_ascii_case("true"));
        let account = find(ScramName { name: &user, mechanism, is_token })
            .unwrap_or_else(|| decoy(mechanism, &user).into());
        let credential = &account.credential;
        let nonce = format!("{}{}", attribute(first, "r")?, nonce());
        let challenge =
            format!("r={nonce},s={},i={}", BASE64.encode(&credential.salt), credential.iterations);
        let (gs2_header, auth_message) =
            (format!("{binding},{authzid},"), format!("{first},{challenge}"));
        Ok((Self { account, gs2_header, nonce, auth_message }, challenge.into()))
    }

    /// Returns the server's own proof, and the user.
    pub fn finish(&self, token: &[u8]) -> Result<(Vec<u8>, Identity), LoginError> {
        let last = str::from_utf8(token).map_err(|_| malformed())?;
        let (without_proof, _) = last.rsplit_once(",p=").ok_or_else(malformed)?;
        // Before 2.6.1, librdkafka puts its own part of the nonce in front once more.
        if !attribute(without_proof, "r")?.ends_with(&self.nonce)
            || decoded(without_proof, "c")? != self.gs2_header.as_bytes()
        {
            return Err(malformed());
        }
        let ScramCredential { mechanism, stored_key, server_key, .. } =
            self.account.credential.clone();
        let auth_message = format!("{},{without_proof}", self.auth_message);
        let client_key =
            xor(&decoded(last, "p")?, &hmac(mechanism, &stored_key, auth_message.as_bytes()));
        if !bool::from(hash(mechanism, &client_key).ct_eq(&stored_key)) {
            return Err(wrong_password());
        }
        let signature = hmac(mechanism, &server_key, auth_message.as_bytes());
        Ok((format!("v={}", BASE64.encode(signature)).into(), self.account.identity.clone()))
    }
}

/// Lets the login of an unknown user go as far as any other. No password matches it.
fn decoy(mechanism: ScramMechanism, user: &str) -> ScramCredential {
    static SECRET: LazyLock<[u8; 32]> = LazyLock::new(rand::random);
    let salt = hmac(mechanism, &*SECRET, user.as_bytes())[..24].to_vec().into();
    let hash = rand::random::<[u8; 32]>().to_vec().into();
    SaltedPassword { mechanism, salt, iterations: DEFAULT_ITERATIONS, hash }.credential(user)
}

pub(crate) fn parse_as_everything(bytes: &[u8]) {
    let (client, first) = Client::begin(
        ScramName { name: "user", mechanism: ScramMechanism::Sha256, is_token: false },
        "password",
    );
    drop(client.read_challenge(&String::from_utf8_lossy(bytes)));
    for first in [&first, bytes] {
        let finished = Server::begin(ScramMechanism::Sha256, first, |_| None);
        assert!(
            finished.and_then(|(server, _)| server.finish(bytes)).is_err(),
            "nobody may log in"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USER: &str = "a,=b";

    async fn log_in(
        user: &str,
        password: &str,
        stored: &ScramCredential,
    ) -> Result<String, LoginError> {
        let (mut client, first) = Client::begin(
            ScramName { name: user, mechanism: stored.mechanism, is_token: false },
            password,
        );
        let find = |asked: ScramName<'_>| (asked.name == USER).then(|| stored.clone().into());
        let (server, challenge) = Server::begin(stored.mechanism, &first, find)?;
        let (signature, user) = server.finish(&client.step(&challenge).await?.unwrap())?;
        client.step(&signature).await.map(|_| user.user)
    }

    #[tokio::test]
    async fn each_side_proves_that_it_knows_the_password() {
        for mechanism in ScramMechanism::ALL {
            let stored = SaltedPassword::new(mechanism, "right").credential(USER);
            assert_eq!(log_in(USER, "right", &stored).await.unwrap(), USER);
            assert_eq!(log_in(USER, "wrong", &stored).await, Err(wrong_password()));
            assert_eq!(log_in("nobody", "right", &stored).await, Err(wrong_password()));
            let impostor = ScramCredential { server_key: stored.stored_key.clone(), ..stored };
            assert!(
                log_in(USER, "right", &impostor).await.unwrap_err().to_string().contains("broker")
            );
        }
    }

    #[tokio::test]
    async fn a_credential_from_zookeeper_may_have_more_iterations_than_a_new_one() {
        let stored = SaltedPassword::derive(ScramMechanism::Sha256, "right", "salt".into(), 20_000);
        assert_eq!(log_in(USER, "right", &stored.credential(USER)).await.unwrap(), USER);
    }

    #[tokio::test]
    async fn a_recorded_login_cannot_be_replayed() {
        let stored = SaltedPassword::new(ScramMechanism::Sha256, "right").credential(USER);
        let (mut client, first) = Client::begin(
            ScramName { name: USER, mechanism: stored.mechanism, is_token: false },
            "right",
        );
        let begin =
            || Server::begin(stored.mechanism, &first, |_| Some(stored.clone().into())).unwrap();
        let last = client.step(&begin().1).await.unwrap().unwrap();
        assert!(begin().0.finish(&last).is_err());
    }
}
