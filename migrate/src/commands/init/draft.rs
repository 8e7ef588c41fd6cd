//! The text of a new playbook.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_wire::security::Acl;

use super::proposal::{Inventory, Proposal, pattern};
use crate::judge::preflight::{Applications, copy_time};
use crate::judge::{Disks, Topics};
use crate::playbook::DEFAULT_RATE;
use crate::words::{self, count, quoted};

const HOUR: u64 = 3_600;
/// A time-out allows this many times the estimate.
const MARGIN: u64 = 4;
/// A copy of no more than this is over before a throttle would spare the source anything.
const SMALL_SOURCE_BYTES: u64 = 4_000_000_000;
/// With more than this in comments, the playbook would be hard to read.
const MAX_PROPOSAL_BYTES: usize = 200_000;
const MAX_PAUSE: &str = "\
# Past this, before the promotion, the run lifts its fence and calls the cutover off.
max_pause: 15m

";

pub struct Discovery {
    /// The applications are to keep running through the cutover.
    pub no_stop: bool,
    pub topics: Topics,
    pub disks: Option<Disks>,
    /// The destination has this many brokers.
    pub brokers: usize,
    pub has_authorizer: bool,
    /// The source sets `allow.everyone.if.no.acl.found`, hides its value, and it matters.
    pub hides_default: bool,
    pub gives_quotas: bool,
    pub gives_users: bool,
    pub acls: BTreeSet<Acl>,
    pub applications: Applications,
}

const CLOSING: &str = "  - verify_acls
  - mirror_back: { required: false } # Keeps the old cluster up to date, if the rights allow it.
  # Once the applications have settled, add this and run again:
  # - verify_retired: { quiet_for: 1h }
";

impl Discovery {
    pub fn size(&self) -> Option<u64> {
        self.disks.as_ref().map(|disks| disks.size_of(|topic| self.topics.contains_key(topic)))
    }

    pub fn inventory(&self) -> Inventory<'_> {
        let Self { topics, applications, acls, disks, .. } = self;
        Inventory { topics, applications: &applications.all, acls, disks: disks.as_ref() }
    }

    /// One machine reads both sides to verify, so that goes by one broker.
    fn time_limit(&self, brokers: usize) -> String {
        match self.size().map(|size| copy_time(size, DEFAULT_RATE, brokers)) {
            Some(time) => format!("{}h", (time.as_secs() * MARGIN).div_ceil(HOUR).clamp(1, 8_000)),
            None => "24h".to_owned(),
        }
    }

    fn about_fence(&self) -> &'static str {
        match (self.has_authorizer, self.hides_default) {
            (false, _) if self.no_stop => {
                "The source has no authorizer, so this fences it by a size limit. `migrate rollback` lifts that."
            }
            (true, _) if self.no_stop => "Denies writes by ACLs. `migrate rollback` lifts that.",
            (false, _) => "The source has no authorizer, so this only watches for writes.",
            (true, false) => "Denies writes by ACLs. `migrate rollback` lifts that.",
            (true, true) => {
                "Denies writes by ACLs. It may close topics that have no ACL to readers too. To keep them\n  \
             # open, look up the source's allow.everyone.if.no.acl.found, and give it as `allow_everyone`."
            }
        }
    }

    /// What the operator must look at.
    pub fn doubts(&self) -> impl Iterator<Item = &'static str> {
        let doubts = [
            (
                self.hides_default && self.no_stop,
                "the source hides its allow.everyone.if.no.acl.found: if that is true, give `create_mirror` the config `source.allows.everyone: true`",
            ),
            (
                self.hides_default && !self.no_stop,
                "the source hides its allow.everyone.if.no.acl.found: if that is true, give `fence_source` `allow_everyone: true`",
            ),
            (
                !self.has_authorizer && !self.no_stop,
                "the source has no authorizer, so `fence_source` only watches for writes",
            ),
            (
                !self.gives_users,
                "SCRAM users are not copied: this source needs --zookeeper for that",
            ),
            (!self.gives_quotas, "quotas are not copied: this source needs --zookeeper for that"),
        ];
        doubts.into_iter().filter_map(|(applies, doubt)| applies.then_some(doubt))
    }
}

/// Writes the playbook up to the end of the copy.
fn opening(head: &str, discovery: &Discovery, manner: &str) -> String {
    let Discovery { topics, brokers, .. } = discovery;
    let size = discovery.size();
    let copy_limit = discovery.time_limit(*brokers);
    let verify_limit = discovery.time_limit(1);
    let estimate = size.map(|size| {
        let time = copy_time(size, DEFAULT_RATE, *brokers).max(Duration::from_secs(1));
        format!(" {} take about {} at this rate.", words::bytes(size), words::duration(time))
    });
    let estimate = estimate.unwrap_or_default();
    let hidden = topics.keys().filter(|topic| topic.starts_with("__"));
    let include: String = hidden.map(|topic| format!(", {}", quoted(topic))).collect();
    let size = format!(
        "{} with {}",
        count(topics.len(), "topic"),
        count(topics.values().sum::<usize>(), "partition")
    );
    let optional = |is_given, step: &str| {
        if is_given {
            format!("  - {step}\n")
        } else {
            format!("  # - {step} # Needs `zookeeper` under `source`.\n")
        }
    };
    let identity = optional(discovery.gives_users, "copy_users")
        + &optional(discovery.gives_quotas, "copy_quotas");
    let max_pause = if discovery.no_stop { "" } else { MAX_PAUSE };
    let rate = DEFAULT_RATE / 1_000_000;
    let (throttle, lift) = match discovery.size().filter(|size| *size <= SMALL_SOURCE_BYTES) {
        Some(size) => {
            let size = words::bytes(size);
            let why =
                format!("{size} need no throttle. This one would be for each destination broker.");
            (format!("# {why}\n  # - throttle: {rate}MB"), "# - throttle: off")
        }
        None => {
            let about = format!("The throttle is for each destination broker.{estimate}");
            (format!("# {about}\n  - throttle: {rate}MB"), "- throttle: off")
        }
    };
    format!(
        "\
# Moves {size} in {manner}. Try it with `migrate plan` and `migrate rehearse`.

{head}topics:
  include: [\".*\"{include}]
groups:
  include: [\".*\"]

{max_pause}steps:
  - preflight
{identity}
  # The copy. Applications keep running.
  {throttle}
  - create_mirror
  - discover_topics
  - wait_for_lag: {{ below: 10000, timeout: {copy_limit} }}
  - verify_data: {{ timeout: {verify_limit} }}
  - verify_configs
  - verify_acls
  {lift}
"
    )
}

pub fn in_one_cutover(head: &str, discovery: &Discovery, proposals: &[Proposal]) -> String {
    let opening = opening(head, discovery, "one cutover");
    if discovery.no_stop {
        let steps = no_stop_steps("  ", "each application", discovery);
        return format!(
            "{opening}\n  # `switch_over`: {}\n{steps}{CLOSING}",
            discovery.about_fence()
        );
    }
    let waves = waves(proposals);
    let verify_limit = discovery.time_limit(1);
    let about_fence = discovery.about_fence();
    format!(
        "\
{opening}  - confirm: The copy is ready. Begin the cutover?
  - verify_data: {{ timeout: {verify_limit} }} # Only what is new, to keep the pause short.

  # The pause. To script it, replace each `confirm` with `run: ./script.sh`.
  - confirm: Stop the producers and consumers. Are they stopped?
  # {about_fence}
  - fence_source: {{ timeout: 5m }}
  - wait_for_zero_lag: {{ timeout: 5m }}
  - verify_data # The last moment at which a difference costs nothing.
  - stop_mirror: {{ timeout: 5m }}
  - verify_offsets
  - verify_groups
  - confirm: Start them on the new cluster. Are they running?

  - verify_configs
{CLOSING}{waves}"
    )
}

pub fn in_waves(head: &str, discovery: &Discovery, waves: &[Proposal]) -> String {
    let mut text = opening(head, discovery, &count(waves.len(), "wave"));
    let verify_limit = discovery.time_limit(1);
    let about_fence = discovery.about_fence();
    let (fence_step, script) = if discovery.no_stop {
        ("switch_over", "")
    } else {
        ("fence_source", " To script a pause, replace each `confirm` with `run`.")
    };
    text += &format!(
        "
  # The waves. `migrate run --wave NAME` moves one, in any order. A topic that is made later needs
  # a wave too: `migrate plan` names it.{script}
  # `{fence_step}`: {about_fence}
"
    );
    for Proposal { name, owner, patterns, groups, .. } in waves {
        let owner = owner.as_deref().map(|it| format!("      owner: {}\n", readable(it)));
        let owner = owner.unwrap_or_default();
        let topics = block("topics", patterns.iter().cloned());
        let groups = block("groups", groups.iter().map(|group| pattern(group)));
        text += &format!(
            "  - wave:
      name: \"{name}\"
{owner}{topics}{groups}      steps:
"
        );
        if discovery.no_stop {
            text += &no_stop_steps("        ", &format!("the applications of {name}"), discovery);
            text += "\n";
            continue;
        }
        text += &format!(
            "        - confirm: Begin the cutover of {name}?
        - verify_data: {{ timeout: {verify_limit} }}
        - confirm: Stop the producers and consumers of {name}. Are they stopped?
        - fence_source: {{ timeout: 5m }}
        - wait_for_zero_lag: {{ timeout: 5m }}
        - verify_data
        - stop_mirror: {{ timeout: 5m }}
        - verify_offsets
        - verify_groups
        - confirm: Start those of {name} on the new cluster. Are they running?
        - verify_configs

"
        );
    }
    text + CLOSING
}

fn no_stop_steps(indent: &str, whom: &str, discovery: &Discovery) -> String {
    let verify_limit = discovery.time_limit(1);
    let steps = format!(
        "\
- forward_clients
- confirm:
    question: Restart {whom} against the new cluster. Have they all moved?
    timeout: 90d
- wait_for_clients: {{ quiet_for: 30s }} # Raise it past the longest silence of any producer.
- verify_data: {{ timeout: {verify_limit} }} # The last moment at which a difference costs nothing.
- switch_over
- verify_offsets
- verify_groups
- verify_data
- verify_configs"
    );
    steps.lines().map(|line| format!("{indent}{line}\n")).collect()
}

/// A wave's list, with an item on each line, or nothing if it has none.
fn block(key: &str, items: impl Iterator<Item = String>) -> String {
    let items: String = items.map(|item| format!("        - {}\n", quoted(&item))).collect();
    if items.is_empty() { items } else { format!("      {key}:\n{items}") }
}

/// Puts the text in quotes, and keeps the letters of any language as they are.
fn readable(text: &str) -> String {
    let is_safe =
        |c: char| c.is_alphanumeric() || (c.is_ascii() && !c.is_control() && !"\"\\".contains(c));
    if text.chars().all(is_safe) { format!("\"{text}\"") } else { quoted(text) }
}

fn waves(proposals: &[Proposal]) -> String {
    if proposals.len() < 2 {
        return "\n# Groups and writers tie all topics together, so there are no waves to propose.\n".into();
    }
    let mut text = "
# To move in several short pauses, put these in place of the steps from the pause on, and add to
# each the steps that stop and start its applications. Topics in one wave share a group, a
# transactional id, a writer's ACL, or a Streams, Connect or Flink application. Join other producers' by hand.
"
    .to_owned();
    let list = |names: &[String]| {
        names.iter().map(|it| quoted(&pattern(it))).collect::<Vec<_>>().join(", ")
    };
    for Proposal { name, topics, groups, .. } in proposals {
        let mut wave =
            format!("#  - wave:\n#      name: {name}\n#      topics: [{}]\n", list(topics));
        if !groups.is_empty() {
            wave += &format!("#      groups: [{}]\n", list(groups));
        }
        wave += "#      steps: [fence_source, wait_for_zero_lag, verify_data, stop_mirror, verify_groups]\n";
        if text.len() + wave.len() > MAX_PROPOSAL_BYTES {
            return text + "# There are more; `migrate init --json` lists all.\n";
        }
        text += &wave;
    }
    text
}
