//! ACLs, SCRAM credentials and quotas, as requests and metadata records carry them.

mod acl;
mod quota;
mod scram;

pub use acl::{
    ANY_USER, Acl, AclFilter, CLUSTER_NAME, Operation, PatternType, Permission, ResourceType,
    WILDCARD,
};
pub use quota::{EntityName, QuotaEntity, QuotaKind, Quotas};
pub use scram::{
    ImportScramCredentialsRequest, ImportScramCredentialsResponse, ScramCredential, ScramMechanism,
};
