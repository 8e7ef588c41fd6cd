//! Reads each step's options, and holds their defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_mirror::MirrorConfig;
use ferry_wire::ProducerId;
use ferry_wire::mirror::MirrorSetting;

use super::action::{Action, FenceMethod, FenceOptions, RetireOptions, StopOptions};
use super::field::{self, CheckedMap, Field};
use super::filter::names;
use super::mistake::{Mistake, shortened};
use super::yaml::Value;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(60 * 60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// How long a check lets the mirror catch up, unless told otherwise.
pub const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
pub const VERIFY_DATA_TIMEOUT: Duration = DAY;
/// It is in bytes a second for each broker, and takes under half of a gigabit link.
pub const DEFAULT_RATE: u64 = 50_000_000;

type ReadAction = fn(Field<'_>) -> Result<Action, Mistake>;

pub const STEPS: &[(&str, ReadAction)] = &[
    ("create_mirror", create_mirror),
    ("discover_topics", |options| {
        let keys = options.keys(&["restart", "timeout"])?;
        let restart = keys.or("restart", false, Field::flag)?;
        Ok(Action::DiscoverTopics { restart, timeout: timeout(&keys, 5 * MINUTE)? })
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
        let keys = options.keys(&["deep", "timeout"])?;
        let deep = keys.or("deep", false, Field::flag)?;
        Ok(Action::VerifyData { deep, timeout: timeout(&keys, VERIFY_DATA_TIMEOUT)? })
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
    ("preflight", preflight),
    ("throttle", throttle),
    ("pause_mirror", |options| without_options(options, Action::PauseMirror)),
    ("resume_mirror", |options| without_options(options, Action::ResumeMirror)),
    ("copy_quotas", |options| without_options(options, Action::CopyQuotas)),
    ("copy_users", |options| {
        let replace = options.keys(&["replace"])?.or("replace", false, Field::flag)?;
        Ok(Action::CopyUsers { replace })
    }),
    ("move_groups", |options| {
        let keys = options.keys(&["groups", "timeout"])?;
        let groups = keys.get("groups").map(names).transpose()?;
        Ok(Action::MoveGroups { groups, timeout: timeout(&keys, 5 * MINUTE)? })
    }),
    ("fence_source", fence_source),
    ("unfence_source", |options| without_options(options, Action::UnfenceSource)),
    ("verify_configs", |options| without_options(options, Action::VerifyConfigs)),
    ("verify_acls", |options| without_options(options, Action::VerifyAcls)),
    ("verify_retired", verify_retired),
    ("verify_handover", |options| without_options(options, Action::VerifyHandover)),
    ("forward_clients", |options| {
        Ok(Action::ForwardClients { timeout: timeout(&options.keys(&["timeout"])?, HOUR)? })
    }),
    ("wait_for_clients", |options| {
        let keys = options.keys(&["quiet_for", "timeout"])?;
        let (quiet_for, timeout) = quiet_within(options, &keys, 30 * SECOND, 30 * DAY)?;
        Ok(Action::WaitForClients { quiet_for, timeout })
    }),
    ("switch_over", |options| {
        let keys = options.keys(&["method", "timeout"])?;
        let stop = StopOptions { timeout: timeout(&keys, 5 * MINUTE)?, ..StopOptions::default() };
        Ok(Action::SwitchOver { fence: fence_method(&keys)?, stop })
    }),
    ("mirror_back", |options| {
        let keys = options.keys(&["required", "timeout"])?;
        let required = keys.or("required", true, Field::flag)?;
        Ok(Action::MirrorBack { required, timeout: timeout(&keys, 5 * MINUTE)? })
    }),
];

fn timeout(keys: &CheckedMap<'_>, default: Duration) -> Result<Duration, Mistake> {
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
            if key == "frozen.topics" {
                let problem = "`frozen.topics` is set by `fence_source`";
                return Err(Mistake::new(entry.line, problem, "Remove it."));
            }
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

/// It goes by the mirror's own rules, so that a slip shows in `migrate check`.
fn check_mirror_setting(line: usize, key: &str, value: &str) -> Result<(), Mistake> {
    let settings = [("bootstrap.servers", "source:9092"), (key, value)]
        .map(|(key, value)| MirrorSetting { key: key.into(), value: value.into() });
    MirrorConfig::parse_new(&settings).map(drop).map_err(|error| {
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
    let (quiet_for, timeout) = quiet_within(options, &keys, 2 * SECOND, 6 * HOUR)?;
    Ok(Action::WaitForZeroLag { quiet_for, timeout })
}

/// Reads `quiet_for` and `timeout`, given their defaults.
fn quiet_within(
    options: Field<'_>,
    keys: &CheckedMap<'_>,
    usual_quiet: Duration,
    usual_timeout: Duration,
) -> Result<(Duration, Duration), Mistake> {
    let quiet_for = keys.or("quiet_for", usual_quiet, Field::duration)?;
    let timeout = timeout(keys, usual_timeout)?;
    if quiet_for >= timeout {
        let usual = humantime::format_duration(usual_quiet);
        let problem = format!("`quiet_for` ({usual} unless set) is not shorter than `timeout`");
        return Err(options.mistake(problem, "Raise `timeout`, or lower `quiet_for`."));
    }
    Ok((quiet_for, timeout))
}

fn preflight(options: Field<'_>) -> Result<Action, Mistake> {
    let codes = options.keys(&["ignore"])?.or("ignore", Vec::new(), Field::items)?;
    let known = |item: Field<'_>| item.code(&options.codes.in_ignore).map(str::to_owned);
    Ok(Action::Preflight { ignore: codes.into_iter().map(known).collect::<Result<_, _>>()? })
}

/// Reads `throttle`, `throttle: 50MB` or `throttle: { rate: 50MB }`.
fn throttle(options: Field<'_>) -> Result<Action, Mistake> {
    let field = match options.node.value {
        Value::Text(_) => Some(options),
        _ => options.keys(&["rate"])?.get("rate"),
    };
    let Some(field) = field else { return Ok(Action::Throttle { rate: Some(DEFAULT_RATE) }) };
    let text = field.text()?.to_lowercase();
    if text == "off" {
        return Ok(Action::Throttle { rate: None });
    }
    // `Mbps` and `Mbit` are refused, since a guess would be wrong by a factor of 8.
    let rate = field::parse_bytes(text.trim_end_matches("/s")).ok_or_else(|| {
        let problem = format!("`{}` is not a rate", shortened(&text));
        field.mistake(problem, "Write bytes a second, like 50MB or 1GiB, or `off`.")
    })?;
    Ok(Action::Throttle { rate: Some(rate) })
}

fn fence_method(keys: &CheckedMap<'_>) -> Result<FenceMethod, Mistake> {
    keys.or("method", FenceMethod::Auto, |field| match &*field.text()? {
        "auto" => Ok(FenceMethod::Auto),
        "acls" => Ok(FenceMethod::Acls),
        "size_limit" => Ok(FenceMethod::SizeLimit),
        "watch" => Ok(FenceMethod::Watch),
        other => {
            let known = ["auto", "acls", "size_limit", "watch"];
            Err(Mistake::unknown(field.line(), "method", other, "", &known))
        }
    })
}

fn fence_source(options: Field<'_>) -> Result<Action, Mistake> {
    let keys = options.keys(&["method", "allow_everyone", "quiet_for", "timeout"])?;
    let method = fence_method(&keys)?;
    let allow_everyone = keys.get("allow_everyone").map(Field::flag).transpose()?;
    let (quiet_for, timeout) = quiet_within(options, &keys, 2 * SECOND, MINUTE)?;
    Ok(Action::FenceSource(FenceOptions { method, allow_everyone, quiet_for, timeout }))
}

fn verify_retired(options: Field<'_>) -> Result<Action, Mistake> {
    let keys = options.keys(&["idle_groups", "source_logs", "quiet_for", "timeout"])?;
    let idle_groups = keys.get("idle_groups").map(names).transpose()?;
    let (quiet_for, timeout) = quiet_within(options, &keys, 5 * MINUTE, DAY)?;
    let logs = keys.or("source_logs", Vec::new(), Field::items)?;
    let source_logs = logs.into_iter().map(Field::text).collect::<Result<_, _>>()?;
    Ok(Action::VerifyRetired(RetireOptions { idle_groups, source_logs, quiet_for, timeout }))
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
