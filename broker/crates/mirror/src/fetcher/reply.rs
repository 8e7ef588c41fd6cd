//! What one partition's part of a fetch reply means for its log.

use ferry_client::ClientError;
use ferry_env::blocking;
use ferry_wire::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::append::PartitionCopy;
use super::recreation;
use super::state::MirrorFetchState;
use super::validation::{Advance, FetchedPart};
use crate::protocol::failure::Halt;
use crate::source::SourceCluster;
use crate::source::old_format::{convert_old_formats, has_old_format};

/// What the rest of the reply, and the source, say of this part. See [`FetchedPart`].
pub(crate) struct ReplyContext {
    pub first_in_line: bool,
    pub is_gap: bool,
}

pub(crate) async fn advance(
    source: &SourceCluster,
    state: &mut MirrorFetchState,
    data: PartitionData,
    ReplyContext { first_in_line, is_gap }: ReplyContext,
) -> Result<Advance, Halt> {
    let MirrorFetchState { copy, cursor, .. } = state;
    if let Some(end) = Offset(data.diverging_epoch.end_offset).known() {
        return Err(cursor.diverged(LeaderEpoch(data.diverging_epoch.epoch), end));
    }
    copy.synchrony.iter().try_for_each(|synchrony| synchrony.admit(&data))?;
    let mut records = data.records.unwrap_or_default();
    if has_old_format(&records) {
        let count;
        (records, count) = blocking(move || convert_old_formats(&records)).await?;
        copy.count_converted(count);
    }
    let (log_start, high_watermark) = (Offset(data.log_start_offset), Offset(data.high_watermark));
    let has_more = !cursor.unread(high_watermark).is_empty();
    state.is_withheld = records.is_empty() && first_in_line && has_more && !is_gap;
    let reply = FetchedPart { records, log_start, high_watermark, first_in_line, is_gap };
    let mut advance = cursor.advance(&reply);
    if advance.is_unproven && !state.fetch_by_id {
        Box::pin(recreation::check(source, copy, log_start, state.was_missing)).await?;
    }
    state.was_missing &= advance.source_end.is_none() || cursor.is_unchecked();
    // The start cannot pass the high watermark, so an earlier move may have fallen short.
    if cursor.log_start() > copy.leader.reader().offsets().start {
        advance.write.log_start = Some(cursor.log_start());
    }
    if cursor.has_reached(high_watermark) && advance.write.log_start.is_none() {
        state.caught_up_at = advance.source_end;
    }
    Ok(advance)
}

pub(crate) fn checked(
    copy: &PartitionCopy,
    data: Option<PartitionData>,
) -> Result<PartitionData, ClientError> {
    let left_out = || ClientError::refused(&copy.name, ResponseError::UnknownTopicOrPartition);
    let data = data.ok_or_else(left_out)?;
    ClientError::check(&copy.name, data.error_code, None).map(|()| data)
}
