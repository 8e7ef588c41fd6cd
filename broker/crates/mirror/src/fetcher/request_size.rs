//! How many fetchers a source broker gets, and how much each asks for at once.

use std::time::Duration;

/// What the fetchers of one source broker ask for together while they have little to copy, so that
/// their long polls leave the budget to others.
const IDLE_REQUEST_BYTES: i32 = 1 << 20;
const SMALLEST_REQUEST_BYTES: i32 = 4 << 10;
const NEARBY_REQUEST_BYTES: usize = 4 << 20;
const BYTES_PER_MILLISECOND: usize = 256 << 10;
const BYTES_PER_PARTITION: usize = 4 << 10;
/// With this many fetchers the source, the network and the disk all have work at any moment.
const NEARBY_FETCHERS: i32 = 4;
const ROUND_TRIP_PER_FETCHER: Duration = Duration::from_millis(2);

/// How one broker of a source is fetched from.
#[derive(Debug, Clone, Copy)]
pub(super) struct FetcherPlan {
    pub round_trip: Duration,
    /// The number of fetchers. Each has a connection, with one request under way.
    pub fetchers: i32,
}

impl FetcherPlan {
    /// A connection carries one window in a round trip, so a distant source needs more of them.
    /// Each broker gets at least `least`. Otherwise all together get at most `most`.
    pub fn new(round_trip: Duration, brokers: usize, (least, most): (i32, i32)) -> Self {
        let for_distance = round_trip.div_duration_f64(ROUND_TRIP_PER_FETCHER) as i32;
        let share = most / i32::try_from(brokers.max(1)).unwrap_or(i32::MAX);
        let fetchers = NEARBY_FETCHERS.saturating_add(for_distance).min(share).max(least);
        Self { round_trip, fetchers }
    }
}

/// What a reply held.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct FetchStats {
    pub bytes: usize,
    pub partitions: usize,
    /// The size of the largest batch that came first in its partition.
    pub largest_batch: usize,
}

/// How much to ask a source for at once.
#[derive(Debug)]
pub(super) struct RequestSize {
    plan: FetcherPlan,
    wanted: i32,
    /// What the source's quota seems to let through, up to `limit`.
    ceiling: i32,
    limit: i32,
}

impl RequestSize {
    pub fn new(limit: i32, plan: FetcherPlan) -> Self {
        Self { plan, wanted: IDLE_REQUEST_BYTES / plan.fetchers, ceiling: limit, limit }
    }

    pub fn bytes(&self) -> i32 {
        self.wanted.min(self.ceiling)
    }

    /// Replies are held in memory, so requests grow only as far as it takes to outweigh the round
    /// trip, the list of partitions, and the cut-off batch with which Kafka ends a reply.
    pub fn received(&mut self, FetchStats { bytes, partitions, largest_batch }: FetchStats) {
        let under_way = self.plan.round_trip.as_millis() as usize * BYTES_PER_MILLISECOND;
        let enough = (NEARBY_REQUEST_BYTES + under_way + partitions * BYTES_PER_PARTITION)
            .max(largest_batch * 16);
        let [wanted, bytes] =
            [enough.min(bytes * 4), bytes].map(|it| it.try_into().unwrap_or(i32::MAX));
        self.wanted = wanted.max(IDLE_REQUEST_BYTES / self.plan.fetchers);
        self.ceiling = self.ceiling.saturating_add(bytes / 8).min(self.limit);
    }

    /// An old source refuses a reply that is larger than ten seconds of its quota, every time.
    pub fn refused_by_quota(&mut self) {
        self.ceiling = (self.bytes() / 2).max(SMALLEST_REQUEST_BYTES).min(self.limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_shrink_until_a_quota_lets_them_through_and_grow_when_it_is_lifted() {
        let mut size =
            RequestSize::new(8 << 20, FetcherPlan::new(Duration::from_millis(50), 1, (1, 1)));
        let mut after = |replies, quota| {
            for _ in 0..replies {
                match size.bytes() {
                    asked if asked > quota => size.refused_by_quota(),
                    asked => {
                        size.received(FetchStats { bytes: asked as usize, ..FetchStats::default() })
                    }
                }
            }
            size.bytes()
        };
        assert_eq!(after(2, i32::MAX), 8 << 20);
        assert_eq!(after(7, 100_000), 64 << 10);
        assert_eq!(after(50, i32::MAX), 8 << 20);
    }

    #[test]
    fn a_distant_source_gets_more_fetchers_but_no_more_than_allowed_in_all() {
        let count = |millis, brokers, least| {
            FetcherPlan::new(Duration::from_millis(millis), brokers, (least, 16)).fetchers
        };
        assert_eq!([0, 10, 50].map(|millis| count(millis, 1, 1)), [4, 9, 16]);
        assert_eq!([0, 3, 16, 40].map(|brokers| count(50, brokers, 1)), [16, 5, 1, 1]);
        assert_eq!(count(0, 40, 6), 6);
    }

    #[test]
    fn nearby_requests_stay_small_unless_batches_are_large_or_partitions_many() {
        let after = |bytes, partitions, largest_batch| {
            let mut size = RequestSize::new(8 << 20, FetcherPlan::new(Duration::ZERO, 1, (1, 16)));
            size.received(FetchStats { bytes, partitions, largest_batch });
            size.bytes() >> 10
        };
        assert_eq!(after(0, 3, 0), 256);
        assert_eq!(after(4 << 20, 3, 500), 4108);
        assert_eq!(after(4 << 20, 1000, 500), 8096);
        assert_eq!(after(4 << 20, 3, 1 << 20), 8192);
    }
}
