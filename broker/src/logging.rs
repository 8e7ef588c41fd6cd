//! The process's log, and its levels, which an operator may change while it runs.

use std::io::IsTerminal;
use std::sync::OnceLock;

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

/// Each logger's name for `kafka-configs.sh`, which takes no colons, and its target.
const LOGGERS: [(&str, &str); 13] = [
    (ROOT, "ferry"),
    ("ferry.broker", "ferry_broker"),
    ("ferry.broker.authorizer", "ferry_broker::authorizer"),
    ("ferry.broker.controller", "ferry_broker::controller"),
    ("ferry.broker.network", "ferry_broker::network"),
    ("ferry.broker.quorum", "ferry_broker::quorum"),
    ("ferry.client", "ferry_client"),
    ("ferry.coordinator", "ferry_coordinator"),
    ("ferry.log", "ferry_log"),
    ("ferry.mirror", "ferry_mirror"),
    ("ferry.replica", "ferry_replica"),
    ("ferry.security", "ferry_security"),
    ("ferry.storage", "ferry_storage"),
];
pub(crate) const ROOT: &str = "root";

/// Kafka's names, from the most to the least said. Nothing in Ferry is worse than an error.
const LEVELS: [(&str, LevelFilter); 6] = [
    ("TRACE", LevelFilter::TRACE),
    ("DEBUG", LevelFilter::DEBUG),
    ("INFO", LevelFilter::INFO),
    ("WARN", LevelFilter::WARN),
    ("ERROR", LevelFilter::ERROR),
    ("FATAL", LevelFilter::OFF),
];

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Logs to standard error, as `RUST_LOG` says. Call it once in a process.
pub fn start_logging(as_json: bool) {
    let asked = std::env::var("RUST_LOG").ok().filter(|it| !it.is_empty());
    let asked = asked.and_then(|it| it.parse().ok());
    let (filter, handle) =
        reload::Layer::new(asked.unwrap_or_else(|| Targets::new().with_default(Level::INFO)));
    let lines = fmt::layer()
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_ansi(std::io::stderr().is_terminal());
    let lines = if as_json { lines.json().boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(filter).with(lines).init();
    FILTER.get_or_init(|| handle);
}

/// Each logger with its level. There are none in a program that keeps a log of its own.
pub(crate) fn levels() -> Vec<(&'static str, &'static str)> {
    let Some(filter) = FILTER.get().and_then(reload::Handle::clone_current) else {
        return Vec::new();
    };
    let level = |target| {
        let is_on = |level: LevelFilter| {
            level.into_level().is_none_or(|level| filter.would_enable(target, &level))
        };
        LEVELS.into_iter().find(|(_, level)| is_on(*level)).map_or("", |(name, _)| name)
    };
    LOGGERS.map(|(name, target)| (name, level(target))).into()
}

/// A logger's new level. With none, it follows the logger above it.
pub(crate) struct LevelChange {
    target: &'static str,
    level: Option<LevelFilter>,
}

impl LevelChange {
    /// The error is a sentence.
    pub fn new(logger: &str, level: Option<&str>) -> Result<Self, String> {
        let found = LOGGERS.iter().find(|(name, _)| *name == logger && FILTER.get().is_some());
        let (_, target) = found
            .ok_or_else(|| format!("Logger {logger} does not exist: list them with --describe."))?;
        let parse = |text: &str| {
            let level = LEVELS.iter().find(|(name, _)| *name == text).map(|(_, level)| *level);
            let names = || LEVELS.map(|(name, _)| name).join(", ");
            level.ok_or_else(|| format!("{text} is no level: use one of {}.", names()))
        };
        Ok(Self { target, level: level.map(parse).transpose()? })
    }

    pub fn apply(self) {
        let change = |filter: &mut Targets| {
            let others = filter.iter().filter(|(target, _)| *target != self.target);
            let all = others.chain(self.level.map(|level| (self.target, level)));
            let changed = Targets::new().with_targets(all);
            *filter = changed.with_default(filter.default_level().unwrap_or(LevelFilter::OFF));
        };
        // It fails only once the process has dropped its log.
        let _ = FILTER.get().map(|handle| handle.modify(change));
    }
}
