//! Settles the end of a log that may have lost its newest records.

use ferry_log::{Log, LogError};
use ferry_metadata::Topic;
use ferry_wire::mirror::DesiredState;

/// Makes do with the log as it is, since no replica has more.
pub(crate) fn settle_end(log: &mut Log, topic: &Topic, index: i32) -> Result<(), LogError> {
    let topic_mirror = topic.mirror.as_ref().filter(|_| topic.is_mirrored(index));
    if topic_mirror.is_some_and(|topic_mirror| topic_mirror.desired != DesiredState::Stopped) {
        return log.trust_end();
    }
    let (dir, end) = (log.dir().display(), log.offsets().end);
    tracing::warn!("no replica has more than the log in {dir}, which goes on from offset {end}");
    log.close_off_end()
}
