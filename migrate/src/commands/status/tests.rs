use std::path::Path;
use std::time::SystemTime;

use ferry_wire::mirror::{MirrorState, MirroredPartition};
use ferry_wire::{Offset, TopicPartition};

use super::observations::Observations;
use super::trend::{STALLED_AFTER, Trend};
use super::*;
use crate::code;
use crate::judge::Mirror;
use crate::playbook::Playbook;
use crate::report::Health;
use crate::report::page::Tone;

const WAVES: usize = 200;

/// Each wave has a topic of 50 partitions, which are level unless `change` says otherwise.
fn mirror(change: impl Fn(usize, &mut MirroredPartition)) -> Mirror {
    let topic_partitions =
        (0..WAVES).flat_map(|wave| (0..50).map(move |partition| (wave, partition)));
    let partitions = topic_partitions.map(|(wave, partition)| {
        let mut copy = MirroredPartition {
            state: MirrorState::Mirroring,
            source_offset: Offset(100),
            destination_offset: Offset(100),
            ..MirroredPartition::default()
        };
        change(wave, &mut copy);
        (TopicPartition::new(format!("topic-{wave}").as_str(), partition), copy)
    });
    Mirror { partitions: partitions.collect(), ..Mirror::default() }
}

fn snapshot_of(mirror: Mirror, trend: &Trend) -> Snapshot {
    let waves = (0..WAVES)
        .map(|it| format!("wave: {{name: w{it}, topics: [topic-{it}], steps: [stop_mirror]}}"));
    let yaml = format!(
        "name: m\nsource: {{bootstrap: 'a:1'}}\ndestination: {{bootstrap: 'b:1'}}\n\
         steps: [create_mirror, discover_topics, {}]",
        Vec::from_iter(waves).join(", ")
    );
    let folder = tempfile::tempdir().unwrap();
    let playbook = Playbook::parse(
        Path::new("p.yaml"),
        yaml.as_bytes(),
        &|_| None,
        &code::known_to_playbooks(),
    )
    .unwrap();
    let files = FileFollower::new(Job::new(playbook, Some(folder.path().into()))).unwrap().files;
    let mut observations = Observations::default();
    observations.mirror.record(SystemTime::now(), Ok(Some(mirror)));
    Snapshot::new(StatusFacts::new(files, None, Running::default(), observations, trend), trend)
}

#[test]
fn a_small_terminal_shows_the_wave_that_is_in_trouble() {
    let fail = |wave, copy: &mut MirroredPartition| {
        if wave == 177 {
            copy.state = MirrorState::Failed;
        }
    };
    let snapshot = snapshot_of(mirror(fail), &Trend::default());
    let lines = frame::lines(&snapshot, 24, 80);
    assert!(lines.len() < 24 && lines.iter().all(|it| it.chars().count() < 80), "{lines:#?}");
    assert!(lines[1].starts_with("w177") && lines[1].contains("CRITICAL"), "{lines:#?}");
    for expected in ["more waves", "FAILED for 50 partitions in wave w177"] {
        assert!(lines.iter().any(|line| line.contains(expected)), "{expected}: {lines:#?}");
    }
    assert_eq!(snapshot.subject.tone(), Tone::Bad);
    assert_eq!(snapshot.waves.iter().filter(|it| it.health != Health::Ok).count(), 1);
}

#[test]
fn only_a_partition_that_is_behind_and_stands_still_has_stalled() {
    let at = |copied| {
        mirror(move |wave, copy| match wave {
            1 => copy.destination_offset = Offset(10),
            2 => copy.destination_offset = Offset(copied),
            3 => copy.source_offset = Offset(-1),
            _ => {}
        })
    };
    let mut trend = Trend::default();
    let began = SystemTime::now();
    trend.add(began, Some(&at(10)), |_| true);
    trend.add(began + STALLED_AFTER / 2, Some(&at(10)), |_| true);
    assert_eq!(snapshot_of(at(10), &trend).subject.partitions_stalled, Some(0));
    trend.add(began + STALLED_AFTER, Some(&at(11)), |_| true);
    let snapshot = snapshot_of(at(11), &trend);
    let waves = Vec::from_iter(snapshot.waves[..4].iter().map(|it| (it.health, it.lag)));
    let expected = [
        (Health::Ok, Some(0)),
        (Health::Critical, Some(4_500)),
        (Health::Ok, Some(4_450)),
        (Health::Warning, None),
    ];
    assert_eq!((waves, snapshot.subject.lag), (expected.into(), None));
}

#[test]
fn a_snapshot_that_none_has_followed_is_not_served_as_current() {
    let mut snapshot = snapshot_of(mirror(|_, _| {}), &Trend::default());
    assert!(!Pages::live(&snapshot).front("").contains("STALE"));
    snapshot.facts.at -= Duration::from_secs(60);
    assert!(Pages::live(&snapshot).front("").contains("STALE"));
    let metrics = metrics::text(Arc::new(snapshot));
    assert!(
        metrics.contains("migrate_stale{name=\"m\"} 1") && !metrics.contains("lag"),
        "{metrics}"
    );
}
