//! What each kind of step does, with its options.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::ProducerId;

use super::filter::Names;

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Preflight {
        ignore: BTreeSet<String>,
    },
    CreateMirror {
        config: BTreeMap<String, String>,
    },
    DiscoverTopics {
        restart: bool,
        timeout: Duration,
    },
    /// The rate is in bytes a second. `None` lifts the limit.
    Throttle {
        rate: Option<u64>,
    },
    PauseMirror,
    ResumeMirror,
    CopyQuotas,
    CopyUsers {
        replace: bool,
    },
    MoveGroups {
        groups: Option<Names>,
        timeout: Duration,
    },
    FenceSource(FenceOptions),
    UnfenceSource,
    WaitForLag {
        below: i64,
        timeout: Duration,
    },
    WaitForZeroLag {
        quiet_for: Duration,
        timeout: Duration,
    },
    SyncGroups,
    StopMirror(StopOptions),
    ForwardClients {
        timeout: Duration,
    },
    WaitForClients {
        quiet_for: Duration,
        timeout: Duration,
    },
    SwitchOver {
        fence: FenceMethod,
        /// It waives nothing.
        stop: StopOptions,
    },
    MirrorBack {
        /// Otherwise it lifts no fence, and a missing right only brings a warning.
        required: bool,
        timeout: Duration,
    },
    VerifyOffsets {
        timeout: Duration,
    },
    VerifyGroups,
    VerifyConfigs,
    VerifyAcls,
    VerifyRetired(RetireOptions),
    VerifyHandover,
    VerifyData {
        /// librdkafka reads every record too, and not just a sample.
        deep: bool,
        timeout: Duration,
    },
    Confirm {
        question: String,
        timeout: Duration,
    },
    Run {
        command: String,
        timeout: Duration,
    },
    DeleteMirror,
}

impl Action {
    /// A person or a script does the work.
    pub fn hands_over(&self) -> bool {
        matches!(self, Self::Confirm { .. } | Self::Run { .. })
    }

    pub fn needs_destination(&self) -> bool {
        !self.hands_over()
    }

    /// It starts, awaits, checks or stops the copy of the topics.
    pub fn needs_a_copy(&self) -> bool {
        !self.hands_over()
            && !matches!(
                self,
                Self::Preflight { .. }
                    | Self::CreateMirror { .. }
                    | Self::Throttle { .. }
                    | Self::CopyQuotas
                    | Self::CopyUsers { .. }
                    | Self::VerifyAcls
                    | Self::VerifyHandover
                    | Self::UnfenceSource
                    | Self::DeleteMirror
            )
    }

    pub fn needs_source(&self) -> bool {
        match self {
            Self::StopMirror(options) => !options.force,
            Self::Confirm { .. }
            | Self::Run { .. }
            | Self::DeleteMirror
            | Self::Throttle { .. }
            | Self::PauseMirror => false,
            _ => true,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StopOptions {
    pub force: bool,
    pub abort_transactions: BTreeSet<ProducerId>,
    pub allow_active_groups: bool,
    pub timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FenceMethod {
    /// ACLs where there is an authorizer. Without one, a switch sets a size limit, and any other
    /// fence only watches.
    Auto,
    Acls,
    SizeLimit,
    Watch,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FenceOptions {
    pub method: FenceMethod,
    /// The brokers' `allow.everyone.if.no.acl.found`, which many of them hide.
    pub allow_everyone: Option<bool>,
    pub quiet_for: Duration,
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RetireOptions {
    pub idle_groups: Option<Names>,
    /// A file pattern for each broker's request log.
    pub source_logs: Vec<String>,
    pub quiet_for: Duration,
    pub timeout: Duration,
}
