use ferry_wire::mirror::MirrorSetting;
use uuid::Uuid;

use super::super::tests::{cluster, decide, topic};
use super::*;
use crate::{ClusterImage, ConfigChange};

const ID: TopicId = TopicId(Uuid::from_u128(500));

fn mirror(bootstrap: &str) -> Mirror {
    let setting = MirrorSetting { key: "bootstrap.servers".into(), value: bootstrap.into() };
    Mirror { name: "m".into(), settings: vec![setting], ..Mirror::default() }
}

fn source(partitions: i32, configs: &[(&str, &str)]) -> SourceTopic {
    let configs = configs.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect();
    let min_insync_replicas = Some(2);
    SourceTopic { name: "t".into(), id: TopicId::NONE, partitions, configs, min_insync_replicas }
}

fn mirroring(source: &SourceTopic) -> ClusterImage {
    let mut image = cluster();
    decide(&mut image, |c| c.create_mirror(mirror("a:1"))).unwrap();
    decide(&mut image, |c| c.start_mirror_topic("m", source, ID, 1, Timestamp(1))).unwrap();
    image
}

fn release(image: &mut ClusterImage, partition: i32) {
    let run = image.topic("t").unwrap().mirror.as_ref().unwrap().run;
    let cut = MirrorCut { partition, offset: Offset(7), ..MirrorCut::default() };
    decide(image, |c| c.release_mirror_partitions(ID, run, &[partition], &[cut]));
}

fn write_error(image: &ClusterImage, partition: i32) -> Option<ResponseError> {
    let topic_mirror = image.topic("t").unwrap().mirror.as_ref()?;
    topic_mirror.check_writable("t", partition).err().map(|error| error.kind)
}

#[test]
fn only_an_identical_create_may_be_repeated() {
    let mut image = mirroring(&source(1, &[]));
    assert_eq!(decide(&mut image, |c| c.create_mirror(mirror("a:1"))), Ok(false));
    let refusal = decide(&mut image, |c| c.create_mirror(mirror("b:1"))).unwrap_err();
    assert_eq!(refusal.kind, ResponseError::DuplicateResource);
}

#[test]
fn a_topic_is_locked_until_each_partition_is_released() {
    let mut image = mirroring(&source(2, &[]));
    let assert_locked = |image: &mut ClusterImage| {
        let refusals = decide(image, |c| {
            [c.delete_topic(ID).map(drop), c.create_partitions(ID, 9, None), c.delete_mirror("m")]
        });
        for refusal in refusals {
            assert_eq!(refusal.unwrap_err().kind, ResponseError::PolicyViolation);
        }
    };
    assert_locked(&mut image);
    assert_eq!(write_error(&image, 0), Some(ResponseError::PolicyViolation));

    decide(&mut image, |c| c.set_desired_state("m", "t", DesiredState::Stopped)).unwrap();
    release(&mut image, 1);
    assert!(write_error(&image, 0).unwrap().is_retriable());
    assert_eq!(write_error(&image, 1), None);
    assert_locked(&mut image);

    release(&mut image, 0);
    assert_eq!(image.topic("t").unwrap().configs["min.insync.replicas"], "1");
    decide(&mut image, |c| c.delete_mirror("m")).unwrap();
    assert_eq!(image.topic("t").unwrap().mirror, None);
}

#[test]
fn configs_follow_the_source_and_spare_local_ones() {
    let mut image = mirroring(&source(1, &[("retention.ms", "5"), ("segment.ms", "7")]));
    let local = [("flush.ms".to_owned(), ConfigChange::Set("9".into()))];
    decide(&mut image, |c| c.alter_configs(&Resource::Topic("t".into()), local)).unwrap();
    let changed = source(3, &[("retention.ms", "6")]);
    decide(&mut image, |c| c.follow_source_topic("m", &changed)).unwrap();
    let topic = image.topic("t").unwrap();
    assert_eq!(topic.configs, source(0, &[("flush.ms", "9"), ("retention.ms", "6")]).configs);
    assert_eq!(topic.partitions.len(), 3);

    let before = image.end_offset();
    decide(&mut image, |c| c.follow_source_topic("m", &changed)).unwrap();
    assert_eq!(image.end_offset(), before, "an unchanged source writes no record");
}

#[test]
fn nothing_follows_a_stop_or_a_replaced_topic() {
    let with_id = |id, n| SourceTopic { id: TopicId(Uuid::from_u128(id)), ..source(n, &[]) };
    let mut image = mirroring(&source(1, &[]));
    decide(&mut image, |c| c.follow_source_topic("m", &with_id(7, 1))).unwrap();
    decide(&mut image, |c| c.follow_source_topic("m", &with_id(8, 2))).unwrap();
    decide(&mut image, |c| c.set_desired_state("m", "t", DesiredState::Stopped)).unwrap();
    decide(&mut image, |c| c.follow_source_topic("m", &with_id(7, 3))).unwrap();
    let topic = image.topic("t").unwrap();
    assert_eq!((topic.id, topic.partitions.len()), (ID, 1));
    assert_eq!(topic.mirror.as_ref().unwrap().source_topic_id, with_id(7, 1).id);
    let restart = decide(&mut image, |c| c.set_desired_state("m", "t", DesiredState::Mirroring));
    assert!(restart.unwrap_err().message.contains("still stopping"));
}

#[test]
fn a_restart_is_a_new_run_that_knows_the_last_cut() {
    let mut image = mirroring(&source(1, &[]));
    let pin = |mirror: &mut Mirror| Ok(mirror.source_cluster_id.replace("a".into()));
    decide(&mut image, |c| c.change_mirror("m", pin)).unwrap();
    decide(&mut image, |c| c.set_desired_state("m", "t", DesiredState::Stopped)).unwrap();
    release(&mut image, 0);
    let before = image.topic("t").unwrap().mirror.clone().unwrap();
    let grown = source(2, &[]);
    assert_eq!(decide(&mut image, |c| c.takeover("m", &grown)), Ok(Takeover::Reuse));
    assert_eq!(decide(&mut image, |c| c.takeover("other", &grown)), Ok(Takeover::Replace));

    decide(&mut image, |c| c.restart_mirror_topic("m", &grown, false, Timestamp(2))).unwrap();
    let after = image.topic("t").unwrap().mirror.clone().unwrap();
    assert!(after.run > before.run && after.holds(0));
    assert_eq!((after.partition_count, after.cuts[0].offset), (2, Offset(7)));
}

#[test]
fn an_existing_topic_is_never_taken_over_unasked() {
    let mut image = cluster();
    decide(&mut image, |c| c.create_mirror(mirror("a:1"))).unwrap();
    decide(&mut image, |c| c.create_topic(&topic("t", 9, 1))).unwrap();
    let start =
        decide(&mut image, |c| c.start_mirror_topic("m", &source(1, &[]), ID, 1, Timestamp(1)));
    assert_eq!(start.unwrap_err().kind, ResponseError::TopicAlreadyExists);
}
