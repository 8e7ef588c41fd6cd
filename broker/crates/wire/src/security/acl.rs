use std::fmt;

use crate::message::coded;
use crate::wire_struct;

/// The only name that a resource of type `Cluster` has.
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// As a literal resource name or as a host, it stands for all.
pub const WILDCARD: &str = "*";
pub const ANY_USER: &str = "User:*";

coded! {
    unknown = 0;

    ResourceType {
        Any = 1 "ANY",
        Topic = 2 "TOPIC",
        Group = 3 "GROUP",
        Cluster = 4 "CLUSTER",
        TransactionalId = 5 "TRANSACTIONAL_ID",
        DelegationToken = 6 "DELEGATION_TOKEN",
        User = 7 "USER",
    }

    /// `Any` and `Match` occur only in filters.
    PatternType {
        Any = 1 "ANY",
        Match = 2 "MATCH",
        Literal = 3 "LITERAL",
        Prefixed = 4 "PREFIXED",
    }

    Operation {
        Any = 1 "ANY",
        All = 2 "ALL",
        Read = 3 "READ",
        Write = 4 "WRITE",
        Create = 5 "CREATE",
        Delete = 6 "DELETE",
        Alter = 7 "ALTER",
        Describe = 8 "DESCRIBE",
        ClusterAction = 9 "CLUSTER_ACTION",
        DescribeConfigs = 10 "DESCRIBE_CONFIGS",
        AlterConfigs = 11 "ALTER_CONFIGS",
        IdempotentWrite = 12 "IDEMPOTENT_WRITE",
        CreateTokens = 13 "CREATE_TOKENS",
        DescribeTokens = 14 "DESCRIBE_TOKENS",
        TwoPhaseCommit = 15 "TWO_PHASE_COMMIT",
    }

    Permission {
        Any = 1 "ANY",
        Deny = 2 "DENY",
        Allow = 3 "ALLOW",
    }
}

wire_struct! {
    /// Its fields are in the order of Kafka's `AccessControlEntryRecord`.
    #[derive(Debug, Eq, PartialOrd, Ord, Hash)]
    pub struct Acl {
        pub resource_type: ResourceType,
        pub resource_name: String,
        pub pattern: PatternType,
        /// The principal has its type in front, as in `User:alice`.
        pub principal: String,
        /// An IP address, or [`WILDCARD`].
        pub host: String,
        pub operation: Operation,
        pub permission: Permission,
    }
}

impl Acl {
    /// Allows an operation on one literal name, from any host.
    pub fn allow(principal: &str, operation: Operation, kind: ResourceType, name: &str) -> Self {
        Self {
            resource_type: kind,
            resource_name: name.into(),
            pattern: PatternType::Literal,
            principal: principal.into(),
            host: WILDCARD.into(),
            operation,
            permission: Permission::Allow,
        }
    }

    pub fn deny(principal: &str, operation: Operation, kind: ResourceType, name: &str) -> Self {
        Self { permission: Permission::Deny, ..Self::allow(principal, operation, kind, name) }
    }

    pub fn prefixed(self) -> Self {
        Self { pattern: PatternType::Prefixed, ..self }
    }

    /// Whether its pattern takes in the resource of that name.
    pub fn covers(&self, name: &str) -> bool {
        match self.pattern {
            PatternType::Literal => self.resource_name == name || self.resource_name == WILDCARD,
            PatternType::Prefixed => name.starts_with(&self.resource_name),
            _ => false,
        }
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource_type, resource_name, pattern, principal, host, operation, permission } =
            self;
        write!(f, "{permission} {principal} from {host} to {operation} ")?;
        write!(f, "{resource_type}:{pattern}:{resource_name}")
    }
}

/// Selects ACLs. `None` and `Any` take every value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AclFilter {
    pub resource_type: ResourceType,
    pub resource_name: Option<String>,
    /// `Match` takes every ACL that covers `resource_name`.
    pub pattern: PatternType,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Operation,
    pub permission: Permission,
}

impl AclFilter {
    pub const ALL: Self = Self {
        resource_type: ResourceType::Any,
        resource_name: None,
        pattern: PatternType::Any,
        principal: None,
        host: None,
        operation: Operation::Any,
        permission: Permission::Any,
    };

    pub fn matches(&self, acl: &Acl) -> bool {
        let takes = |wanted: &Option<String>, found| wanted.as_ref().is_none_or(|it| it == found);
        let takes_name = match (self.pattern, &self.resource_name) {
            (PatternType::Match, name) => name.as_ref().is_none_or(|name| acl.covers(name)),
            (PatternType::Any, name) => takes(name, &acl.resource_name),
            (pattern, name) => pattern == acl.pattern && takes(name, &acl.resource_name),
        };
        takes_name
            && [ResourceType::Any, acl.resource_type].contains(&self.resource_type)
            && [Operation::Any, acl.operation].contains(&self.operation)
            && [Permission::Any, acl.permission].contains(&self.permission)
            && takes(&self.principal, &acl.principal)
            && takes(&self.host, &acl.host)
    }

    pub fn has_unknown_code(&self) -> bool {
        self.resource_type == ResourceType::Unknown
            || self.pattern == PatternType::Unknown
            || self.operation == Operation::Unknown
            || self.permission == Permission::Unknown
    }
}

/// The filter that takes this ACL and no other.
impl From<&Acl> for AclFilter {
    fn from(acl: &Acl) -> Self {
        Self {
            resource_type: acl.resource_type,
            resource_name: Some(acl.resource_name.clone()),
            pattern: acl.pattern,
            principal: Some(acl.principal.clone()),
            host: Some(acl.host.clone()),
            operation: acl.operation,
            permission: acl.permission,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filters_pattern_decides_how_names_compare() {
        let on = |name| Acl::allow("User:a", Operation::Read, ResourceType::Topic, name);
        let acls = [on("orders"), on("*"), on("ord").prefixed(), on("orders").prefixed(), on("x")];
        let taken = |pattern, name: &str| {
            let filter = AclFilter { pattern, resource_name: Some(name.into()), ..AclFilter::ALL };
            acls.each_ref().map(|acl| u8::from(filter.matches(acl)))
        };
        assert_eq!(taken(PatternType::Literal, "orders"), [1, 0, 0, 0, 0]);
        assert_eq!(taken(PatternType::Prefixed, "orders"), [0, 0, 0, 1, 0]);
        assert_eq!(taken(PatternType::Any, "orders"), [1, 0, 0, 1, 0]);
        assert_eq!(taken(PatternType::Match, "orders"), [1, 1, 1, 1, 0]);
        assert_eq!(taken(PatternType::Literal, "*"), [0, 1, 0, 0, 0]);
    }
}
