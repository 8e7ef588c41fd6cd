//! The cases that need a cluster which is hard to bring about.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::SystemTime;

use ferry_client::{ConfigEntry, ConfigSource, Configs, GroupType};
use ferry_wire::mirror::{MirrorState, MirroredPartition};
use ferry_wire::{NodeId, Offset, Timestamp, TopicPartition};

use super::*;
use crate::code;
use crate::journal::{Entry, FinishedStep, History, Outcome, Position, Stop};
use crate::playbook::Playbook;

fn partition() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

fn configs(retention: &str) -> Configs {
    let entry =
        ConfigEntry { value: Some(retention.to_owned()), source: ConfigSource::StaticBroker };
    [("retention.ms".to_owned(), entry)].into()
}

/// It has `orders`, with 100 records, in which `billing` stands at 50.
fn cluster() -> ClusterFacts {
    let end = Offset(100);
    let bounds = Bounds { start: Offset(0), stable: end, end, written: end };
    let positions = [(partition(), Position(Offset(50)))].into_iter().collect();
    ClusterFacts {
        topics: [("orders".to_owned(), Ok(Topic { id: None, partitions: 1, replicas: 1 }))].into(),
        hidden: Ok(BTreeSet::new()),
        bounds: [(partition(), Ok(bounds))].into(),
        first_since_cut: BTreeMap::new(),
        first_records: BTreeMap::new(),
        configs: [("orders".to_owned(), Ok([(NodeId(0), configs("-1"))].into()))].into(),
        groups: Ok([("billing".to_owned(), Ok(Group { positions, ..Group::default() }))].into()),
        acls: Ok(None),
        is_open_to_all: None,
        brokers: Vec::new(),
    }
}

/// The codes that are open at a promotion, once `change` has been made to two equal clusters.
fn open_after(
    change: impl FnOnce(&mut ClusterFacts, &mut Facts, &mut History),
) -> Vec<&'static str> {
    let text = "{name: m, source: {bootstrap: 'a:1'}, destination: {bootstrap: 'b:1'}, \
                steps: [copy_users, stop_mirror]}";
    let playbook = Playbook::parse(
        Path::new("p.yaml"),
        text.as_bytes(),
        &|_| None,
        &code::known_to_playbooks(),
    )
    .unwrap();
    let mut history = History::default();
    let step = "copy_users".to_owned();
    let fingerprint = String::new();
    let done = FinishedStep { step, fingerprint, at_cut: false, outcome: Outcome::default() };
    history.apply(&None, Entry::StepFinished(done), SystemTime::UNIX_EPOCH);

    let copy = MirroredPartition { state: MirrorState::Mirroring, ..MirroredPartition::unknown(0) };
    let mut facts = Facts {
        time: SystemTime::UNIX_EPOCH,
        source: Err(unseen()),
        destination: Ok(cluster()),
        mirror: Mirror { partitions: [(partition(), copy)].into(), ..Mirror::default() },
        only_aborted: BTreeSet::new(),
        replayed: Default::default(),
        users: None,
        quotas: None,
    };
    let mut source = cluster();
    change(&mut source, &mut facts, &mut history);
    facts.source = Ok(source);
    let account = draw(&Query::new(&playbook, &history, Occasion::Promotion), &facts);
    account.open().iter().map(|finding| finding.code.unwrap().name()).collect()
}

fn unseen() -> Unseen {
    Unseen { why: "it is down".to_owned(), is_denied: false, is_passing: true }
}

#[test]
fn whatever_could_not_be_seen_is_open_on_either_side() {
    assert_eq!(open_after(|_, _, _| {}), [""; 0]);
    let blinds: [fn(&mut ClusterFacts); 6] = [
        |it| drop(it.topics.insert("orders".into(), Err(unseen()))),
        |it| drop(it.bounds.insert(partition(), Err(unseen()))),
        |it| drop(it.configs.insert("orders".into(), Err(unseen()))),
        |it| it.groups = Err(unseen()),
        |it| it.groups = Ok([("billing".into(), Err(unseen()))].into()),
        |it| it.acls = Err(unseen()),
    ];
    for blind in blinds {
        assert_eq!(open_after(|source, _, _| blind(source)), ["unseen"]);
        assert_eq!(
            open_after(|_, facts, _| blind(facts.destination.as_mut().unwrap())),
            ["unseen"]
        );
    }
    assert_eq!(open_after(|_, facts, _| facts.destination = Err(unseen())), ["unseen"]);
    assert_eq!(open_after(|_, facts, _| facts.users = Some(Err(unseen()))), ["unseen"]);
    assert_eq!(open_after(|source, _, _| source.hidden = Err(unseen())), ["hidden"]);
}

#[test]
fn configs_are_compared_by_their_meaning_on_every_leader() {
    let led_with = |retentions: &[&str]| {
        let leaders = (0..).map(NodeId).zip(retentions.iter().map(|it| configs(it))).collect();
        open_after(|source, _, _| drop(source.configs.insert("orders".into(), Ok(leaders))))
    };
    assert_eq!(led_with(&["-2", "-1"]), [""; 0]);
    assert_eq!(led_with(&["-1", "1000"]), ["leaders_disagree"]);
    assert_eq!(BTreeSet::from_iter(led_with(&["1000", "1000"])), ["config_differs"].into());
}

#[test]
fn without_ids_a_topic_that_was_made_again_shows_by_its_first_timestamp() {
    let begun_at = |time| {
        open_after(|source, facts, history| {
            let cuts =
                [(partition(), Cut { source: None, copied: Offset(100) })].into_iter().collect();
            history.apply(
                &None,
                Entry::Stopped(Stop { cuts, ..Stop::default() }),
                SystemTime::UNIX_EPOCH,
            );
            let copy = facts.destination.as_mut().unwrap();
            copy.first_records.insert(partition(), (Offset(0), Timestamp(5)));
            source.first_records.insert(partition(), (Offset(0), Timestamp(time)));
        })
    };
    assert_eq!(begun_at(5), [""; 0]);
    assert_eq!(begun_at(4), ["topic_replaced"]);
}

#[test]
fn what_ferry_cannot_carry_is_open() {
    let share = |source: &mut ClusterFacts, _: &mut Facts, _: &mut History| {
        let mut group = Group::default();
        group.description.group_type = GroupType::Share;
        group.description.share_topics.insert("orders".to_owned());
        source.groups.as_mut().unwrap().insert("queue".into(), Ok(group));
    };
    assert_eq!(open_after(share), ["unsupported"]);
    let late = |_: &mut ClusterFacts, facts: &mut Facts, _: &mut History| {
        facts.mirror.partitions.get_mut(&partition()).unwrap().may_miss_tombstones = true;
    };
    assert_eq!(open_after(late), ["tombstone_missed"]);
}

#[test]
fn a_user_is_judged_by_whose_credential_it_is() {
    use Comparison::{Absent, Different, Equal, Present};
    for (on_source, destination, is_ours, is_kept, expected) in [
        (true, Equal, true, false, None),
        (true, Absent, true, false, Some("user_differs")),
        (true, Different, true, false, Some("user_differs")),
        (true, Different, false, true, None),
        (true, Present, false, false, Some("password_unseen")),
        (false, Present, true, false, Some("user_differs")),
        (false, Present, false, false, None),
    ] {
        let open = open_after(|_, facts, history| {
            let copy = Counterpart { version: on_source.then(|| "1".to_owned()), destination };
            facts.users = Some(Ok([("a".to_owned(), copy)].into()));
            history.users.extend(is_ours.then(|| ("a".to_owned(), Some("1".to_owned()))));
            history.kept_users.extend(is_kept.then(|| "a".to_owned()));
        });
        assert_eq!(open, Vec::from_iter(expected), "{on_source} {destination:?} {is_ours}");
    }
}
