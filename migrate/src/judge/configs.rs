//! Configs: each topic behaves on the destination as it did on the source.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::Configs;
use ferry_metadata::config::topic_definition;
use ferry_mirror::{Patterns, behaviour, carried_overrides};

use super::facts::{ClusterFacts, effective, overrides, value};
use super::fence::{LIMIT, LIMIT_CONFIG};
use super::query::Stage;
use super::{Draft, Kind};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::Overrides;
use crate::words::some_of;

pub(super) const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";
const USUALLY_EXCLUDED: &str = "unclean.leader.election.enable";

pub(super) fn judge(draft: &mut Draft<'_>, source: &ClusterFacts, destination: &ClusterFacts) {
    let excluded = draft.query.playbook.mirror_setting("topic.properties.exclude");
    let excluded = Patterns::parse(excluded.unwrap_or(USUALLY_EXCLUDED)).ok();
    let compared: BTreeSet<_> = draft.account.pairs.keys().map(|it| it.topic.to_string()).collect();
    for topic in &compared {
        let (originals, copies) = match (source.configs.get(topic), destination.configs.get(topic))
        {
            (Some(Ok(originals)), Some(Ok(copies))) => (originals, copies),
            (Some(Err(unseen)), _) | (_, Some(Err(unseen))) => {
                let finding = |why| Finding::of_topic(topic, format!("its configs {why}"));
                draft.unseen(Kind::Config, unseen, finding);
                continue;
            }
            _ => {
                unreachable!("a topic with partitions on both sides has been asked for its configs")
            }
        };
        let replicas = destination.topics.get(topic).and_then(|it| it.as_ref().ok());
        let sides = ConfigPair {
            topic,
            originals: originals.values().collect(),
            copies: copies.values().collect(),
            replicas: replicas.map_or(0, |it| it.replicas),
            excluded: excluded.as_ref(),
            source_brokers: &source.brokers,
        };
        sides.judge(draft);
    }
}

/// One topic's configs, as each of its leaders has them.
struct ConfigPair<'a> {
    topic: &'a str,
    originals: Vec<&'a Configs>,
    copies: Vec<&'a Configs>,
    /// The topic has this many replicas on the destination.
    replicas: usize,
    excluded: Option<&'a Patterns>,
    source_brokers: &'a [Configs],
}

impl ConfigPair<'_> {
    fn judge(&self, draft: &mut Draft<'_>) {
        let (Some(original), Some(copy)) = (self.originals.first(), self.copies.first()) else {
            return;
        };
        let own = overrides(original);
        let theirs = overrides(copy);
        let wanted: Vec<_> =
            self.originals.iter().map(|it| self.wanted(draft, it, &theirs)).collect();
        let found: Vec<_> = self.copies.iter().map(|it| in_effect(it)).collect();
        for (key, value) in own.iter().filter(|(key, _)| is_about_the_topic(key)) {
            let renamed = carried_overrides(&[(key.clone(), value.clone())].into());
            if wanted[0].contains_key(key) || !renamed.is_empty() {
                continue;
            }
            match topic_definition(key).map(|definition| definition.check(value)) {
                Some(Ok(())) => self.compare(draft, key, value, &found),
                Some(Err(_)) => self.leave_out(draft, key, value, "Kafka 4 refuses this value"),
                None => self.leave_out(draft, key, value, "Kafka 4 has no such config"),
            }
        }
        for key in wanted[0].keys().filter(|key| is_about_the_topic(key)) {
            let values: BTreeSet<_> = wanted.iter().filter_map(|it| it.get(key)).collect();
            if values.len() > 1 && self.excluded.is_none_or(|it| it.find(key).is_none()) {
                let what = format!("the source's leaders have {key} at {}", some_of(values));
                draft.open(
                    Kind::Config,
                    Code::LeadersDisagree,
                    Finding::of_topic(self.topic, what).about(key),
                );
                continue;
            }
            self.compare(draft, key, &wanted[0][key], &found);
        }
        draft.account.configs.insert(self.topic.to_owned(), theirs);
    }

    /// What the destination must have in effect, to behave as this leader of the source does.
    fn wanted(&self, draft: &Draft<'_>, original: &Configs, theirs: &Overrides) -> Overrides {
        let mut effective = effective(original);
        let mut own = overrides(original);
        let cutover = draft.query.cutover_of(self.topic);
        let before_fence = cutover.and_then(|it| it.source_fence.limited.get(self.topic));
        if let Some(before) = before_fence.filter(|_| value(original, LIMIT_CONFIG) == Some(LIMIT))
        {
            // The fence hides the limit. If the brokers' own is hidden too, the copy has kept it.
            let of_broker =
                self.source_brokers.first().and_then(|it| value(it, "message.max.bytes"));
            let kept = self.copies.first().and_then(|it| value(it, LIMIT_CONFIG));
            let limit = before.get(LIMIT_CONFIG).map(String::as_str).or(of_broker).or(kept);
            own.remove(LIMIT_CONFIG);
            effective.extend(limit.map(|limit| (LIMIT_CONFIG.to_owned(), limit.to_owned())));
        }
        // An override that only the destination has must still say what the source does.
        let shared =
            theirs.keys().filter_map(|key| Some((key.clone(), effective.get(key)?.clone())));
        let mut wanted = carried_overrides(&shared.chain(own).collect());
        wanted.extend(behaviour(&effective));
        wanted
    }

    fn compare(&self, draft: &mut Draft<'_>, key: &str, wanted: &str, found: &[Overrides]) {
        let stage = draft.stage(self.topic);
        let mut found = found.iter().map(|it| it.get(key).map_or("nothing", String::as_str));
        let Some(found) = found.find(|found| !is_same(wanted, found)) else {
            if stage != Stage::Cut {
                let agreed = draft.account.agreed.configs.entry(self.topic.to_owned()).or_default();
                agreed.insert(key.to_owned(), wanted.to_owned());
            }
            let finding = self.finding(key, format!("{key} is {wanted} on both sides"));
            return draft.moved(Kind::Config, Code::Equal, finding);
        };
        if key == MIN_INSYNC_REPLICAS && stage != Stage::Cut {
            let finding = self.finding(key, format!("{key}={wanted} is applied by the stop"));
            return draft.left_out(Kind::Config, Code::Waiting, finding);
        }
        let is_capped =
            found.parse() == Ok(self.replicas) && wanted.parse().ok() > Some(self.replicas);
        if key == MIN_INSYNC_REPLICAS && is_capped {
            return self.leave_out(draft, key, wanted, "the destination has fewer replicas");
        }
        if key != MIN_INSYNC_REPLICAS && self.excluded.is_some_and(|it| it.find(key).is_some()) {
            let why = "the mirror's `topic.properties.exclude` leaves it out";
            return self.leave_out(draft, key, wanted, why);
        }
        let what = format!("{key} is {wanted} on the source, but {found} on the destination");
        let cutover = draft.query.cutover_of(self.topic).filter(|_| stage == Stage::Cut);
        let at_cut = cutover.and_then(|it| it.agreed.configs.get(self.topic)?.get(key));
        if at_cut.is_some_and(|it| it == wanted) {
            draft.changed_on_destination(
                Kind::Config,
                Code::ConfigDiffers,
                self.finding(key, what),
            );
        } else {
            draft.open(Kind::Config, Code::ConfigDiffers, self.finding(key, what));
        }
    }

    fn leave_out(&self, draft: &mut Draft<'_>, key: &str, value: &str, why: &str) {
        let what = format!("{key}={value} is not on the destination: {why}");
        draft.account.remark(&what, self.topic);
        draft.left_out(Kind::Config, Code::Excluded, self.finding(key, what));
    }

    fn finding(&self, key: &str, what: String) -> Finding {
        Finding::of_topic(self.topic, what).about(format!("{key} of {}", self.topic))
    }
}

pub(super) fn in_effect(configs: &Configs) -> BTreeMap<String, String> {
    let mut all = effective(configs);
    all.extend(behaviour(&all));
    all
}

/// The others are about one cluster's brokers and mirrors.
pub(super) fn is_about_the_topic(key: &str) -> bool {
    !key.starts_with("mirror.") && !key.ends_with(".throttled.replicas")
}

/// Versions spell lists and fractions in their own ways.
pub(super) fn is_same(one: &str, other: &str) -> bool {
    let items =
        |list: &str| BTreeSet::from_iter(list.split(',').map(|it| it.trim().to_lowercase()));
    let fractions = one.parse::<f64>().ok().zip(other.parse::<f64>().ok());
    items(one) == items(other)
        || ((one.contains('.') || other.contains('.')) && fractions.is_some_and(|(a, b)| a == b))
}
