//! Brokers' settings that applications feel, and whether the playbook's later steps can work.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use ferry_client::{ClientError, Configs};
use ferry_wire::security::{Acl, AclFilter};

use super::Severity::{Blocker, Note, Warning};
use super::{Examination, Facts};
use crate::failure::Result;
use crate::fence;
use crate::observe::needs_zookeeper;
use crate::playbook::{Action, FenceMethod, FenceOptions, Step};
use crate::report::words::some_of;
use crate::site::{Site, is_denied, value};

/// With what happens if the destination's is lower.
const CEILINGS: [(&str, &str); 2] = [
    ("transaction.max.timeout.ms", "producers that ask for more are refused"),
    ("group.max.session.timeout.ms", "consumers that ask for more are refused"),
];
const AUTO_CREATION: &str = "auto.create.topics.enable";

/// `None` without an authorizer; empty also if this client may not see them.
type Acls = Option<BTreeSet<Acl>>;

pub(super) async fn examine(facts: &Facts<'_>, found: &mut Examination) -> Result<()> {
    let (source, destination) = (&facts.migration.source, &facts.migration.destination);
    let (old, new, old_acls, new_acls) = tokio::try_join!(
        source.broker_configs(),
        destination.broker_configs(),
        visible_acls(source),
        visible_acls(destination),
    )?;
    brokers(&old, &new, found);
    authorizers([&old, &new], [&old_acls, &new_acls], found);
    let playbook = facts.migration.playbook;
    let is_ours = |step: &&Step| {
        playbook.wave.is_none()
            || step.wave == playbook.wave
            || step.number <= playbook.leading_steps().len()
    };
    let left =
        playbook.steps.iter().filter(is_ours).filter(|it| facts.history.is_left(it, playbook));
    let mut fences = Vec::new();
    for step in left {
        match &step.action {
            Action::FenceSource(options) if !fences.contains(&options) => {
                fences.push(options);
                fencing(facts, options, &old, &old_acls, found);
            }
            Action::Run { command, .. } => hook(facts, command, found),
            Action::CopyQuotas => {
                identity(facts, "quotas", source.cluster.describe_quotas().await.err(), found)
            }
            Action::CopyUsers { .. } => {
                identity(
                    facts,
                    "SCRAM users",
                    source.cluster.describe_scram_users().await.err(),
                    found,
                );
            }
            _ => {}
        }
    }
    Ok(())
}

async fn visible_acls(site: &Site) -> Result<Acls> {
    match site.cluster.describe_acls(&AclFilter::ALL).await {
        Ok(acls) => Ok(Some(acls)),
        Err(error) if is_denied(&error) => Ok(Some(BTreeSet::new())),
        Err(_) => site.acls().await,
    }
}

fn brokers(old: &Configs, new: &Configs, found: &mut Examination) {
    if old.is_empty() || new.is_empty() {
        let what = "the brokers' settings could not be compared";
        return found.add(
            Warning,
            "broker_setting",
            what,
            "Grant DescribeConfigs on both clusters.",
        );
    }
    let mut warn = |key, effect: &str, matters: fn(&str, &str) -> bool| {
        if let Some((old, new)) =
            value(old, key).zip(value(new, key)).filter(|it| matters(it.0, it.1))
        {
            let what =
                format!("{key} is {old} on the source, but {new} on the destination: {effect}");
            found.add(
                Warning,
                "broker_setting",
                what,
                format!("Set {key}={old} on the destination."),
            );
        }
    };
    for (key, effect) in CEILINGS {
        warn(key, effect, |old, new| new.parse::<i64>().ok() < old.parse().ok());
    }
    warn(AUTO_CREATION, "asking for an unknown topic has another effect", |old, new| old != new);
}

/// The account has the cases in which the destination lets more in than the source.
fn authorizers([old, new]: [&Configs; 2], acls: [&Acls; 2], found: &mut Examination) {
    let may_be_open = fence::is_open_to_all(old) != Some(false);
    if matches!(acls, [None, Some(_)]) && fence::is_open_to_all(new) == Some(false) {
        let what = "only the destination has an authorizer, so it will refuse the applications";
        found.add(Warning, "authorizer", what, "Create their ACLs there before the cutover.");
    }
    if matches!(acls, [Some(_), Some(_)])
        && fence::is_open_to_all(new) == Some(false)
        && may_be_open
    {
        let what = "the source may let everyone use what has no ACL; the destination does not";
        found.add(
            Warning,
            "authorizer",
            what,
            "Give both the same allow.everyone.if.no.acl.found.",
        );
    }
}

fn fencing(
    facts: &Facts<'_>,
    options: &FenceOptions,
    broker: &Configs,
    acls: &Acls,
    found: &mut Examination,
) {
    match (options.method, acls) {
        (FenceMethod::SizeLimit, _) => {
            found.add(
                Warning,
                "fence",
                fence::SIZE_LIMIT_RISKS,
                "Stop the producers before the fence.",
            );
        }
        (FenceMethod::Acls, None) => {
            found.add_failure("fence", fence::no_authorizer(&facts.migration.source))
        }
        (FenceMethod::Watch, _) | (FenceMethod::Auto, None) => {
            let what = "`fence_source` will only watch the end offsets, and stop no writer";
            let remedy = "Stop every producer yourself. A real fence takes an authorizer, or `method: size_limit`.";
            found.add(Warning, "fence", what, remedy);
        }
        (_, Some(acls)) => {
            let unprotected = fence::unprotected(&facts.topics, acls);
            match fence::is_open_to_all(broker).or(options.allow_everyone) {
                None if !unprotected.is_empty() => {
                    let what = format!(
                        "the brokers hide their {}. If this client is a super user, the fence \
                         will also close the topics that have no ACL to readers ({})",
                        fence::OPEN_BY_DEFAULT,
                        some_of(unprotected)
                    );
                    let remedy = "Look it up in server.properties, and give it to `fence_source` \
                                  as `allow_everyone`.";
                    found.add(Warning, "fence", what, remedy);
                }
                _ => found.add(
                    Note,
                    "fence",
                    "`fence_source` will deny Write by ACLs",
                    "Stop super users' producers yourself.",
                ),
            }
        }
    }
}

fn identity(facts: &Facts<'_>, what: &str, error: Option<ClientError>, found: &mut Examination) {
    let has_zookeeper = facts.migration.playbook.source.zookeeper.is_some();
    match error {
        Some(ClientError::Unsupported { .. }) if !has_zookeeper => {
            found.add_failure("identity", needs_zookeeper(what))
        }
        Some(error) if is_denied(&error) => {
            found.add(
                Blocker,
                "identity",
                error,
                "Grant Describe and DescribeConfigs on the cluster.",
            );
        }
        _ => {}
    }
}

/// The second hook runs only after the promotion, which is late to learn that it cannot.
fn hook(facts: &Facts<'_>, command: &str, found: &mut Examination) {
    let is_plain_path = |word: &&str| {
        word.contains('/') && word.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c))
    };
    let Some(program) = command.split_whitespace().next().filter(is_plain_path) else { return };
    let file = facts.migration.playbook.folder().join(program).metadata();
    if !file.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0) {
        let what = format!("the hook {program} is missing, or not executable");
        found.add(
            Blocker,
            "hook",
            what,
            "Hooks start in the playbook's folder; `chmod +x` a script.",
        );
    }
}
