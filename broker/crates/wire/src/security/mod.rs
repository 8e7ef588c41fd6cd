//! ACLs, SCRAM credentials and quotas, as requests and metadata records carry them.

/// Declares an enum that travels as one byte. A code that is not listed reads as `Unknown`.
macro_rules! coded {
    ($($(#[$meta:meta])* $name:ident { $($variant:ident = $code:literal $text:literal),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            #[default]
            Unknown = 0,
            $($variant = $code),*
        }

        impl $name {
            pub fn from_code(code: i8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }

            pub fn code(self) -> i8 {
                self as i8
            }

            /// As Kafka spells it.
            pub fn name(self) -> &'static str {
                match self {
                    Self::Unknown => "UNKNOWN",
                    $(Self::$variant => $text),*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl $crate::fields::Field for $name {
            fn write(&self, out: &mut $crate::fields::Writer) {
                out.put(&self.code());
            }

            fn read(input: &mut $crate::fields::Reader<'_>) -> Result<Self, $crate::WireError> {
                input.get().map(Self::from_code)
            }
        }
    )*};
}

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
