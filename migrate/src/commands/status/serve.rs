//! `status --serve`: read-only pages, and `/metrics`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::metrics;
use super::pages::{Pages, SCRIPT};
use super::snapshot::Snapshot;
use crate::commands::reports::ReportWriter;
use crate::failure::{Failure, Result};
use crate::report::{Event, Reporter};

const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Requests are answered from the latest snapshot, so they put no load on a cluster.
type Latest = Arc<Mutex<Option<Arc<Snapshot>>>>;
type Now = Extension<Arc<Snapshot>>;

pub struct Server {
    latest: Latest,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Server {
    pub async fn start(address: SocketAddr, reporter: &Reporter) -> Result<Self> {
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
        reporter.emit(Event::Serving {
            url: &format!("http://{}/", listener.local_addr().map_err(cannot)?),
        });

        let latest = Latest::default();
        let routes = routes().layer(middleware::from_fn_with_state(latest.clone(), admit));
        let server = axum::serve(listener, routes);
        Ok(Self { latest, _task: AbortOnDropHandle::new(tokio::spawn(server.into_future())) })
    }

    pub fn show(&self, snapshot: &Arc<Snapshot>) {
        *self.latest.lock() = Some(snapshot.clone());
    }
}

fn routes() -> Router {
    let script = ([(header::CONTENT_TYPE, "text/javascript")], include_str!("live.js"));
    Router::new()
        .route("/", get(front))
        .route("/download", get(async |now| download(now, None)))
        .route("/report", get(async |now| report(now, None).await))
        .route("/waves/{name}", get(wave))
        .route("/waves/{name}/download", get(async |now, Path(name)| download(now, Some(name))))
        .route("/waves/{name}/report", get(async |now, Path(name)| report(now, Some(name)).await))
        .route("/topics/{name}", get(topic))
        .route(
            "/metrics",
            get(async |Extension(now): Now| {
                ([(header::CONTENT_TYPE, METRICS)], metrics::text(now))
            }),
        )
        .route(SCRIPT, get(script))
}

async fn admit(State(latest): State<Latest>, mut request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    if !host.is_some_and(is_local) {
        return (StatusCode::FORBIDDEN, "Open this page as localhost or 127.0.0.1.\n")
            .into_response();
    }
    let Some(snapshot) = latest.lock().clone() else {
        return (StatusCode::SERVICE_UNAVAILABLE, [(header::REFRESH, "1")], "Starting.\n")
            .into_response();
    };
    request.extensions_mut().insert(snapshot);
    ([(header::CACHE_CONTROL, "no-store")], next.run(request).await).into_response()
}

/// Another site's name could be made to resolve to loopback, and its scripts then read the page.
fn is_local(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _)| name);
    name == "localhost"
        || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

async fn front(Extension(now): Now, RawQuery(query): RawQuery) -> Html<String> {
    let query = query.unwrap_or_default();
    let wanted = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "q");
    Html(Pages::live(&now).front(&wanted.unwrap_or_default().1))
}

async fn wave(Extension(now): Now, Path(name): Path<String>) -> Response {
    match now.wave(&name) {
        Some(wave) => Html(Pages::live(&now).wave(wave)).into_response(),
        None => missing(&now, &format!("There is no wave {name} here.")),
    }
}

async fn topic(Extension(now): Now, Path(name): Path<String>) -> Response {
    match Pages::live(&now).topic(&name) {
        Some(page) => Html(page).into_response(),
        None => missing(&now, &format!("No topic {name} has been seen.")),
    }
}

fn download(Extension(now): Now, wave: Option<String>) -> Response {
    let pages = Pages::file(&now);
    let name = &now.facts.job().playbook.name;
    let (name, page) = match wave.map(|wave| (now.wave(&wave), wave)) {
        None => (name.clone(), pages.front("")),
        Some((Some(status), wave)) => (format!("{name}-{wave}"), pages.wave(status)),
        Some((None, wave)) => return missing(&now, &format!("There is no wave {wave} here.")),
    };
    let disposition = format!("attachment; filename=\"{name}.html\"");
    ([(header::CONTENT_DISPOSITION, disposition)], Html(page)).into_response()
}

async fn report(Extension(now): Now, wave: Option<String>) -> Response {
    // The name becomes part of a path, so it must be one of the playbook's.
    if let Some(name) = wave.as_ref().filter(|name| now.wave(name).is_none()) {
        return missing(&now, &format!("There is no wave {name} here."));
    }
    let path = ReportWriter::folder(now.facts.job(), wave.as_ref()).join("report.html");
    match tokio::fs::read(&path).await {
        Ok(page) => Html(page).into_response(),
        Err(error) => missing(&now, &format!("Cannot read {}: {error}", path.display())),
    }
}

fn missing(snapshot: &Snapshot, message: &str) -> Response {
    (StatusCode::NOT_FOUND, Html(Pages::live(snapshot).missing(message))).into_response()
}
