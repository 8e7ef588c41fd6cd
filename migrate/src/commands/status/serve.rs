//! `status --serve`: a read-only page, and `/metrics`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::snapshot::{Snapshot, Trend};
use crate::failure::{Failure, Result};
use crate::playbook::Playbook;
use crate::report::page::{Page, Tone, cell};
use crate::report::words::{self, number};
use crate::report::{Event, Report, RunState, StepState};

const RELOAD_EVERY: Duration = Duration::from_secs(3);
const WORST_PARTITIONS: usize = 15;
const HTML: &str = "text/html; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Requests are answered from the latest look, so they put no load on a cluster.
type Latest = Arc<Mutex<Option<[String; 2]>>>;

pub struct Server {
    latest: Latest,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Server {
    pub async fn start(address: SocketAddr, report: &Report) -> Result<Self> {
        if !address.ip().is_loopback() {
            return Err(Failure::bad_input(format!("{address} is not a loopback address")).remedy(
                "The page has no login. Use 127.0.0.1:8080, and an SSH tunnel from afar.",
            ));
        }
        let cannot = |error| {
            Failure::unfinished(format!("cannot listen on {address}: {error}"))
                .remedy("Give another port.")
        };
        let listener = TcpListener::bind(address).await.map_err(cannot)?;
        report.emit(Event::Serving {
            url: &format!("http://{}/", listener.local_addr().map_err(cannot)?),
        });

        let latest = Latest::default();
        let route = |index, kind| {
            get(async move |State(latest), headers| answer(&latest, &headers, index, kind))
        };
        let routes = Router::new().route("/", route(0, HTML)).route("/metrics", route(1, METRICS));
        let server = axum::serve(listener, routes.with_state(Arc::clone(&latest)));
        Ok(Self { latest, _task: AbortOnDropHandle::new(tokio::spawn(server.into_future())) })
    }

    pub fn show(&self, playbook: &Playbook, snapshot: &Snapshot, trend: &Trend) {
        *self.latest.lock() =
            Some([page(playbook, snapshot, trend), metrics(&playbook.name, snapshot)]);
    }
}

fn answer(latest: &Latest, headers: &HeaderMap, index: usize, kind: &'static str) -> Response {
    if !headers.get(header::HOST).and_then(|host| host.to_str().ok()).is_some_and(is_local) {
        return (StatusCode::FORBIDDEN, "Open this page as localhost or 127.0.0.1.\n")
            .into_response();
    }
    match &*latest.lock() {
        Some(texts) => ([(header::CONTENT_TYPE, kind)], texts[index].clone()).into_response(),
        None => (StatusCode::SERVICE_UNAVAILABLE, [(header::REFRESH, "1")], "Starting.\n")
            .into_response(),
    }
}

/// Another site's name could be made to resolve to loopback, and its scripts then read the page.
fn is_local(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _)| name);
    name == "localhost"
        || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn page(playbook: &Playbook, snapshot: &Snapshot, trend: &Trend) -> String {
    let mut page = Page::new(&format!("Migration: {}", playbook.name), Some(RELOAD_EVERY));
    page.aside(format!("From {} to {}", playbook.source.bootstrap, playbook.destination.bootstrap));
    let (tone, verdict) = match snapshot.state {
        RunState::NotStarted => (Tone::Warn, "Not started"),
        RunState::Running => (Tone::Warn, "Running"),
        RunState::Unfinished => (Tone::Bad, "Halted"),
        RunState::Finished => (Tone::Good, "Finished"),
        RunState::RolledBack => (Tone::Warn, "Rolled back"),
    };
    page.banner(tone, verdict, &snapshot.message());
    page.list("Warnings", &snapshot.warnings);
    page.chart("Total lag, in offsets", &trend.lags());
    let partitions = snapshot.partitions.iter().take(WORST_PARTITIONS).map(|it| {
        let behind = it.lag_ms.map(|ms| words::duration(Duration::from_millis(ms.unsigned_abs())));
        let state =
            it.error.as_ref().map_or(it.state.clone(), |error| format!("{}: {error}", it.state));
        let name = format!("{}-{}", it.topic, it.partition);
        [
            name,
            cell(it.source_offset),
            cell(it.destination_offset),
            cell(it.lag.map(number)),
            cell(behind),
            state,
        ]
    });
    let columns = ["Partition", "#Source", "#Copied", "#Lag", "#Behind by", "State"];
    page.table("Partitions, the worst first", columns, partitions);
    if let Some(more @ 1..) = snapshot.partitions.len().checked_sub(WORST_PARTITIONS) {
        page.aside(format!("And {} more, none of them worse.", number(more)));
    }
    let steps = snapshot.steps.iter().map(|it| {
        let (name, message) = (words::step(it.step, it.wave.as_deref()), it.message.clone());
        [it.number.to_string(), name, it.state.word().to_owned(), message.unwrap_or_default()]
    });
    page.table("Steps", ["#No.", "Step", "State", "Result"], steps);
    page.finish()
}

/// A playbook's name has no character that a label must escape. What is unknown is left out.
fn metrics(name: &str, snapshot: &Snapshot) -> String {
    let Snapshot { steps, partitions, state, .. } = snapshot;
    let done = steps.iter().filter(|step| step.state == StepState::Done).count();
    let failing = partitions.iter().filter(|it| it.error.is_some()).count();
    let gauges = [
        ("steps", "Steps in the playbook.", Some(steps.len() as u64)),
        ("steps_done", "Steps that have finished.", Some(done as u64)),
        ("running", "1 while a run is under way.", Some((*state == RunState::Running).into())),
        ("partitions", "Partitions in the mirror.", Some(partitions.len() as u64)),
        ("partitions_failing", "Partitions with an error.", Some(failing as u64)),
        ("lag_offsets", "Offsets that are not copied yet.", snapshot.lag.map(i64::unsigned_abs)),
        ("offsets_per_second", "The rate of the copy.", snapshot.per_second),
        ("seconds_left", "Until the lag is gone, at this rate.", snapshot.seconds_left),
    ];
    let lines = gauges.into_iter().filter_map(|(gauge, help, value)| {
        let gauge = format!("migrate_{gauge}");
        Some(format!(
            "# HELP {gauge} {help}\n# TYPE {gauge} gauge\n{gauge}{{name=\"{name}\"}} {}\n",
            value?
        ))
    });
    lines.collect()
}
