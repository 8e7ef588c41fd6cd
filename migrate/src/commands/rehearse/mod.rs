//! `migrate rehearse`: copies and proves a sample in a scratch broker, and times that.
//!
//! It runs none of the playbook's steps, and the real destination is only asked for its size.

mod estimate;
mod scratch;

use std::time::{Duration, Instant};

use ferry_wire::mirror::MirrorState;
use tokio::time::sleep;

use super::job::Job;
use super::verify::Checks;
use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::judge::progress::MirrorProgress;
use crate::judge::{Mirror, Summary};
use crate::report::{Event, Reporter};
use crate::steps;
use crate::steps::checks::ComparedPartitions;
use crate::words::{self, bytes, count};
use estimate::{Estimate, Measured};
use scratch::Scratch;

pub use scratch::remove_dead_rehearsals;

const START_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// `sample` is in bytes; `None` takes everything.
pub async fn rehearse(job: &Job, sample: Option<u64>, reporter: &Reporter) -> Result<()> {
    let real = Migration::new(&job.playbook, reporter);
    let interruption = scratch::interruption()?;
    let scratch = Scratch::start(&job.state_dir).await?;
    let work = async {
        let playbook = job.playbook.toward(scratch.endpoint()?);
        let name = &playbook.name;
        let source = &playbook.source.bootstrap;
        reporter.emit(Event::Started { name, source, destination: "a scratch broker" });
        perform(&real, &Migration::new(&playbook, reporter), sample).await
    };
    let result = tokio::select! {
        biased;
        failure = interruption => Err(failure),
        result = work => result,
    };
    scratch.remove().await.and(result)
}

async fn perform(real: &Migration<'_>, scratch: &Migration<'_>, sample: Option<u64>) -> Result<()> {
    let reporter = real.reporter;
    let playbook = real.playbook;
    let history = History::default();
    let brokers = real.destination.metadata().await?.brokers.len();
    let size =
        real.source.disks().await?.map(|it| it.size_of(|topic| playbook.topics.matches(topic)));

    let mut summary = Summary::default();
    steps::throttle(scratch, playbook.throttle()).await?;
    summary.warnings.extend(steps::create_mirror(scratch, &history).await?.warnings);
    let began = Instant::now();
    summary.warnings.extend(steps::discover_topics(scratch, false, START_TIMEOUT).await?.warnings);
    let (copying, goal) = copy(scratch, sample, began).await?;
    let copied = copying.bytes;
    reporter.note(format!("copied {} in {}", bytes(copied), words::duration(copying.time)));
    reporter.note(steps::sync_groups(scratch).await?.message);
    steps::pause_mirror(scratch).await?;

    let mut checks = Checks::new(reporter, 2);
    checks.configs(scratch, &history).await?;
    let began = Instant::now();
    let scope = ComparedPartitions::take(scratch, &history).await?;
    let looking = began.elapsed();
    let began = Instant::now();
    checks.data(scratch, &mut history.clone(), playbook.is_deep()).await?;
    let comparing = began.elapsed();
    let found = checks.conclude()?;

    // The copy has gone on until it was paused. Sizes on disk are the better measure of how much
    // that was, but the source may not show them.
    let held = bytes_copied(&scratch.mirror().await?).max(1);
    let offsets = scope.pairs.values().map(|it| it.destination.end - it.destination.start);
    let by_offsets = held as f64 * goal.size() as f64 / offsets.sum::<i64>().max(1) as f64;
    let whole = size.unwrap_or(by_offsets as u64).max(held);
    let comparing = Measured { time: comparing, bytes: held, setup: looking, setup_bytes: 0 };
    let Estimate { copy, verify, total } =
        Estimate::of(whole, copying, comparing, brokers, playbook.throttle());

    summary.message = "The rehearsal found no difference. Neither cluster was changed.".to_owned();
    summary.add_part(None, found);
    summary
        .not_checked
        .push("hooks, fences, the promotion, and the real destination's speed".into());
    reporter
        .emit(Event::Summary(&summary.completed(playbook, &["groups", "ACLs", "quotas", "users"])));
    let message = &format!(
        "Estimate: {} to copy{}, if each of {} is as fast as this machine, and {} to verify from here. \
         The two overlap, and take {} together.",
        words::duration(copy),
        size.map(|size| format!(" {}", bytes(size))).unwrap_or_default(),
        count(brokers, "destination broker"),
        words::duration(verify),
        words::duration(total),
    );
    let copy_seconds = words::seconds(copy);
    let verify_seconds = words::seconds(verify);
    reporter.emit(Event::Estimate {
        message,
        sample_bytes: copied,
        total_bytes: size,
        copy_seconds,
        verify_seconds,
        total_seconds: words::seconds(total),
    });
    Ok(())
}

fn bytes_copied(mirror: &Mirror) -> u64 {
    mirror.partitions.values().map(|it| it.bytes_copied.max(0).unsigned_abs()).sum()
}

/// Waits until the sample is there, or all that the source had at the start.
async fn copy(
    scratch: &Migration<'_>,
    sample: Option<u64>,
    began: Instant,
) -> Result<(Measured, MirrorProgress)> {
    let mut under_way = None;
    let goal = scratch.progress().await?;
    let mut meter = scratch.reporter.meter();
    let mut most = 0;
    let mut grown_at = Instant::now();
    loop {
        let now = MirrorProgress {
            source: goal.source.clone(),
            mirror: scratch.mirror().await?,
            hanging: Default::default(),
        };
        let copies = || now.mirror.partitions.values();
        let copied = bytes_copied(&now.mirror);
        let time = began.elapsed();
        let (setup, setup_bytes) = *under_way.get_or_insert((time, copied));
        let is_whole = now.lag() == 0 && copies().all(|it| it.state == MirrorState::Mirroring);
        if is_whole || sample.is_some_and(|sample| copied >= sample) {
            return Ok((Measured { time, bytes: copied, setup, setup_bytes }, goal));
        }
        if copied > most {
            most = copied;
            grown_at = Instant::now();
        }
        if copies().any(|it| it.needs_operator)
            || grown_at.elapsed() > scratch.playbook.patience.max(START_TIMEOUT)
        {
            return Err(Failure::unfinished("the copy is stuck").findings(now.not_copying()));
        }
        meter.update(now.size() - now.lag(), now.size(), None);
        sleep(POLL_INTERVAL).await;
    }
}
