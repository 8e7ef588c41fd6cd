//! Fetches several ranges of one partition at once, since a connection carries only one window in a
//! round trip.
//!
//! A fetch names an offset and a size, so where one range ends can only be guessed. Each range
//! therefore begins a little early, and is joined on at a batch that both have, byte for byte. That
//! shows both to be the same log, with nothing between them. The cursor sees one long reply.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ferry_client::Connection;
use ferry_env::thread::DedicatedThread;
use ferry_wire::batch::{Batch, batches};
use ferry_wire::{LeaderEpoch, Offset};
use futures::future::join_all;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::source::SourceCluster;

const SHORTEST_ROUND_TRIP: Duration = Duration::from_millis(4);
/// A connection that carries this much in a round trip needs no help.
const WIDE_WINDOW: f64 = (768 << 10) as f64;
const MAX_RANGES: usize = 8;
const SMALLEST_RANGE: usize = 256 << 10;
/// With fewer, the batches that two ranges share would be too large a part of them.
const BATCHES_PER_RANGE: usize = 16;
/// The share of a range that allows for records of uneven size. It doubles after a wrong guess.
const MARGINS: [f64; 2] = [0.02, 0.4];
/// After a refusal, or guesses that keep failing, the fetcher does without for this long.
const REST_TIME: Duration = Duration::from_secs(30);
/// Connections that have not been needed for this long are left to other fetchers.
const IDLE_TIME: Duration = Duration::from_secs(5);

/// What a partition's last reply says of the next.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Backlog {
    bytes_per_offset: f64,
    largest_batch: usize,
    /// How many offsets follow that reply.
    offsets: i64,
}

impl Backlog {
    fn after(records: &[u8], high_watermark: Offset) -> Option<Self> {
        let mut whole = batches(records).map_while(Result::ok).peekable();
        let first = whole.peek()?.base_offset();
        let (mut bytes, mut largest_batch, mut next) = (0, 0, first);
        for batch in whole {
            bytes += batch.size();
            largest_batch = largest_batch.max(batch.size());
            next = batch.next_offset();
        }
        let bytes_per_offset = bytes as f64 / (next - first).max(1) as f64;
        Some(Self { bytes_per_offset, largest_batch, offsets: high_watermark - next })
    }
}

/// How one request's room is divided. The fetcher's own request is for the first range.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Split {
    ranges: usize,
    bytes_each: usize,
    /// The offsets from the start of one range to that of the next.
    stride: i64,
}

impl Split {
    fn of(backlog: Backlog, room: usize, most: usize, margin: f64) -> Option<Self> {
        let bytes = room.min((backlog.offsets as f64 * backlog.bytes_per_offset) as usize);
        let smallest = SMALLEST_RANGE.max(backlog.largest_batch * BATCHES_PER_RANGE);
        let ranges = most.min(bytes / smallest);
        let bytes_each = bytes / ranges.max(1);
        // A reply begins at the start of a batch, and its last batch may be cut off.
        let useful = bytes_each as f64 * (1.0 - margin) - 2.0 * backlog.largest_batch as f64;
        let stride = (useful / backlog.bytes_per_offset) as i64;
        (ranges > 1 && stride > 0).then_some(Self { ranges, bytes_each, stride })
    }
}

/// One further connection to the fetcher's broker.
struct Helper {
    connection: Option<Connection>,
    _permit: OwnedSemaphorePermit,
}

/// One fetcher's further connections, and what it has learnt of its link.
pub(super) struct Ranges {
    round_trip: Duration,
    helpers: Vec<Helper>,
    /// It counts this fetcher among those that share the broker's further connections.
    share: Option<Arc<()>>,
    is_narrow: bool,
    /// How long the last full reply took.
    reply_time: Duration,
    margin: f64,
    rests_until: Instant,
    used_at: Instant,
}

impl Ranges {
    pub fn new(round_trip: Duration) -> Self {
        let now = Instant::now();
        Self {
            round_trip,
            helpers: Vec::new(),
            share: None,
            is_narrow: false,
            reply_time: Duration::ZERO,
            margin: MARGINS[0],
            rests_until: now,
            used_at: now,
        }
    }

    pub fn backlog_after(&self, data: &PartitionData) -> Option<Backlog> {
        let records = data.records.as_deref().filter(|_| self.round_trip >= SHORTEST_ROUND_TRIP)?;
        Backlog::after(records, Offset(data.high_watermark))
    }

    /// If the first partition of `request` has this backlog, and that is worth it, makes `request`
    /// one for its first range, and returns those for the others.
    pub fn split(
        &mut self,
        source: &SourceCluster,
        request: &mut FetchRequest,
        backlog: Option<Backlog>,
    ) -> Vec<FetchRequest> {
        let now = Instant::now();
        let room = usize::try_from(request.max_bytes).unwrap_or(0);
        let backlog = backlog.filter(|_| self.is_narrow && now >= self.rests_until);
        let margin = self.margin;
        let split = |most| Split::of(backlog?, room, most, margin);
        let largest = usize::try_from(source.config.fetch.partition_max_bytes).unwrap_or(0);
        let split = split(MAX_RANGES).and_then(|_| split(1 + self.hire(source)));
        let split = split.filter(|it| it.bytes_each <= largest);
        let Some(split) = split.filter(|_| !request.topics.is_empty()) else {
            if now > self.used_at + IDLE_TIME {
                self.close();
            }
            return Vec::new();
        };
        self.used_at = now;
        request.max_bytes = split.bytes_each as i32;
        let mut topic = request.topics[0].clone();
        topic.partitions.truncate(1);
        let first = &mut request.topics[0].partitions[0];
        first.partition_max_bytes = first.partition_max_bytes.min(request.max_bytes);
        let further = (1..split.ranges).map(|_| {
            let partition = &mut topic.partitions[0];
            partition.fetch_offset += split.stride;
            partition.last_fetched_epoch = LeaderEpoch::NONE.0;
            (FetchRequest::default().with_topics(vec![topic.clone()]))
                .with_max_bytes(request.max_bytes)
                .with_max_wait_ms(request.max_wait_ms)
                .with_min_bytes(1)
                .with_rack_id(request.rack_id.clone())
        });
        further.collect()
    }

    /// Takes this fetcher's share of the further connections, and returns how many it has.
    fn hire(&mut self, source: &SourceCluster) -> usize {
        let limits = &source.limits;
        let share = self.share.get_or_insert_with(|| limits.range_sharers.clone());
        let wanted = limits.max_range_connections.div_ceil(Arc::strong_count(share) - 1);
        let wanted = wanted.min(MAX_RANGES - 1);
        self.helpers.truncate(wanted);
        while self.helpers.len() < wanted
            && let Ok(permit) = limits.range_connections.clone().try_acquire_owned()
        {
            self.helpers.push(Helper { connection: None, _permit: permit });
        }
        self.helpers.len()
    }

    pub fn close(&mut self) {
        self.helpers.clear();
        self.share = None;
    }

    /// Returns the records of each range, or `None` for one that was refused or came too late.
    /// The fetcher's own request shows whether anything is wrong with the source.
    pub async fn fetch(
        &mut self,
        (source, thread, address): (&SourceCluster, &DedicatedThread, &str),
        requests: &[FetchRequest],
        version: i16,
    ) -> Vec<Option<Bytes>> {
        let patience = self.reply_time * 3 + self.round_trip * 20 + Duration::from_secs(1);
        let fetch = async |(helper, request): (&mut Helper, &FetchRequest)| {
            let connection = match helper.connection.take() {
                Some(connection) => connection,
                None => source.connect_to_fetch(thread, address).await.ok()?.ok()?,
            };
            let response = connection.send_at(request, version).await.ok()?;
            helper.connection = Some(connection);
            let data = response.responses.into_iter().flat_map(|it| it.partitions).next()?;
            data.records.filter(|_| data.error_code == 0 && response.throttle_time_ms == 0)
        };
        let mut fetches = Vec::new();
        for each in self.helpers.iter_mut().zip(requests) {
            fetches.push(timeout(patience, fetch(each)));
        }
        join_all(fetches).await.into_iter().map(|records| records.ok().flatten()).collect()
    }

    /// Adds the further ranges to the first partition of `response`, which took `time` to come.
    pub fn join(
        &mut self,
        (request, response): (&FetchRequest, &mut FetchResponse),
        time: Duration,
        further: Vec<Option<Bytes>>,
    ) {
        let all = response.responses.iter().flat_map(|topic| &topic.partitions);
        let bytes: usize = all.filter_map(|data| data.records.as_ref()).map(Bytes::len).sum();
        if bytes >= SMALLEST_RANGE && self.round_trip >= SHORTEST_ROUND_TRIP {
            // The first window takes a round trip on any link.
            let round_trips = time.div_duration_f64(self.round_trip) - 1.0;
            self.is_narrow = round_trips * WIDE_WINDOW > bytes as f64;
            self.reply_time = time;
        }
        if further.is_empty() {
            return;
        }
        let was_refused = further.contains(&None) || response.throttle_time_ms > 0;
        let mut is_whole = false;
        if let Some(records) = first_records(request, response) {
            (*records, is_whole) = joined(records, further.into_iter().map_while(|it| it));
        }
        let [least, most] = MARGINS;
        if was_refused || (!is_whole && self.margin >= most) {
            self.rests_until = Instant::now() + REST_TIME;
            self.close();
        }
        self.margin = (self.margin * if is_whole { 0.95 } else { 2.0 }).clamp(least, most);
    }
}

fn first_records<'a>(
    request: &FetchRequest,
    response: &'a mut FetchResponse,
) -> Option<&'a mut Bytes> {
    let asked = request.topics.first()?;
    let index = asked.partitions.first()?.partition;
    let topics = response.responses.iter_mut();
    let same = topics.filter(|it| (&it.topic, it.topic_id) == (&asked.topic, asked.topic_id));
    same.flat_map(|it| &mut it.partitions).find(|it| it.partition_index == index)?.records.as_mut()
}

/// Returns `first` with each range that continues it, and whether all did.
fn joined(first: &Bytes, further: impl Iterator<Item = Bytes>) -> (Bytes, bool) {
    let Some((size, mut last)) = whole_batches(first) else { return (first.clone(), false) };
    let mut pieces = vec![first.slice(..size)];
    let mut is_whole = true;
    for range in further {
        let ours = Batch::parse(&last).expect("it was parsed when it was taken");
        let mut shared = 0;
        let mut theirs = batches(&range).map_while(Result::ok).inspect(|it| shared += it.size());
        match theirs.find(|it| it.base_offset() >= ours.base_offset()) {
            // The ranges before it have gone further than was guessed.
            None => continue,
            Some(theirs) if theirs.bytes() == ours.bytes() => {}
            Some(_) => {
                is_whole = false;
                break;
            }
        }
        let rest = range.slice(shared..);
        if let Some((size, new_last)) = whole_batches(&rest) {
            pieces.push(rest.slice(..size));
            last = new_last;
        }
    }
    if pieces.len() == 1 {
        return (first.clone(), is_whole);
    }
    let mut all = BytesMut::with_capacity(pieces.iter().map(Bytes::len).sum());
    pieces.into_iter().for_each(|piece| all.extend_from_slice(&piece));
    (all.freeze(), is_whole)
}

/// The size of the whole batches at the front of `records`, and the last of them.
fn whole_batches(records: &Bytes) -> Option<(usize, Bytes)> {
    let sizes = batches(records).map_while(Result::ok).map(|batch| batch.size());
    let (size, last) = sizes.fold((0, 0), |(sum, _), size| (sum + size, size));
    (size > 0).then(|| (size, records.slice(size - last..size)))
}

#[cfg(test)]
mod tests {
    use ferry_wire::Timestamp;
    use ferry_wire::batch::BatchBuilder;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn log(sizes: &[usize], filling: u8) -> Vec<Vec<u8>> {
        let batch = |(offset, size): (i64, &usize)| {
            let mut batch = BatchBuilder::new(Timestamp(0)).base_offset(Offset(offset));
            batch.push(None, Some(&vec![filling; *size])).finish()
        };
        (0..).zip(sizes).map(batch).collect()
    }

    fn fetch(log: &[Vec<u8>], offset: usize, max_bytes: usize) -> Bytes {
        let mut records = log[offset.min(log.len())..].concat();
        records.truncate(max_bytes);
        records.into()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_the_guesses_the_result_is_a_stretch_of_the_log(
            sizes in prop::collection::vec(1..300_usize, 1..60),
            guesses in prop::collection::vec((0..60_usize, 0..3000_usize, any::<bool>()), 0..6),
            size in 0..3000_usize,
        ) {
            let logs = [log(&sizes, 1), log(&sizes, 2)];
            let first = fetch(&logs[0], 0, size);
            let further = guesses.iter().map(|(offset, size, is_other)| {
                fetch(&logs[usize::from(*is_other)], *offset, *size)
            });
            let (all, _) = joined(&first, further);
            prop_assert!(logs[0].concat().starts_with(&all) && all.len() >= first.len());
        }
    }

    #[test]
    fn ranges_are_joined_only_where_they_share_a_batch() {
        let log = log(&[100; 30], 1);
        let size = log[0].len() * 10 + 20;
        let join = |offsets: &[usize]| {
            let further = offsets.iter().map(|offset| fetch(&log, *offset, size));
            let (all, is_whole) = joined(&fetch(&log, 0, size), further);
            (all.len() / log[0].len(), is_whole)
        };
        assert_eq!(join(&[9, 18]), (28, true));
        assert_eq!(join(&[0, 5, 14]), (24, true));
        assert_eq!(join(&[9, 19]), (19, false));
        assert_eq!(join(&[10, 9]), (10, false));
    }

    #[test]
    fn the_ranges_of_an_even_log_meet_and_waste_little() {
        let log = log(&[4000; 1200], 1);
        let backlog = Backlog::after(&fetch(&log, 0, 100_000), Offset(1200)).unwrap();
        let Split { ranges, bytes_each, stride } =
            Split::of(backlog, 4 << 20, MAX_RANGES, MARGINS[0]).unwrap();
        let range = |number: usize| fetch(&log, number * stride as usize, bytes_each);
        let (all, is_whole) = joined(&range(0), (1..ranges).map(range));
        assert!(ranges == MAX_RANGES && is_whole && all.len() > (4 << 20) / 100 * 95);
        assert_eq!(Split::of(Backlog { offsets: 100, ..backlog }, 4 << 20, 8, 0.0), None);
        assert_eq!(Split::of(Backlog { largest_batch: 1 << 20, ..backlog }, 8 << 20, 8, 0.0), None);
    }
}
