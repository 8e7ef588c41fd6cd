use std::collections::BTreeMap;
use std::fmt;

use kafka_protocol::ResponseError;

use crate::ApiError;

/// Limits by their keys, such as `producer_byte_rate`.
pub type Quotas = BTreeMap<String, f64>;

/// The quotas that Ferry enforces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum QuotaKind {
    Produce,
    Fetch,
    Request,
    /// Partitions that are created or deleted.
    Mutation,
    /// New connections from one address.
    Connection,
}

impl QuotaKind {
    pub const ALL: [Self; 5] =
        [Self::Produce, Self::Fetch, Self::Request, Self::Mutation, Self::Connection];

    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
            Self::Request => "request_percentage",
            Self::Mutation => "controller_mutation_rate",
            Self::Connection => "connection_creation_rate",
        }
    }

    pub fn from_key(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.key() == key)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EntityName {
    /// It stands for every user or client that has no quota under its own name.
    Default,
    Named(String),
}

/// Whom a quota is for.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QuotaEntity {
    /// The name has no `User:` in front.
    pub user: Option<EntityName>,
    pub client_id: Option<EntityName>,
    /// An entity with an address has no other part.
    pub ip: Option<EntityName>,
}

impl QuotaEntity {
    pub const TYPES: [&str; 3] = ["user", "client-id", "ip"];

    pub fn user(name: &str) -> Self {
        Self { user: Some(EntityName::Named(name.into())), ..Self::default() }
    }

    /// Reads pairs of a type and a name, where no name means the default.
    pub fn from_parts<'a>(
        parts: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Result<Self, ApiError> {
        let invalid = |message: String| ApiError::new(ResponseError::InvalidRequest, message);
        let mut names = [None, None, None];
        for (kind, name) in parts {
            let place = Self::TYPES.iter().position(|known| *known == kind).ok_or_else(|| {
                invalid(format!("{kind:?} is no type of quota entity: use user, client-id or ip."))
            })?;
            let name = name.map_or(EntityName::Default, |name| EntityName::Named(name.into()));
            if names[place].replace(name).is_some() {
                return Err(invalid(format!("A quota entity names its {kind} twice.")));
            }
        }
        let [user, client_id, ip] = names;
        Ok(Self { user, client_id, ip })
    }

    pub fn parts(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        let names = [&self.user, &self.client_id, &self.ip];
        Self::TYPES.into_iter().zip(names).filter_map(|(kind, name)| match name.as_ref()? {
            EntityName::Default => Some((kind, None)),
            EntityName::Named(name) => Some((kind, Some(name.as_str()))),
        })
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |(kind, name): (&str, Option<&str>)| match name {
            Some(name) => format!("{kind} {name}"),
            None => format!("the default {kind}"),
        };
        f.write_str(&self.parts().map(part).collect::<Vec<_>>().join(" with "))
    }
}
