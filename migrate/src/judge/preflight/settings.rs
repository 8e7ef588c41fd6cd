//! Brokers' settings that applications feel, and whether the playbook's later steps can work.

use ferry_client::Configs;

use super::Examination;
use super::advice::Severity::{Blocker, Note, Warning};
use super::facts::{Acls, PreflightFacts, Refusal, Settings};
use crate::code::Code;
use crate::judge::facts::value;
use crate::judge::fence;
use crate::judge::identity::needs_zookeeper;
use crate::playbook::{Action, FenceMethod, FenceOptions, Side, Step};
use crate::words::some_of;

/// Each of these settings is paired with what happens if the destination's is lower.
const CEILINGS: [(&str, &str); 2] = [
    ("transaction.max.timeout.ms", "producers that ask for more are refused"),
    ("group.max.session.timeout.ms", "consumers that ask for more are refused"),
];
const AUTO_CREATION: &str = "auto.create.topics.enable";

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let Settings { brokers: [old, new], acls: [old_acls, new_acls], .. } = &facts.settings;
    brokers(old, new, found);
    authorizers([old, new], [old_acls, new_acls], found);
    let playbook = facts.playbook;
    let left =
        playbook.steps_for(playbook.wave.as_ref()).filter(|it| facts.history.is_left(it, playbook));
    let mut fences = Vec::new();
    for step in left {
        match &step.action {
            Action::FenceSource(options) if !fences.contains(&options) => {
                fences.push(options);
                fencing(facts, options, old, old_acls, found);
            }
            Action::SwitchOver { fence, .. } => switching(*fence, old_acls, found),
            Action::Run { .. } => hook(facts, step, found),
            Action::CopyQuotas => identity("quotas", &facts.settings.quotas_refusal, found),
            Action::CopyUsers { .. } => {
                identity("SCRAM users", &facts.settings.users_refusal, found);
            }
            _ => {}
        }
    }
}

fn brokers(old: &Configs, new: &Configs, found: &mut Examination) {
    if old.is_empty() || new.is_empty() {
        let what = "the brokers' settings could not be compared";
        return found.add(
            Warning,
            Code::BrokerSetting,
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
                Code::BrokerSetting,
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
        found.add(Warning, Code::Authorizer, what, "Create their ACLs there before the cutover.");
    }
    if matches!(acls, [Some(_), Some(_)])
        && fence::is_open_to_all(new) == Some(false)
        && may_be_open
    {
        let what = "the source may let everyone use what has no ACL; the destination does not";
        found.add(
            Warning,
            Code::Authorizer,
            what,
            "Give both the same allow.everyone.if.no.acl.found.",
        );
    }
}

fn fencing(
    facts: &PreflightFacts<'_>,
    options: &FenceOptions,
    broker: &Configs,
    acls: &Acls,
    found: &mut Examination,
) {
    match (options.method, acls) {
        (FenceMethod::SizeLimit, _) => {
            found.add(
                Warning,
                Code::Fence,
                fence::SIZE_LIMIT_RISKS,
                "Stop the producers before the fence.",
            );
        }
        (FenceMethod::Acls, None) => {
            found.add_failure(Code::Fence, fence::no_authorizer(Side::Source))
        }
        (FenceMethod::Watch, _) | (FenceMethod::Auto, None) => {
            let what = "`fence_source` will only watch the end offsets, and stop no writer";
            let remedy = "Stop every producer yourself. A real fence takes an authorizer, or `method: size_limit`.";
            found.add(Warning, Code::Fence, what, remedy);
        }
        (_, Some(acls)) => {
            let unprotected = fence::unprotected(facts.topics.keys(), acls);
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
                    found.add(Warning, Code::Fence, what, remedy);
                }
                _ => found.add(
                    Note,
                    Code::Fence,
                    "`fence_source` will deny Write by ACLs",
                    "Stop super users' producers yourself.",
                ),
            }
        }
    }
}

fn switching(method: FenceMethod, acls: &Acls, found: &mut Examination) {
    let remedy = "Move every producer before the switch.";
    match (method, acls) {
        (FenceMethod::Acls, None) => {
            found.add_failure(Code::Fence, fence::no_authorizer(Side::Source));
        }
        (FenceMethod::Watch, _) => {
            found.add(Warning, Code::Fence, "`switch_over` will not fence the source", remedy);
        }
        (FenceMethod::SizeLimit, _) | (FenceMethod::Auto, None) => {
            found.add(Warning, Code::Fence, fence::SIZE_LIMIT_RISKS, remedy);
        }
        (_, Some(_)) => {
            found.add(Note, Code::Fence, "`switch_over` will deny Write by ACLs", remedy)
        }
    }
}

fn identity(what: &str, refusal: &Option<Refusal>, found: &mut Examination) {
    match refusal {
        Some(Refusal::Unsupported) => found.add_failure(Code::Identity, needs_zookeeper(what)),
        Some(Refusal::InZooKeeper(failure)) => found.add_failure(Code::Identity, failure.clone()),
        Some(Refusal::Denied(error)) => {
            found.add(
                Blocker,
                Code::Identity,
                error,
                "Grant Describe and DescribeConfigs on the cluster.",
            );
        }
        None => {}
    }
}

/// The second hook runs only after the promotion, which is late to learn that it cannot.
fn hook(facts: &PreflightFacts<'_>, step: &Step, found: &mut Examination) {
    if let Some(program) = facts.settings.missing_hooks.get(&step.number) {
        let what = format!("the hook {program} is missing, or not executable");
        found.add(
            Blocker,
            Code::Hook,
            what,
            "Hooks start in the playbook's folder; `chmod +x` a script.",
        );
    }
}
