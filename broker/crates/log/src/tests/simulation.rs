//! Seeded runs of arbitrary operations, with the disk failing at arbitrary points.
//! `FERRY_LOG_SEEDS=5000` runs more of them.

use std::ops::Range;
use std::time::Duration;

use ferry_wire::batch::{Batch, BatchBuilder, Compression, Headers, Record, mirror_pid_reset};
use ferry_wire::{LeaderEpoch, Offset, ProducerId, Timestamp};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::faults::{self, Fault};
use super::model::Model;
use super::{Fixture, NOW, from_producer, marker};
use crate::error::Result;
use crate::{FutureLog, LogConfig, Origin, Recovery, layout};

const STEPS: usize = 100;

struct World {
    fixture: Fixture,
    model: Model,
    rng: StdRng,
    now: Timestamp,
    epoch: LeaderEpoch,
    /// The checkpoint, which may be stale.
    recovery_point: Offset,
    restarted: bool,
    /// A start was begun and has not succeeded.
    down: bool,
    /// Where the log may end if the step in hand is interrupted.
    possible_ends: Range<Offset>,
    /// Whether the log moves from one folder to the other all the time.
    moves: bool,
    future: Option<FutureLog>,
}

impl World {
    fn new(seed: u64, compact: bool) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let config = LogConfig {
            segment_bytes: rng.random_range(400..2000),
            index_interval_bytes: rng.random_range(0..300),
            retention_time: None,
            retention_bytes: (!compact).then_some(3000),
            compact,
            delete_retention: Duration::from_millis(50),
            min_cleanable_dirty_ratio: 0.0,
            ..LogConfig::default()
        };
        Self {
            fixture: Fixture::new(config),
            model: Model::default(),
            rng,
            now: NOW,
            epoch: LeaderEpoch(0),
            recovery_point: Offset(0),
            restarted: false,
            down: false,
            possible_ends: Offset(0)..Offset(0),
            moves: false,
            future: None,
        }
    }

    fn step(&mut self) -> Result<()> {
        self.now.0 += 10;
        self.possible_ends = self.model.end..self.model.end;
        let compact = self.fixture.log.config().compact;
        let (start, committed) = (self.model.start, self.model.high_watermark);
        if self.moves && self.rng.random_ratio(1, 3) {
            return self.go_on_moving();
        }
        match self.rng.random_range(0..100) {
            0..40 => self.lead(),
            40..55 => self.mirror(),
            55..70 => {
                let ends = self.model.batches().map(|batch| batch.next_offset());
                let ends: Vec<_> = ends.filter(|&end| end > committed).collect();
                self.model.high_watermark = *ends.choose(&mut self.rng).unwrap_or(&self.model.end);
                self.fixture.log.set_high_watermark(self.model.high_watermark);
                Ok(())
            }
            70..73 => self.truncate(),
            73..75 => {
                self.possible_ends.end = self.model.end + self.gap();
                self.fixture.log.skip_to(self.possible_ends.end)?;
                self.model.end = self.possible_ends.end;
                Ok(())
            }
            75..77 => {
                self.fixture.log.sync()?;
                self.recovery_point = self.fixture.log.recovery_point();
                Ok(())
            }
            77..82 => {
                let log = &mut self.fixture.log;
                log.due_sync(self.now)?.map_or(Ok(()), |job| log.finish_sync(job.run()))?;
                self.recovery_point = log.recovery_point();
                Ok(())
            }
            82..85 => {
                self.fixture.log.close()?;
                self.reopen(true)
            }
            85..88 => {
                if self.rng.random_ratio(1, 4) {
                    self.recovery_point = Offset(0);
                }
                self.reopen(false)
            }
            _ if compact => {
                let key_map_bytes = self.rng.random_range(0..2000);
                self.fixture.compact(key_map_bytes, self.now).map(drop)
            }
            88..92 => {
                let offset = Offset(self.rng.random_range(start.0..=committed.0.min(start.0 + 9)));
                self.fixture.log.advance_log_start(offset)?;
                self.model.start = offset;
                Ok(())
            }
            _ => {
                let outcome = self.fixture.log.enforce_retention(self.now);
                self.adopt_start();
                outcome.map(drop)
            }
        }
    }

    /// As in a node, a future log is given up after an error.
    fn go_on_moving(&mut self) -> Result<()> {
        let mut future = self.future.take().map_or_else(|| self.fixture.future(), Ok)?;
        let log = &mut self.fixture.log;
        match self.rng.random_range(0..4) {
            0 => return Ok(std::fs::remove_dir_all(log.move_to(&mut future)?)?),
            1 => future.copy_others(&log.contents()?)?,
            _ => _ = future.copy(&log.contents()?, self.rng.random_range(0..3000))?,
        }
        self.future = Some(future);
        Ok(())
    }

    /// Retention has tests of its own; here it must only spare what is not committed.
    fn adopt_start(&mut self) {
        let start = self.fixture.log.offsets().start;
        assert!((self.model.start..=self.model.high_watermark).contains(&start));
        self.model.start = start;
    }

    fn gap(&mut self) -> i64 {
        if self.rng.random_ratio(1, 10) { 1 << 31 } else { self.rng.random_range(1..20) }
    }

    /// A batch that a leader accepts, placed at `base` and added to the model's history.
    fn next_batch(&mut self, base: Offset) -> Vec<u8> {
        self.epoch.0 += i32::from(self.rng.random_ratio(1, 10)) * self.rng.random_range(1..4);
        let id = self.rng.random_range(1..4);
        let open = self.model.open_transactions();
        let mut bytes = match self.rng.random_range(0..20) {
            0 if open.is_empty() => mirror_pid_reset(self.now),
            0..6 => marker(id, 0, self.rng.random()),
            6..9 if !open.contains_key(&ProducerId(id)) => self.data(from_producer(id, 0, 0)),
            6..13 => self.data(from_producer(id, 0, 0).transactional()),
            _ => self.data(BatchBuilder::new(self.now)),
        };
        let header = Batch::parse(&bytes).unwrap().placed_at(base, self.epoch);
        bytes[..header.len()].copy_from_slice(&header);
        self.possible_ends.end = Batch::parse(&bytes).unwrap().next_offset();
        self.model.history.push(bytes.clone());
        bytes
    }

    fn data(&mut self, builder: BatchBuilder) -> Vec<u8> {
        let codecs = [Compression::None, Compression::Snappy];
        let mut builder = builder.compression(*codecs.choose(&mut self.rng).unwrap());
        for offset in 0..self.rng.random_range(1..5) {
            let value = self.rng.random::<[u8; 8]>();
            builder.push_record(&Record {
                offset: Offset(offset),
                timestamp: Timestamp(self.now.0 + self.rng.random_range(-60..60)),
                key: Some(&[self.rng.random_range(0..25)]),
                value: self.rng.random_ratio(3, 4).then_some(&value),
                headers: Headers::default(),
            });
        }
        builder.finish()
    }

    fn lead(&mut self) -> Result<()> {
        let bytes = self.next_batch(self.model.end);
        self.fixture.log.append_as_leader(&bytes, self.epoch, Origin::Coordinator, self.now)?;
        self.model.end = self.possible_ends.end;
        Ok(())
    }

    fn mirror(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        for _ in 0..self.rng.random_range(1..5) {
            let gap = if self.rng.random_ratio(1, 4) { self.gap() } else { 0 };
            bytes.extend(self.next_batch(self.possible_ends.end + gap));
        }
        self.fixture.log.append_as_mirror(&bytes, self.now)?;
        self.model.end = self.possible_ends.end;
        Ok(())
    }

    fn truncate(&mut self) -> Result<()> {
        let committed = self.model.high_watermark;
        let above = self.model.batches().filter(|batch| batch.base_offset() > committed);
        let above: Vec<_> = above.map(|batch| batch.last_offset()).collect();
        let Some(&offset) = above.choose(&mut self.rng) else { return Ok(()) };
        let kept = self.model.batches().rfind(|batch| batch.last_offset() < offset);
        self.possible_ends.start = kept.map_or(Offset(0), |batch| batch.next_offset());
        self.fixture.log.truncate_to(offset)?;
        let end = self.fixture.log.offsets().end;
        assert!((self.possible_ends.start..=offset).contains(&end));
        self.model.end_at(end);
        self.epoch.0 += 1;
        Ok(())
    }

    fn reopen(&mut self, clean_shutdown: bool) -> Result<()> {
        self.recover(Recovery { clean_shutdown, kept_unsynced: true, ..Recovery::default() })
    }

    fn recover(&mut self, marks: Recovery) -> Result<()> {
        let (recovery_point, log_start) = (self.recovery_point, self.model.start);
        self.down = true;
        self.future = None;
        let high_watermark = self.model.high_watermark;
        self.fixture.open_with(Recovery { recovery_point, log_start, high_watermark, ..marks })?;
        assert!(!crate::has_holes(self.fixture.log.dir())?, "a crash is taken for damage");
        self.fixture.log.set_high_watermark(self.model.high_watermark);
        self.down = false;
        self.restarted = true;
        Ok(())
    }

    /// Checks that the interrupted step lost nothing from before it, and takes up what it left.
    fn adopt_end(&mut self) {
        let (end, possible) = (self.fixture.log.offsets().end, &self.possible_ends);
        assert!((possible.start..=possible.end).contains(&end), "{end} is not in {possible:?}");
        self.model.end_at(end);
        self.adopt_start();
    }

    fn step_into_a_crash(&mut self) {
        let steps = if self.rng.random() { 4 } else { 60 };
        faults::arm(Fault::Crash, self.rng.random_range(0..steps));
        let outcome = self.step();
        if !faults::clear() {
            return outcome.unwrap();
        }
        // Recovery itself may crash, any number of times.
        for most_steps in 30.. {
            faults::arm(Fault::Crash, self.rng.random_range(0..most_steps));
            let outcome = self.reopen(false);
            if !faults::clear() {
                outcome.unwrap();
                return self.adopt_end();
            }
        }
    }

    fn step_with_a_full_disk(&mut self) {
        faults::arm(Fault::Full, self.rng.random_range(0..4));
        let outcome = self.step();
        assert!(faults::clear() || outcome.is_ok(), "{outcome:?}");
        if outcome.is_err() {
            if self.down || self.fixture.log.append_as_follower(&[], self.now).is_err() {
                self.reopen(false).unwrap();
            }
            self.adopt_end();
        }
    }

    /// Any file that was not synced may lose its end, or have rubbish there.
    fn cut_the_power(&mut self) {
        let snapshot = self.fixture.files(".snapshot").pop().unwrap_or(0);
        let synced = self.fixture.log.recovery_point().max(Offset(snapshot));
        let bases = self.fixture.files(layout::LOG);
        let unsynced = &bases[bases.partition_point(|&base| base <= synced.0).max(1) - 1..];
        for (offset, suffix) in layout::list(self.fixture.log.dir()).unwrap() {
            let scanned =
                [layout::LOG, layout::OFFSET_INDEX, layout::TIME_INDEX].contains(&&*suffix);
            let exposed = unsynced.contains(&offset.0)
                && (scanned || suffix == layout::ABORT_INDEX && offset >= synced);
            if exposed && self.rng.random() {
                self.fixture.edit(offset.0, &suffix, |bytes| {
                    let batches = ferry_wire::batch::batches(bytes).flatten();
                    let durable =
                        batches.filter(|b| suffix == layout::LOG && b.last_offset() < synced);
                    let mut kept: usize = durable.map(|batch| batch.size()).sum();
                    let size = bytes.len();
                    kept =
                        if self.rng.random() { kept } else { self.rng.random_range(kept..=size) };
                    bytes.truncate(kept);
                    bytes.resize(self.rng.random_range(kept..=size), 0);
                });
            }
        }
        self.possible_ends = synced.max(self.model.start)..self.model.end;
        self.recover(Recovery::default()).unwrap();
        self.model.high_watermark = self.model.high_watermark.min(self.fixture.log.offsets().end);
        self.adopt_end();
    }
}

fn simulate(compact: bool, mishap: impl Fn(&mut World)) {
    let seeds = std::env::var("FERRY_LOG_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed, compact);
        for _ in 0..STEPS {
            if world.rng.random_ratio(1, 3) {
                mishap(&mut world)
            } else {
                world.step().unwrap()
            }
            world.model.check(&world.fixture.log, world.restarted, &mut world.rng);
        }
    }
}

#[test]
fn the_log_agrees_with_its_model() {
    simulate(false, |world| world.step().unwrap());
}

#[test]
fn a_crash_at_any_point_keeps_all_that_was_acknowledged() {
    simulate(false, World::step_into_a_crash);
}

#[test]
fn a_crash_at_any_point_of_compaction_keeps_every_keys_last_value() {
    simulate(true, World::step_into_a_crash);
}

#[test]
fn a_full_disk_loses_nothing_that_was_acknowledged() {
    simulate(false, World::step_with_a_full_disk);
    simulate(true, World::step_with_a_full_disk);
}

#[test]
fn a_power_cut_leaves_a_prefix_with_all_that_was_synced() {
    simulate(false, |world| {
        // A start past the surviving records would make a gap, which a test of its own covers.
        if world.model.start <= world.fixture.log.recovery_point() && world.rng.random_ratio(1, 3) {
            world.cut_the_power();
        }
    });
}

#[test]
fn a_log_that_keeps_moving_between_folders_loses_nothing() {
    let mishaps: [fn(&mut World); 3] =
        [|world| world.step().unwrap(), World::step_into_a_crash, World::step_with_a_full_disk];
    for (compact, mishap) in [false, true].into_iter().flat_map(|it| mishaps.map(|m| (it, m))) {
        simulate(compact, |world| {
            world.moves = true;
            mishap(world);
        });
    }
}
