//! The steps and their options.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_mirror::MirrorConfig;
use ferry_wire::ProducerId;
use ferry_wire::mirror::MirrorSetting;

use super::field::{Field, Keys};
use super::mistake::{Mistake, nearest, shortened};
use super::yaml::{Node, Value};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(60 * 60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// How long a check lets the mirror catch up, unless told otherwise.
pub const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
pub const VERIFY_DATA_TIMEOUT: Duration = DAY;

#[derive(Debug, Clone)]
pub struct Step {
    pub name: &'static str,
    pub line: usize,
    /// Changes when what the step says changes, but not with its layout or its variables' values.
    pub fingerprint: String,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    CreateMirror { config: BTreeMap<String, String> },
    DiscoverTopics { timeout: Duration },
    WaitForLag { below: i64, timeout: Duration },
    WaitForZeroLag { quiet_for: Duration, timeout: Duration },
    SyncGroups,
    StopMirror(StopOptions),
    VerifyOffsets { timeout: Duration },
    VerifyGroups,
    VerifyData { timeout: Duration },
    Confirm { question: String, timeout: Duration },
    Run { command: String, timeout: Duration },
    DeleteMirror,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StopOptions {
    pub force: bool,
    pub abort_transactions: BTreeSet<ProducerId>,
    pub allow_active_groups: bool,
    pub timeout: Duration,
}

type ReadAction = fn(Field<'_>) -> Result<Action, Mistake>;

const STEPS: [(&str, ReadAction); 12] = [
    ("create_mirror", create_mirror),
    ("discover_topics", |options| {
        Ok(Action::DiscoverTopics { timeout: timeout(&options.keys(&["timeout"])?, 5 * MINUTE)? })
    }),
    ("wait_for_lag", wait_for_lag),
    ("wait_for_zero_lag", wait_for_zero_lag),
    ("sync_groups", |options| without_options(options, Action::SyncGroups)),
    ("stop_mirror", stop_mirror),
    ("verify_offsets", |options| {
        let timeout = timeout(&options.keys(&["timeout"])?, CATCH_UP_TIMEOUT)?;
        Ok(Action::VerifyOffsets { timeout })
    }),
    ("verify_groups", |options| without_options(options, Action::VerifyGroups)),
    ("verify_data", |options| {
        let timeout = timeout(&options.keys(&["timeout"])?, VERIFY_DATA_TIMEOUT)?;
        Ok(Action::VerifyData { timeout })
    }),
    ("confirm", |options| {
        let (question, timeout) = line_and_timeout(options, "question", "Go on?", DAY)?;
        Ok(Action::Confirm { question: question.text()?, timeout })
    }),
    ("run", |options| {
        let (command, timeout) = line_and_timeout(options, "command", "./script.sh", HOUR)?;
        Ok(Action::Run { command: command.verbatim()?.to_owned(), timeout })
    }),
    ("delete_mirror", |options| without_options(options, Action::DeleteMirror)),
];

/// Names that are taken, for steps that are not built yet.
const NOT_AVAILABLE_YET: [&str; 14] = [
    "preflight",
    "fence_source",
    "unfence_source",
    "move_groups",
    "pause_mirror",
    "resume_mirror",
    "throttle",
    "copy_quotas",
    "copy_users",
    "verify_configs",
    "verify_acls",
    "verify_retired",
    "verify_handover",
    "wave",
];

impl Step {
    /// Reads `- name` or `- name: options`.
    pub(super) fn read(item: Field<'_>) -> Result<Self, Mistake> {
        let line = item.line();
        let no_options = Node { line, value: Value::Empty };
        let (name, options) = match &item.node.value {
            Value::Text(name) => (name.trim(), &no_options),
            Value::Map(entries) if entries.len() == 1 => (&*entries[0].key, &entries[0].node),
            Value::Map(entries) if entries.len() > 1 => {
                let (first, second) = (shortened(&entries[0].key), shortened(&entries[1].key));
                return Err(Mistake::new(
                    entries[1].line,
                    format!("`{second}` stands beside the step `{first}`"),
                    "Indent an option further than its step's name; start a new step with `- `.",
                ));
            }
            _ => {
                let remedy = "Write `- name` or `- name: { option: value }`.";
                return Err(item.mistake("a step has no name", remedy));
            }
        };
        let &(name, read) =
            STEPS.iter().find(|(known, _)| *known == name).ok_or_else(|| unknown(line, name))?;
        let action = read(Field { name, node: options, ..item })?;
        let mut step = Self { name, line, fingerprint: name.to_owned(), action };
        step.depend_on(&options.content().to_string());
        Ok(step)
    }

    pub(super) fn depend_on(&mut self, text: &str) {
        let hash = xxhash_rust::xxh3::xxh3_64(format!("{} {text}", self.fingerprint).as_bytes());
        self.fingerprint = format!("{hash:016x}");
    }
}

impl Action {
    pub fn needs_destination(&self) -> bool {
        !matches!(self, Self::Confirm { .. } | Self::Run { .. })
    }

    pub fn needs_source(&self) -> bool {
        match self {
            Self::StopMirror(options) => !options.force,
            Self::Confirm { .. } | Self::Run { .. } | Self::DeleteMirror => false,
            _ => true,
        }
    }
}

fn unknown(line: usize, name: &str) -> Mistake {
    let available = STEPS.map(|(name, _)| name);
    let every: Vec<_> = available.into_iter().chain(NOT_AVAILABLE_YET).collect();
    if let Some((step, _)) = name.split_once([':', ' ']).filter(|(step, _)| every.contains(step)) {
        return Mistake::new(
            line,
            format!("unexpected text after the step `{step}`"),
            format!(
                "Write `- {step}: ...` with a space after the colon; start each step with `- `."
            ),
        );
    }
    match nearest(name, &every).filter(|near| NOT_AVAILABLE_YET.contains(near)) {
        Some(near) if near == name => Mistake::new(
            line,
            format!("the step `{name}` is not available yet"),
            "Remove it, or do its work by hand in a `run` or `confirm` step.",
        ),
        Some(near) => Mistake::new(
            line,
            format!("unknown step `{}`", shortened(name)),
            format!("The nearest name is `{near}`, which is not available yet. Remove the step."),
        ),
        None => Mistake::unknown(line, "step", name, "", &available),
    }
}

fn timeout(keys: &Keys<'_>, default: Duration) -> Result<Duration, Mistake> {
    keys.or("timeout", default, |field| match field.duration()? {
        Duration::ZERO => Err(field.mistake("`timeout` is zero", "Allow some time, like 30s.")),
        timeout => Ok(timeout),
    })
}

fn without_options(options: Field<'_>, action: Action) -> Result<Action, Mistake> {
    match &options.node.value {
        Value::Empty => Ok(action),
        Value::Map(entries) if entries.is_empty() => Ok(action),
        _ => Err(options.mistake(
            format!("`{}` takes no options", options.name),
            format!("Write `- {}` alone.", options.name),
        )),
    }
}

/// Reads `step: line` or `step: { key: line, timeout: duration }`.
fn line_and_timeout<'a>(
    options: Field<'a>,
    key: &str,
    example: &str,
    default: Duration,
) -> Result<(Field<'a>, Duration), Mistake> {
    match options.node.value {
        Value::Map(_) => {
            let keys = options.keys(&[key, "timeout"])?;
            Ok((keys.required(key, example)?, timeout(&keys, default)?))
        }
        Value::Empty => Err(options.mistake(
            format!("`{}` needs a {key}", options.name),
            format!("Write `- {}: {example}`.", options.name),
        )),
        _ => Ok((options, default)),
    }
}

fn create_mirror(options: Field<'_>) -> Result<Action, Mistake> {
    let mut config = BTreeMap::new();
    if let Some(settings) = options.keys(&["config"])?.get("config") {
        for entry in settings.entries("fetch.max.bytes")? {
            let key = entry.key.strip_prefix("mirror.").unwrap_or(&entry.key);
            // The checks go by the playbook, so the mirror must not be told anything else.
            let owner = match key {
                "bootstrap.servers" | "source.cluster.id" => Some("source"),
                "topics.include" | "topics.exclude" => Some("topics"),
                "groups.include" | "groups.exclude" => Some("groups"),
                _ => None,
            };
            if let Some(owner) = owner {
                return Err(Mistake::new(
                    entry.line,
                    format!("`{}` comes from the playbook's `{owner}`", entry.key),
                    format!("Remove it here, and set `{owner}` at the top of the playbook."),
                ));
            }
            let value = settings.child(entry).text_or_nothing()?;
            check_mirror_setting(entry.line, &entry.key, &value)?;
            config.insert(entry.key.clone(), value);
        }
    }
    Ok(Action::CreateMirror { config })
}

/// By the mirror's own rules, so that a slip shows in `migrate check`.
fn check_mirror_setting(line: usize, key: &str, value: &str) -> Result<(), Mistake> {
    let settings = [("bootstrap.servers", "source:9092"), (key, value)]
        .map(|(key, value)| MirrorSetting { key: key.into(), value: value.into() });
    MirrorConfig::parse(&settings).map(drop).map_err(|error| {
        Mistake::new(line, format!("the mirror refuses `{}`", shortened(key)), error.message)
    })
}

fn wait_for_lag(options: Field<'_>) -> Result<Action, Mistake> {
    let keys = options.keys(&["below", "timeout"])?;
    let below = keys.or("below", 10_000, |field| match field.count()? {
        0 => Err(field.mistake("lag is never below 0", "Use the step `wait_for_zero_lag`.")),
        below => Ok(below),
    })?;
    Ok(Action::WaitForLag { below, timeout: timeout(&keys, DAY)? })
}

fn wait_for_zero_lag(options: Field<'_>) -> Result<Action, Mistake> {
    let keys = options.keys(&["quiet_for", "timeout"])?;
    let quiet_for = keys.or("quiet_for", 2 * SECOND, Field::duration)?;
    let timeout = timeout(&keys, 6 * HOUR)?;
    if quiet_for >= timeout {
        let problem = "`quiet_for` (2s unless set) is not shorter than `timeout`";
        return Err(options.mistake(problem, "Raise `timeout`, or lower `quiet_for`."));
    }
    Ok(Action::WaitForZeroLag { quiet_for, timeout })
}

fn stop_mirror(options: Field<'_>) -> Result<Action, Mistake> {
    let keys = options.keys(&["force", "abort_transactions", "allow_active_groups", "timeout"])?;
    let producers = keys.or("abort_transactions", Vec::new(), Field::items)?;
    Ok(Action::StopMirror(StopOptions {
        force: keys.or("force", false, Field::flag)?,
        abort_transactions: producers
            .into_iter()
            .map(|id| id.count().map(ProducerId))
            .collect::<Result<_, _>>()?,
        allow_active_groups: keys.or("allow_active_groups", false, Field::flag)?,
        timeout: timeout(&keys, CATCH_UP_TIMEOUT)?,
    }))
}
