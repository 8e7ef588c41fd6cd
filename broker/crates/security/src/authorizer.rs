//! Decides on a request from the ACLs that cover its resource, as Kafka's StandardAuthorizer does.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ferry_wire::security::{ANY_USER, Acl, Operation, PatternType, Permission, WILDCARD};

/// The principal of a peer that did not say who it is.
pub const ANONYMOUS: &str = "User:ANONYMOUS";

#[derive(Debug, Clone, Copy)]
pub struct Requester<'a> {
    /// The principal has its type in front, as in `User:alice`.
    pub principal: &'a str,
    pub address: IpAddr,
}

impl Requester<'_> {
    fn is_subject_of(&self, acl: &Acl) -> bool {
        (acl.principal == self.principal || acl.principal == ANY_USER)
            && (acl.host == WILDCARD || self.is_at(&acl.host))
    }

    /// `host` is an address or, since Kafka 4.4, a range such as `10.0.0.0/8`.
    fn is_at(&self, host: &str) -> bool {
        let Some((network, length)) = host.split_once('/') else {
            return host.parse() == Ok(self.address);
        };
        let shared_bits = match (network.parse(), self.address) {
            (Ok(IpAddr::V4(network)), IpAddr::V4(own)) => {
                (network.to_bits() ^ own.to_bits()).leading_zeros()
            }
            (Ok(IpAddr::V6(network)), IpAddr::V6(own)) => {
                (network.to_bits() ^ own.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        length.parse().is_ok_and(|length| shared_bits >= length)
    }
}

#[derive(Debug, Clone)]
pub struct Authorizer {
    super_users: BTreeSet<String>,
    allows_if_no_acl: bool,
}

impl Authorizer {
    /// `super_users` is separated by semicolons, since a certificate's name has commas.
    pub fn new(super_users: &str, allows_if_no_acl: bool) -> Result<Self, String> {
        let names = super_users.split(';').map(str::trim).filter(|name| !name.is_empty());
        let super_users: BTreeSet<_> = names.map(String::from).collect();
        match super_users.iter().find(|name| !name.contains(':')) {
            Some(name) => Err(format!("super.users: write {name} as User:{name}")),
            None => Ok(Self { super_users, allows_if_no_acl }),
        }
    }

    pub fn without_super_users(allows_if_no_acl: bool) -> Self {
        Self { super_users: BTreeSet::new(), allows_if_no_acl }
    }

    pub fn is_super_user(&self, principal: &str) -> bool {
        self.super_users.contains(principal)
    }

    /// `acls` are all that cover the resource, whomever they name.
    pub fn allows<'a>(
        &self,
        requester: Requester<'_>,
        operation: Operation,
        acls: impl IntoIterator<Item = &'a Acl>,
    ) -> bool {
        if self.is_super_user(requester.principal) {
            return true;
        }
        let (mut any, mut allowed) = (false, false);
        for acl in acls {
            any = true;
            if speaks_of(acl, operation) && requester.is_subject_of(acl) {
                if acl.permission == Permission::Deny {
                    return false;
                }
                allowed = true;
            }
        }
        allowed || (!any && self.allows_if_no_acl)
    }

    /// Whether there is some resource on which it is allowed. `acls` are all of one resource type.
    pub fn allows_on_any<'a>(
        &self,
        requester: Requester<'_>,
        operation: Operation,
        acls: impl IntoIterator<Item = &'a Acl>,
    ) -> bool {
        let acls = acls.into_iter();
        let (denials, grants): (Vec<_>, Vec<_>) = acls
            .filter(|acl| speaks_of(acl, operation) && requester.is_subject_of(acl))
            .partition(|acl| acl.permission == Permission::Deny);
        let is_for_all =
            |acl: &Acl| acl.pattern == PatternType::Literal && acl.resource_name == WILDCARD;
        let voids = |denial: &Acl, grant: &Acl| {
            denial.covers(&grant.resource_name)
                && (denial.pattern, grant.pattern) != (PatternType::Literal, PatternType::Prefixed)
        };
        self.is_super_user(requester.principal)
            || !denials.iter().any(|denial| is_for_all(denial))
                && (self.allows_if_no_acl
                    || grants
                        .iter()
                        .any(|grant| !denials.iter().any(|denial| voids(denial, grant))))
    }
}

/// A grant implies the right to look. A denial denies only what it names.
fn speaks_of(acl: &Acl, operation: Operation) -> bool {
    use Operation::*;
    let is_implied = matches!(
        (operation, acl.operation),
        (Describe, Read | Write | Delete | Alter) | (DescribeConfigs, AlterConfigs)
    );
    [All, operation].contains(&acl.operation) || is_implied && acl.permission == Permission::Allow
}

#[cfg(test)]
mod tests {
    use ferry_wire::security::Operation::*;
    use ferry_wire::security::ResourceType::Topic;

    use super::*;

    const ANN: Requester<'_> =
        Requester { principal: "User:ann", address: IpAddr::V6(std::net::Ipv6Addr::LOCALHOST) };

    fn allow(operation: Operation) -> Acl {
        Acl::allow(ANN.principal, operation, Topic, "t")
    }

    fn deny(operation: Operation) -> Acl {
        Acl::deny(ANN.principal, operation, Topic, "t")
    }

    #[test]
    fn a_denial_wins_and_only_grants_imply() {
        let from = |host: &str| Acl { host: host.into(), ..allow(Read) };
        let authorizer = Authorizer::new("", false).unwrap();
        for (operation, acls, allowed) in [
            (Read, vec![], false),
            (Read, vec![allow(All)], true),
            (Read, vec![allow(Read), deny(All)], false),
            (Read, vec![allow(Write)], false),
            (Describe, vec![allow(Write)], true),
            (Describe, vec![allow(Read), deny(Read)], true),
            (Describe, vec![allow(AlterConfigs)], false),
            (DescribeConfigs, vec![allow(AlterConfigs)], true),
            (Read, vec![Acl::allow(ANY_USER, Read, Topic, "t")], true),
            (Read, vec![Acl::allow("User:bob", Read, Topic, "t")], false),
            (Read, vec![from("0:0:0:0:0:0:0:1")], true),
            (Read, vec![from("127.0.0.1")], false),
            (Read, vec![from("::/127")], true),
            (Read, vec![from("::2/127"), from("0.0.0.0/0")], false),
            (Read, vec![allow(Read), Acl { host: "::/64".into(), ..deny(Read) }], false),
        ] {
            assert_eq!(authorizer.allows(ANN, operation, &acls), allowed, "{operation} {acls:?}");
        }
    }

    #[test]
    fn only_a_resource_with_no_acl_at_all_is_open_to_everyone() {
        let open = Authorizer::new("", true).unwrap();
        assert!(open.allows(ANN, Read, []));
        assert!(!open.allows(ANN, Read, &[Acl::allow("User:bob", Write, Topic, "t")]));
    }

    #[test]
    fn a_super_user_is_never_denied() {
        let authorizer = Authorizer::new("User:CN=a,O=b; User:ann", false).unwrap();
        assert!(authorizer.allows(ANN, Read, &[deny(All)]));
        assert!(authorizer.is_super_user("User:CN=a,O=b"));
        assert!(Authorizer::new("ann", false).unwrap_err().contains("User:ann"));
    }

    #[test]
    fn a_grant_counts_for_some_resource_unless_a_denial_takes_in_all_of_it() {
        let authorizer = Authorizer::new("", false).unwrap();
        let any = |acls: &[Acl]| authorizer.allows_on_any(ANN, Write, acls);
        assert!(any(&[allow(Write)]) && any(&[allow(Write).prefixed(), deny(Write)]));
        assert!(!any(&[allow(Write), deny(All).prefixed()]) && !any(&[allow(Read)]));
        assert!(!any(&[allow(Write).prefixed(), Acl::deny(ANY_USER, All, Topic, "*")]));
    }
}
