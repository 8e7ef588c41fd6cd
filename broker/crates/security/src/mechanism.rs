//! The SASL mechanisms, by their names.

use ferry_wire::security::ScramMechanism;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    Scram(ScramMechanism),
    OAuthBearer,
    Gssapi,
    /// Only a client has it.
    AwsMskIam,
}

impl Mechanism {
    pub fn all() -> impl Iterator<Item = Self> {
        ScramMechanism::ALL.map(Self::Scram).into_iter().chain([
            Self::Plain,
            Self::OAuthBearer,
            Self::Gssapi,
            Self::AwsMskIam,
        ])
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::all().find(|it| it.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(mechanism) => mechanism.name(),
            Self::OAuthBearer => "OAUTHBEARER",
            Self::Gssapi => "GSSAPI",
            Self::AwsMskIam => "AWS_MSK_IAM",
        }
    }

    /// The Java class that its JAAS entry names.
    pub fn login_module(self) -> &'static str {
        match self {
            Self::Plain => "org.apache.kafka.common.security.plain.PlainLoginModule",
            Self::Scram(_) => "org.apache.kafka.common.security.scram.ScramLoginModule",
            Self::OAuthBearer => {
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
            }
            Self::Gssapi => "com.sun.security.auth.module.Krb5LoginModule",
            Self::AwsMskIam => "software.amazon.msk.auth.iam.IAMLoginModule",
        }
    }
}
