//! The partitions that wait for a fetch, by their leaders, and how much to fetch at once.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use super::fetch::Exchange;
use super::task::{Read, Task};

/// A connection carries one window in a round trip, so a distant cluster needs many.
const MAX_EXCHANGES: usize = 16;
/// So few go first, until the size of the batches is known.
const FIRST_EXCHANGES: usize = 4;
/// Each side's replies take no more than this together, unless one batch is larger.
const MEMORY_PER_SIDE: usize = 32 << 20;
/// Kafka 2.1 never sends a reply that is larger than a window of its quota, and answers the attempt
/// with a pause in proportion. So requests start small.
const FIRST_SIZE: usize = 128 << 10;
const SMALLEST_SIZE: usize = 4 << 10;
const LARGEST_SIZE: usize = 8 << 20;
const MAX_PARTITIONS: usize = 500;

/// Two leaders, and whether only committed records are asked for.
type Route = ([String; 2], bool);

pub struct Queue {
    waiting: BTreeMap<Route, VecDeque<(Task, Read)>>,
    /// The routes take turns.
    last: Option<Route>,
    size: usize,
    largest_batch: usize,
    under_way: usize,
    completed: usize,
    /// The memory that the exchanges under way may take on each side.
    reserved: usize,
}

/// The room of one exchange.
pub struct Ticket {
    size: usize,
    reserved: usize,
}

impl Ticket {
    /// Whether a smaller request would have brought no less.
    pub fn is_least(&self, largest_batch: usize) -> bool {
        self.size <= largest_batch.max(SMALLEST_SIZE)
    }
}

impl Queue {
    pub fn new() -> Self {
        Self {
            waiting: BTreeMap::new(),
            last: None,
            size: FIRST_SIZE,
            largest_batch: 0,
            under_way: 0,
            completed: 0,
            reserved: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The task goes first on its route, so that few partitions are unfinished at any time.
    pub fn push(&mut self, leaders: [String; 2], task: Task, read: Read) {
        self.waiting.entry((leaders, read.is_committed)).or_default().push_front((task, read));
    }

    /// Returns `None` if nothing waits, or there is no room.
    pub fn take(&mut self) -> Option<(Exchange, Ticket)> {
        let tasks: usize = self.waiting.values().map(VecDeque::len).sum();
        let share = MEMORY_PER_SIDE / (self.under_way + tasks).clamp(1, MAX_EXCHANGES);
        let size = self.size.min(share);
        let reserved = size.max(self.largest_batch);
        let has_room = self.under_way < MAX_EXCHANGES.min(FIRST_EXCHANGES + self.completed)
            && self.reserved + reserved <= MEMORY_PER_SIDE;
        if !has_room && self.under_way > 0 {
            return None;
        }
        let after = self.last.clone().map_or(Unbounded, Excluded);
        let mut routes = self.waiting.range((after, Unbounded)).chain(&self.waiting);
        let route = routes.next()?.0.clone();
        let mut waiting = self.waiting.remove(&route)?;
        let (mut tasks, mut expected) = (Vec::new(), 0_u64);
        while tasks.len() < MAX_PARTITIONS
            && expected < size as u64
            && let Some((task, read)) = waiting.pop_front()
        {
            expected = expected.saturating_add(task.bytes_in(task.limit(read) - read.from));
            tasks.push((task, read));
        }
        if !waiting.is_empty() {
            self.waiting.insert(route.clone(), waiting);
        }
        self.last = Some(route.clone());
        self.under_way += 1;
        self.reserved += reserved;
        Some((Exchange { leaders: route.0, tasks, size }, Ticket { size, reserved }))
    }

    pub fn finish(&mut self, ticket: Ticket, largest_batch: usize, was_throttled: bool) {
        self.under_way -= 1;
        self.completed += 1;
        self.reserved -= ticket.reserved;
        self.largest_batch = self.largest_batch.max(largest_batch);
        self.size = if was_throttled {
            self.size.min(ticket.size / 2).max(SMALLEST_SIZE)
        } else {
            self.size.max(ticket.size * 2).min(LARGEST_SIZE)
        };
    }
}
