//! What `report.json` holds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::Serialize;

use super::ApprovalGiven;
use super::state::{self, State};
use super::status::{RunState, StepState};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{History, Overrides, Running};
use crate::judge::{Account, Item, Kind, Pair, Summary};
use crate::playbook::{Playbook, Side, Step, concerns, covers};
use crate::words;

/// The names and fields here are the JSON format.
#[derive(Serialize)]
pub struct Report<'a> {
    pub format: u32,
    pub name: &'a str,
    /// It is set in a wave's own report.
    pub wave: Option<&'a String>,
    pub owner: Option<&'a String>,
    pub time: String,
    pub result: Ending,
    pub summary: Summary,
    pub findings: &'a [Finding],
    pub account: Vec<&'a Item>,
    pub waves: Vec<WaveRow<'a>>,
    pub approvals: Vec<ApprovalGiven>,
    pub clusters: BTreeMap<Side, ClusterRow<'a>>,
    pub steps: Vec<StepRow<'a>>,
    pub partitions: Vec<PartitionRow<'a>>,
    pub groups: Vec<GroupRow<'a>>,
    pub configs: BTreeMap<&'a String, &'a Overrides>,
    pub acls: Vec<&'a String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished,
    Unfinished,
    RolledBack,
}

#[derive(Serialize)]
pub struct ClusterRow<'a> {
    pub bootstrap: &'a str,
    pub cluster_id: Option<&'a String>,
}

#[derive(Serialize)]
pub struct StepRow<'a> {
    pub number: usize,
    pub step: &'a str,
    pub wave: Option<&'a str>,
    pub state: StepState,
    pub began: Option<String>,
    pub seconds: Option<f64>,
    pub message: Option<&'a str>,
}

#[derive(Serialize)]
pub struct PartitionRow<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub cut: Option<i64>,
    pub copied: Option<i64>,
    pub compared_to: Option<i64>,
    pub equal: u64,
    pub not_compared: u64,
    pub identical: u64,
    /// It is `all`, `sample` or `none`.
    pub witness: &'static str,
    pub witnessed: u64,
    pub digest: Option<String>,
}

#[derive(Serialize)]
pub struct GroupRow<'a> {
    pub group: &'a str,
    pub topic: &'a str,
    pub partition: i32,
    pub source: Option<i64>,
    pub destination: Option<i64>,
}

#[derive(Serialize)]
pub struct WaveRow<'a> {
    pub name: &'a str,
    pub owner: Option<&'a String>,
    pub state: RunState,
    pub message: String,
    /// What its own latest account proved, and when.
    pub proven: &'a [String],
    pub accounted_at: Option<String>,
}

/// What a command has to say, of one wave or of all.
pub struct Statement<'a> {
    pub wave: Option<&'a String>,
    pub account: Option<&'a Account>,
    pub result: Ending,
    pub summary: Summary,
    pub findings: &'a [Finding],
}

impl<'a> Report<'a> {
    pub fn new(playbook: &'a Playbook, history: &'a History, statement: Statement<'a>) -> Self {
        let Statement { wave, account, result, summary, findings } = statement;

        let sides = [(Side::Source, &playbook.source), (Side::Destination, &playbook.destination)];
        let clusters = sides.map(|(side, it)| {
            (
                side,
                ClusterRow { bootstrap: &it.bootstrap, cluster_id: history.cluster_ids.get(&side) },
            )
        });
        // What is in no wave is part of each wave's story.
        let is_ours = |of: &Option<String>| concerns(wave, of.as_ref());
        let settled = history.settle(playbook);
        let back = wave.map(|wave| history.topics_of(&Some(wave.clone()))).unwrap_or_default();
        let has_topic = |topic: &str| {
            back.contains(topic) || covers(wave, settled.wave_of(topic).map(|it| &it.name))
        };

        let mut items = Vec::from_iter(account.iter().flat_map(|account| &account.items));
        items.retain(|item| is_ours(&item.wave));
        items.sort_by_key(|item| (item.status, item.kind));
        let is_shared =
            |item: &&&Item| item.kind == Kind::Acl && item.finding.code == Some(Code::Equal);
        let acls = match account {
            Some(_) => items.iter().filter(is_shared).flat_map(|it| &it.finding.subject).collect(),
            None => history.acls.iter().filter(|_| wave.is_none()).collect(),
        };
        let steps = playbook.steps.iter().filter(|step| is_ours(&step.wave));
        let approvals = history.approvals.iter().filter(|it| is_ours(&it.wave));
        Self {
            format: 1,
            name: &playbook.name,
            wave,
            owner: wave.and_then(|wave| playbook.wave_named(wave)?.owner.as_ref()),
            time: words::time(SystemTime::now()),
            result,
            summary,
            findings,
            account: items,
            waves: if wave.is_none() { waves(playbook, history) } else { Vec::new() },
            approvals: approvals.map(ApprovalGiven::from).collect(),
            clusters: clusters.into(),
            steps: steps.map(|it| step(it, history)).collect(),
            partitions: partitions(history, account, has_topic),
            groups: groups(history).into_iter().filter(|row| has_topic(row.topic)).collect(),
            configs: history.configs.iter().filter(|(topic, _)| has_topic(topic)).collect(),
            acls,
        }
    }
}

/// A report outlives its writer, so it calls nothing running.
fn step<'a>(step: &'a Step, history: &'a History) -> StepRow<'a> {
    let done = history.done(step);
    let (state, message) = state::of_step(step, history, &Running::default());
    StepRow {
        number: step.number,
        step: step.name,
        wave: step.wave.as_deref(),
        state,
        began: done.map(|it| words::time(it.began)),
        seconds: done
            .map(|it| words::seconds(it.ended.duration_since(it.began).unwrap_or_default())),
        message,
    }
}

fn waves<'a>(playbook: &'a Playbook, history: &'a History) -> Vec<WaveRow<'a>> {
    let rows = playbook.waves.iter().map(|wave| {
        let State { state, phrase, .. } =
            State::of_wave(wave, playbook, history, &Running::default());
        let account = history.part(Some(&wave.name)).account.as_ref().filter(|it| it.is_closed);
        let has_ended =
            matches!(state, RunState::Finished | RunState::RolledBack | RunState::NotStarted);
        WaveRow {
            name: &wave.name,
            owner: wave.owner.as_ref(),
            state,
            message: if has_ended { phrase } else { "has begun, and has not finished".to_owned() },
            proven: account.map_or(&[], |it| &it.proven),
            accounted_at: account.map(|it| words::time(it.time)),
        }
    });
    rows.collect()
}

fn partitions<'a>(
    history: &'a History,
    account: Option<&'a Account>,
    has_topic: impl Fn(&str) -> bool,
) -> Vec<PartitionRow<'a>> {
    let pairs: BTreeMap<_, _> = account.iter().flat_map(|account| &account.pairs).collect();
    let cuts: BTreeMap<_, _> = history.stops().flat_map(|stop| stop.cuts.iter()).collect();
    let topic_partitions: BTreeSet<_> =
        cuts.keys().chain(pairs.keys()).copied().chain(history.compared.keys()).collect();
    let rows = topic_partitions
        .into_iter()
        .filter(|topic_partition| has_topic(&topic_partition.topic))
        .map(|topic_partition| {
            let cut = cuts.get(topic_partition);
            let compared = history.compared.get(topic_partition);
            let unread = match (pairs.get(topic_partition), cut) {
                (Some(pair), _) => pair.unread(compared),
                (None, Some(cut)) => Pair::unread_up_to(
                    cut.source.map(|it| it.start).unwrap_or_default(),
                    cut.offset(),
                    compared,
                ),
                (None, None) => 0,
            };
            PartitionRow {
                topic: &topic_partition.topic,
                partition: topic_partition.partition,
                cut: cut.filter(|cut| cut.source.is_some()).map(|cut| cut.offset().0),
                copied: cut.map(|cut| cut.copied.0),
                compared_to: compared.map(|it| it.next.0),
                equal: compared.map_or(0, |it| it.equal),
                not_compared: unread + compared.map_or(0, |it| it.compacted + it.expired),
                identical: compared.map_or(0, |it| it.identical),
                witness: match compared.filter(|it| it.witnessed() > 0) {
                    Some(it) if it.is_deep() => "all",
                    Some(_) => "sample",
                    None => "none",
                },
                witnessed: compared.map_or(0, |it| it.witnessed()),
                digest: compared.filter(|it| it.equal > 0).map(|it| format!("{:016x}", it.digest)),
            }
        });
    rows.collect()
}

fn groups(history: &History) -> Vec<GroupRow<'_>> {
    let mut both = BTreeMap::<_, [Option<i64>; 2]>::new();
    for stop in history.stops() {
        let sides = [stop.source_positions.as_ref(), Some(&stop.destination_positions)];
        for (side, positions) in sides.into_iter().enumerate() {
            for (group, offsets) in positions.into_iter().flatten() {
                for (topic_partition, position) in offsets.iter() {
                    both.entry((group, topic_partition)).or_default()[side] = Some(position.0.0);
                }
            }
        }
    }
    let rows = both.into_iter().map(|((group, topic_partition), [source, destination])| GroupRow {
        group,
        topic: &topic_partition.topic,
        partition: topic_partition.partition,
        source,
        destination,
    });
    rows.collect()
}
