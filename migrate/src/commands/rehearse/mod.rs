//! `migrate rehearse`: copies and proves a sample in a scratch broker, and times that.
//!
//! It runs none of the playbook's steps, and the real destination is only asked for its size.

mod scratch;

use std::time::{Duration, Instant};

use ferry_wire::mirror::MirrorState;
use tokio::time::sleep;

use self::scratch::Scratch;
pub use self::scratch::remove_dead_rehearsals;
use super::Job;
use super::verify::Checks;
use crate::checks::Scope;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::migration::Migration;
use crate::preflight::copy_time;
use crate::report::words::{self, bytes, count};
use crate::report::{Event, Report, Summary};
use crate::steps;
use crate::survey::Survey;

const START_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// `sample` is in bytes; `None` takes everything.
pub async fn rehearse(job: &Job, sample: Option<u64>, report: &Report) -> Result<()> {
    let real = Migration::new(&job.playbook, report);
    let interruption = scratch::interruption()?;
    let scratch = Scratch::start(&job.state_dir).await?;
    let work = async {
        let playbook = job.playbook.toward(scratch.endpoint()?);
        let (name, source) = (&playbook.name, &playbook.source.bootstrap);
        report.emit(Event::Started { name, source, destination: "a scratch broker" });
        perform(&real, &Migration::new(&playbook, report), sample).await
    };
    let result = tokio::select! {
        biased;
        failure = interruption => Err(failure),
        result = work => result,
    };
    scratch.remove().await.and(result)
}

async fn perform(real: &Migration<'_>, scratch: &Migration<'_>, sample: Option<u64>) -> Result<()> {
    let (report, playbook, history) = (real.report, real.playbook, History::default());
    let brokers = real.destination.metadata().await?.brokers.len();
    let size =
        real.source.disks().await?.map(|it| it.size_of(|topic| playbook.topics.matches(topic)));

    let mut summary = Summary::default();
    steps::throttle(scratch, playbook.throttle()).await?;
    summary.warnings.extend(steps::create_mirror(scratch, &history).await?.warnings);
    let began = Instant::now();
    summary.warnings.extend(steps::discover_topics(scratch, false, START_TIMEOUT).await?.warnings);
    let (copied, survey) = copy(scratch, sample).await?;
    let copying = began.elapsed();
    report.note(format!("copied {} in {}", bytes(copied), words::duration(copying)));
    report.note(steps::sync_groups(scratch).await?.message);
    steps::pause_mirror(scratch).await?;

    let (mut checks, began) = (Checks::new(report, 2), Instant::now());
    let scope = Scope::take(scratch, &history).await?;
    checks.configs_and_data(scratch, &mut history.clone()).await?;
    let (comparing, found) = (began.elapsed(), checks.conclude()?);
    let sampled =
        scope.pairs.values().map(|it| it.destination.end - it.destination.start).sum::<i64>();

    // Sizes on disk are the better measure, but the source may not show them.
    let by_offsets = survey.size() as f64 / sampled.max(1) as f64;
    let scale = size.map_or(by_offsets, |size| size as f64 / copied.max(1) as f64).max(1.0);
    let scaled = |time: Duration, by: f64| {
        Duration::try_from_secs_f64(time.as_secs_f64() * by).unwrap_or(time)
    };
    let throttled =
        size.zip(playbook.throttle()).map(|(size, rate)| copy_time(size, rate, brokers));
    let copy = scaled(copying, scale / brokers.max(1) as f64).max(throttled.unwrap_or_default());
    let verify = scaled(comparing, by_offsets.max(1.0));

    summary.message = "The rehearsal found no difference. Neither cluster was changed.".to_owned();
    summary.add_part(None, found);
    summary
        .not_checked
        .push("hooks, fences, the promotion, and the real destination's speed".into());
    report
        .emit(Event::Summary(&summary.completed(playbook, &["groups", "ACLs", "quotas", "users"])));
    let message = &format!(
        "Estimate: {} to copy{}, if each of {} is as fast as this machine, and {} to verify from here.",
        words::duration(copy),
        size.map(|size| format!(" {}", bytes(size))).unwrap_or_default(),
        count(brokers, "destination broker"),
        words::duration(verify),
    );
    let (copy_seconds, verify_seconds) = (words::seconds(copy), words::seconds(verify));
    report.emit(Event::Estimate {
        message,
        sample_bytes: copied,
        total_bytes: size,
        copy_seconds,
        verify_seconds,
    });
    Ok(())
}

/// Waits until the sample is there, or all that the source had at the start. Returns its size.
async fn copy(scratch: &Migration<'_>, sample: Option<u64>) -> Result<(u64, Survey)> {
    let goal = Survey::take(scratch).await?;
    let (mut meter, mut most, mut grown_at) = (scratch.report.meter(), 0, Instant::now());
    loop {
        let now = Survey {
            source: goal.source.clone(),
            mirror: scratch.mirror().await?,
            hanging: Default::default(),
        };
        let copies = || now.mirror.partitions.values();
        let copied = copies().map(|it| it.bytes_copied.max(0).unsigned_abs()).sum::<u64>();
        let is_whole = now.lag() == 0 && copies().all(|it| it.state == MirrorState::Mirroring);
        if is_whole || sample.is_some_and(|sample| copied >= sample) {
            return Ok((copied, goal));
        }
        if copied > most {
            (most, grown_at) = (copied, Instant::now());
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
