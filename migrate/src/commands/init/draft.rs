//! The text of a new playbook.

use std::time::Duration;

use super::waves::Proposal;
use crate::playbook::DEFAULT_RATE;
use crate::preflight::copy_time;
use crate::report::words::{self, count, quoted};
use crate::site::Topics;

const HOUR: u64 = 3_600;
/// A time-out allows this many times the estimate.
const MARGIN: u64 = 4;
/// With more than this, the file would pass a playbook's size limit.
const MAX_PROPOSAL_BYTES: usize = 200_000;

pub struct Findings {
    pub topics: Topics,
    pub size: Option<u64>,
    /// The destination's.
    pub brokers: usize,
    pub has_authorizer: bool,
    /// The source sets `allow.everyone.if.no.acl.found`, hides its value, and it matters.
    pub hides_default: bool,
    pub gives_quotas: bool,
    pub gives_users: bool,
    pub waves: Vec<Proposal>,
}

impl Findings {
    /// What the operator must look at.
    pub fn doubts(&self) -> impl Iterator<Item = &'static str> {
        let doubts = [
            (
                self.hides_default,
                "the source hides its allow.everyone.if.no.acl.found: if that is true, give `fence_source` `allow_everyone: true`",
            ),
            (
                !self.has_authorizer,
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

pub fn write(head: &str, findings: &Findings) -> String {
    let Findings { topics, size, brokers, .. } = findings;
    // One machine reads both sides to verify, however many brokers there are.
    let limit = |brokers| match size.map(|size| copy_time(size, DEFAULT_RATE, brokers)) {
        Some(time) => format!("{}h", (time.as_secs() * MARGIN).div_ceil(HOUR).clamp(1, 8_000)),
        None => "24h".to_owned(),
    };
    let (copy_limit, verify_limit) = (limit(*brokers), limit(1));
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
    let optional = |is_given, step: &str| match is_given {
        true => format!("  - {step}\n"),
        false => format!("  # - {step} # Needs `zookeeper` under `source`.\n"),
    };
    let identity = optional(findings.gives_users, "copy_users")
        + &optional(findings.gives_quotas, "copy_quotas");
    let about_fence = match (findings.has_authorizer, findings.hides_default) {
        (false, _) => "The source has no authorizer, so this only watches for writes.",
        (true, false) => "Denies writes by ACLs. `migrate rollback` lifts that.",
        (true, true) => {
            "Denies writes by ACLs. It may close topics that have no ACL to readers too. To keep them\n  \
             # open, look up the source's allow.everyone.if.no.acl.found, and give it as `allow_everyone`."
        }
    };
    let (rate, waves) = (DEFAULT_RATE / 1_000_000, waves(&findings.waves));
    format!(
        "\
# Moves {size} in one cutover. Try it with `migrate plan` and `migrate rehearse`.

{head}topics:
  include: [\".*\"{include}]
groups:
  include: [\".*\"]

# Past this, before the promotion, the run lifts its fence and calls the cutover off.
max_pause: 15m

steps:
  - preflight
{identity}
  # The copy. Applications keep running.
  # The throttle is for each destination broker.{estimate}
  - throttle: {rate}MB
  - create_mirror
  - discover_topics
  - wait_for_lag: {{ below: 10000, timeout: {copy_limit} }}
  - verify_data: {{ timeout: {verify_limit} }}
  - verify_configs
  - verify_acls
  - throttle: off
  - confirm: The copy is ready. Begin the cutover?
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
  - verify_acls
  # Once the applications have settled, add this and run again:
  # - verify_retired: {{ quiet_for: 1h }}
{waves}"
    )
}

fn waves(proposals: &[Proposal]) -> String {
    if proposals.len() < 2 {
        return "\n# Groups and writers tie all topics together, so there are no waves to propose.\n".into();
    }
    let mut text = "
# To move in several short pauses, put these in place of the steps from the pause on, and add to
# each the steps that stop and start its applications. Topics in one wave share a group, a writer's
# ACL, or a Streams or Connect application. Only ACLs show producers: join their topics by hand.
"
    .to_owned();
    let list = |names: &[String]| {
        names.iter().map(|it| quoted(&pattern(it))).collect::<Vec<_>>().join(", ")
    };
    for Proposal { name, topics, groups } in proposals {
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

/// Matches just this name.
fn pattern(name: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_ascii_alphanumeric() || "-_".contains(c) => c.to_string(),
        '.' => r"\.".to_owned(),
        _ => format!(r"\x{{{:x}}}", u32::from(c)),
    };
    name.chars().map(escape).collect()
}
