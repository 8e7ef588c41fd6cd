//! A copy that is damaged is repaired from its source.

use super::*;
use crate::cluster::damage::flip;

#[tokio::test]
async fn the_only_copy_gets_what_it_has_lost_from_the_source() {
    let scrub_at_once = [("log.initial.task.delay.ms", "0"), ("log.scrubber.interval.ms", "50")];
    let source = TestNode::start().await;
    let copy = TestNode::with(&[&BRISK[..], &scrub_at_once].concat()).await;
    source.create_topic("t", 1, &[]).await;
    for value in ["a", "b", "c"] {
        source.write("t", 0, &[value]).await;
    }
    copy.mirror(&source.address, "t", &[]).await;
    copy.copied_up_to("t", 3).await;
    let (folder, whole) = (copy.data.path().join("t-0"), source.log("t", 0, 3).await);
    // The middle batch, and then the last.
    for (segment, position) in [(0, 140), (2, 70)] {
        let segment = folder.join(format!("{segment:020}.log"));
        flip(&segment, position);
        let is_set_aside = async || segment.with_extension("log.0.damaged").exists().then_some(());
        eventually("the damage is found", is_set_aside).await;
        copy.copied_up_to("t", 3).await;
        assert_eq!(copy.log("t", 0, 3).await, whole);
    }
}
