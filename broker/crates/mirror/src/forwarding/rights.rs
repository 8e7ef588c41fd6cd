//! Refuses whom the source would refuse.
//!
//! The source sees only the mirror's user. So besides this cluster's own ACLs, a forwarded call must
//! pass the source's, whichever of them the mirror copies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_security::{ANONYMOUS, Authorizer, Requester};
use ferry_wire::ApiError;
use ferry_wire::security::{Acl, CLUSTER_NAME, Operation, PatternType, ResourceType, WILDCARD};
use kafka_protocol::ResponseError;
use tokio::sync::watch;
use tokio::time::timeout;

use super::session::MovedClient;
use crate::fence::is_fence;
use crate::source::SourceCluster;

/// How long a call waits for the first reading of the source's ACLs.
const FIRST_READING: Duration = Duration::from_secs(5);

pub(super) struct SourceRights {
    has_authorizer: bool,
    /// It is `None` until the source has answered.
    rules: watch::Sender<Option<Arc<Rules>>>,
}

enum Rules {
    NoAuthorizer,
    Acls(AclIndex),
}

#[derive(Default)]
struct AclIndex {
    by_name: BTreeMap<String, Vec<Acl>>,
    /// The lengths that the prefixes have.
    prefix_lengths: BTreeSet<usize>,
}

impl AclIndex {
    fn new(acls: BTreeSet<Acl>) -> Self {
        let mut index = Self::default();
        // The source applies a fence itself, and one that was read may be down by now.
        for acl in acls.into_iter().filter(|acl| !is_fence(acl)) {
            if acl.pattern == PatternType::Prefixed {
                index.prefix_lengths.insert(acl.resource_name.len());
            }
            index.by_name.entry(acl.resource_name.clone()).or_default().push(acl);
        }
        index
    }

    fn covering<'a>(&'a self, kind: ResourceType, name: &'a str) -> impl Iterator<Item = &'a Acl> {
        let prefixes = self.prefix_lengths.range(..name.len()).filter_map(|end| name.get(..*end));
        let candidates = prefixes.chain([name, WILDCARD]).filter_map(|it| self.by_name.get(it));
        candidates.flatten().filter(move |acl| acl.resource_type == kind && acl.covers(name))
    }
}

impl SourceRights {
    pub fn new(has_authorizer: bool) -> Self {
        Self { has_authorizer, rules: watch::Sender::new(None) }
    }

    pub fn has_authorizer(&self) -> bool {
        self.has_authorizer
    }

    pub fn forget(&self) {
        self.rules.send_replace(None);
    }

    /// The last reading stays while the source is away, since nothing can reach it then.
    pub async fn refresh(&self, source: &SourceCluster) {
        if source.survey(Some(&[])).await.is_err() {
            return;
        }
        match source.cluster.acls_if_any().await {
            Ok(acls) => {
                let rules = acls.map_or(Rules::NoAuthorizer, |it| Rules::Acls(AclIndex::new(it)));
                self.rules.send_replace(Some(Arc::new(rules)));
            }
            Err(error) if error.is_retriable() => {}
            Err(error) => {
                tracing::warn!(mirror = source.mirror, "no client is forwarded: {error}");
                self.forget();
            }
        }
    }

    /// Fails with a denial, or with `NetworkException` if the source's ACLs are not known.
    pub async fn check(
        &self,
        source: &SourceCluster,
        client: MovedClient<'_>,
        (operation, kind, name): (Operation, ResourceType, &str),
    ) -> Result<(), ApiError> {
        let denial = |why: &str| {
            let message = format!("{} may not {operation} {kind} {name}: {why}", client.principal);
            tracing::info!(host = %client.address, "not forwarded: {message:?}");
            let code = match kind {
                ResourceType::Group => ResponseError::GroupAuthorizationFailed,
                ResourceType::TransactionalId => ResponseError::TransactionalIdAuthorizationFailed,
                _ => ResponseError::TopicAuthorizationFailed,
            };
            Err(ApiError::new(code, message))
        };
        let config = &source.config;
        if client.principal == ANONYMOUS && config.logs_in() && !config.forwards_anonymous {
            return denial(
                "the mirror logs in to its source, and this client has not. Have it log in, or \
                 set the mirror's forward.anonymous.clients.",
            );
        }
        let rules = self.rules().await?;
        let Rules::Acls(acls) = &*rules else { return Ok(()) };
        if !self.has_authorizer {
            return denial("the source has an authorizer, and this broker has none.");
        }
        let image = source.channel.metadata.image();
        let is_open = image.mirror(&source.mirror).is_ok_and(|it| it.forwarding.is_source_open);
        let authorizer = Authorizer::without_super_users(is_open);
        let requester = Requester { principal: client.principal, address: client.address };
        let allows =
            |kind, name| authorizer.allows(requester, operation, acls.covering(kind, name));
        let may_create_any =
            || operation == Operation::Create && allows(ResourceType::Cluster, CLUSTER_NAME);
        if client.is_super_user || allows(kind, name) || may_create_any() {
            return Ok(());
        }
        denial("the mirror's source does not allow it. Grant it there.")
    }

    async fn rules(&self) -> Result<Arc<Rules>, ApiError> {
        if let Some(rules) = &*self.rules.borrow() {
            return Ok(rules.clone());
        }
        let mut rules = self.rules.subscribe();
        let first = timeout(FIRST_READING, rules.wait_for(Option::is_some)).await;
        first.ok().and_then(|rules| rules.ok()?.clone()).ok_or_else(|| {
            let message = "The ACLs of the mirror's source cannot be read.";
            ApiError::new(ResponseError::NetworkException, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_finds_what_a_search_of_all_acls_does() {
        let on = |name| Acl::allow("User:a", Operation::Read, ResourceType::Topic, name);
        let group = Acl::allow("User:a", Operation::Read, ResourceType::Group, "orders");
        let literal = ["*", "orders", "ord", "é"].map(on);
        let prefixed = ["o", "orders", "orders-eu", "é"].map(|name| on(name).prefixed());
        let all = BTreeSet::from_iter(literal.into_iter().chain(prefixed).chain([group]));
        let index = AclIndex::new(all.clone());
        for name in ["orders", "orders-eu-1", "ord", "x", "éa", ""] {
            let is_wanted =
                |acl: &&Acl| acl.resource_type == ResourceType::Topic && acl.covers(name);
            let found = BTreeSet::from_iter(index.covering(ResourceType::Topic, name));
            assert_eq!(found, all.iter().filter(is_wanted).collect(), "{name}");
        }
    }
}
