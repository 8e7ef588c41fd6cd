//! A client's login to Amazon MSK: a request for `kafka-cluster:Connect`, signed with AWS credentials.

use std::error::Error;
use std::time::{Duration, SystemTime};

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign,
};
use aws_sigv4::sign::v4;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use aws_smithy_types::error::ErrorMetadata;
use tokio::sync::{Mutex, OnceCell};

use crate::jaas::{self, Jaas};
use crate::login::refused;
use crate::settings::{fault, get};
use crate::{LoginError, SettingError, Settings};

/// It stands for the machine's AWS credentials, among the things that settings may open.
pub const AWS_CREDENTIALS: &str = "aws:credentials";
pub(crate) const CALLBACK_HANDLER: &str = "software.amazon.msk.auth.iam.IAMClientCallbackHandler";

const SERVICE: &str = "kafka-cluster";
const ACTION: &str = "kafka-cluster:Connect";
const SIGNATURE_LASTS: Duration = Duration::from_secs(900);
/// Credentials are fetched anew this long before they expire, or this often if they never do.
const MARGIN: Duration = Duration::from_secs(300);

/// The answers of AWS's token service that another try would not change.
const DENIALS: [&str; 4] =
    ["AccessDenied", "InvalidClientTokenId", "SignatureDoesNotMatch", "ValidationError"];

/// The options of AWS's login module that Ferry obeys, and those that only tune it.
const OPTIONS: [&str; 9] = [
    "awsAddDefaultProviders",
    "awsDebugCreds",
    "awsMaxBackOffTimeMs",
    "awsMaxRetries",
    "awsProfileName",
    "awsRoleArn",
    "awsRoleExternalId",
    "awsRoleSessionName",
    "awsStsRegion",
];

pub(crate) struct Signer {
    options: Settings,
    /// The provider, and the machine's region.
    source: OnceCell<(SharedCredentialsProvider, Option<Region>)>,
    /// The lock is held while credentials are fetched, so that many connections ask once.
    kept: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Signer {
    pub fn new(jaas: Jaas) -> Result<Self, SettingError> {
        // To pass over one that names credentials would log in as someone else.
        if let Some(name) = jaas.options.keys().find(|name| !OPTIONS.contains(&name.as_str())) {
            // Any other word may be a piece of a secret whose quotes are missing.
            let name = if name.starts_with("aws") { name } else { "that it is given" };
            let known = OPTIONS.join(", ");
            return Err(fault(
                jaas::KEY,
                format!(
                    "Ferry's AWS_MSK_IAM has no option {name}; use {known}, and give keys in AWS's variables or files"
                ),
            ));
        }
        Ok(Self { options: jaas.options, source: OnceCell::new(), kept: Mutex::default() })
    }

    pub async fn first_message(&self, host: &str) -> Result<Vec<u8>, LoginError> {
        let (provider, own_region) = self.source.get_or_try_init(|| self.find_source(host)).await?;
        let region = region_of(host).or(own_region.as_ref().map(Region::as_ref));
        let region = region
            .filter(|it| !it.is_empty())
            .ok_or_else(|| refused(format!("{host} names no region; set AWS_REGION")))?;
        let identity = self.credentials(provider).await?.into();
        let payload = || -> Result<_, Box<dyn Error>> {
            let mut settings = SigningSettings::default();
            settings.signature_location = SignatureLocation::QueryParams;
            settings.expires_in = Some(SIGNATURE_LASTS);
            let parameters = v4::SigningParams::builder().identity(&identity).region(region);
            let parameters = parameters.name(SERVICE).time(SystemTime::now()).settings(settings);
            let (url, no_body) =
                (format!("https://{host}/?Action={ACTION}"), SignableBody::Bytes(&[]));
            let request = SignableRequest::new("GET", url, std::iter::empty(), no_body)?;
            let (signed, _) = sign(request, &parameters.build()?.into())?.into_parts();
            let own = [
                ("version", "2020_10_22"),
                ("user-agent", "ferry"),
                ("host", host),
                ("action", ACTION),
            ];
            let all = own.into_iter().chain(signed.params().iter().map(|(key, it)| (*key, &**it)));
            let fields = Settings::from_iter(all.map(|(key, it)| (key.to_lowercase(), it.into())));
            Ok(serde_json::to_vec(&fields)?)
        };
        payload()
            .map_err(|error| refused(format!("cannot sign the login: {error}; check the host")))
    }

    async fn find_source(
        &self,
        host: &str,
    ) -> Result<(SharedCredentialsProvider, Option<Region>), LoginError> {
        let option = |name| get(&self.options, name).map(str::to_owned);
        let https =
            aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring));
        let https = https.build_https();
        let mut loader = aws_config::defaults(BehaviorVersion::latest()).http_client(https.clone());
        if let Some(profile) = option("awsProfileName") {
            loader = loader.profile_name(profile);
        }
        if let Some(region) = region_of(host) {
            loader = loader.region(Region::new(region.to_owned()));
        }
        let mut config = loader.load().await;
        // In the default chain, keys in variables would go before the profile that is named.
        if let Some(profile) = option("awsProfileName") {
            let own = ProviderConfig::without_region().with_http_client(https);
            let provider = ProfileFileCredentialsProvider::builder()
                .configure(&own.with_region(config.region().cloned()))
                .profile_name(profile);
            let provider = SharedCredentialsProvider::new(provider.build());
            config = config.into_builder().credentials_provider(provider).build();
        }
        let provider = match option("awsRoleArn") {
            None => config
                .credentials_provider()
                .ok_or_else(|| no_credentials("there is no provider"))?,
            Some(role) => {
                let mut role = AssumeRoleProvider::builder(role).configure(&config);
                role = role.session_name(option("awsRoleSessionName").unwrap_or("ferry".into()));
                if let Some(id) = option("awsRoleExternalId") {
                    role = role.external_id(id);
                }
                if let Some(region) = option("awsStsRegion") {
                    role = role.region(Region::new(region));
                }
                SharedCredentialsProvider::new(role.build().await)
            }
        };
        Ok((provider, config.region().cloned()))
    }

    async fn credentials(
        &self,
        provider: &SharedCredentialsProvider,
    ) -> Result<Credentials, LoginError> {
        let (mut kept, now) = (self.kept.lock().await, SystemTime::now());
        if let Some((credentials, _)) = kept.as_ref().filter(|(_, due)| now < *due) {
            return Ok(credentials.clone());
        }
        let fresh = provider.provide_credentials().await.map_err(|error| explain(&error))?;
        let due = fresh.expiry().map_or(now + MARGIN, |end| end.checked_sub(MARGIN).unwrap_or(now));
        Ok(kept.insert((fresh, due)).0.clone())
    }
}

/// The outermost error says no more than that something has failed.
fn explain(error: &(dyn Error + 'static)) -> LoginError {
    let causes = || std::iter::successors(Some(error), |it| (*it).source());
    let code = causes().find_map(|it| it.downcast_ref::<ErrorMetadata>()?.code());
    match code.filter(|code| DENIALS.contains(code)) {
        Some(code) => refused(format!(
            "AWS's token service answered {code}; check this machine's keys, and that they may assume the role"
        )),
        None => no_credentials(Vec::from_iter(causes().map(ToString::to_string)).join(": ")),
    }
}

fn no_credentials(cause: impl std::fmt::Display) -> LoginError {
    let remedy = "check this machine's AWS variables, profile or role";
    LoginError::Unavailable(format!("cannot get AWS credentials: {cause}; {remedy}"))
}

/// A broker's name ends as in `kafka.eu-west-1.amazonaws.com`.
fn region_of(host: &str) -> Option<&str> {
    let front = host.strip_suffix(".amazonaws.com").or(host.strip_suffix(".amazonaws.com.cn"))?;
    let (service, region) = front.rsplit_once('.')?;
    [".kafka", ".kafka-serverless"].iter().any(|it| service.ends_with(it)).then_some(region)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brokers_name_tells_its_region() {
        for (host, region) in [
            ("b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("boot-x.c1.kafka-serverless.us-east-2.amazonaws.com", Some("us-east-2")),
            ("b-1.shop.abc123.c2.kafka.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("front.elb.amazonaws.com", None),
            ("kafka.shop.test", None),
        ] {
            assert_eq!(region_of(host), region);
        }
    }
}
