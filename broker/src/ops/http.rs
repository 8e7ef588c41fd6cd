//! The HTTP server of `metrics.listener`.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use ferry_env::net::{ByteStream, Listener};
use ferry_storage::{Folder, Storage};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::metrics::{Monitored, render};
use crate::descriptors::Descriptors;
use crate::network::accept;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The node, while it serves. The server starts before it and outlasts it, so that a long recovery or
/// a wait for a disk looks alive.
#[derive(Clone)]
pub(crate) struct Observed {
    node: Arc<Mutex<Option<Arc<Monitored>>>>,
    folders: Arc<[Arc<Folder>]>,
}

impl Observed {
    pub fn of(storage: &Storage) -> Self {
        Self { node: Arc::default(), folders: storage.folders().cloned().collect() }
    }

    pub fn show(&self, node: Monitored) {
        *self.node.lock() = Some(Arc::new(node));
    }

    pub fn forget_node(&self) {
        self.node.lock().take();
    }

    fn get(&self) -> Option<Arc<Monitored>> {
        self.node.lock().clone()
    }
}

pub(crate) async fn serve(mut listener: Listener, node: Observed) {
    let routes = Router::new()
        .route("/health", get(async || "alive\n"))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .with_state(node);
    let most = Descriptors::of_this_process().metrics;
    let mut open = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let (stream, _) = accept(&mut listener, "metrics").await;
        open.retain(|connection| !connection.is_finished());
        // The oldest makes room, so that idle connections cannot lock monitoring out.
        if open.len() >= most
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            drop(oldest.await);
        }
        let ByteStream { input, output } = stream.into();
        let stream = tokio::io::join(input, output);
        let service = TowerToHyperService::new(routes.clone());
        let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        open.push_back(AbortOnDropHandle::new(ferry_env::spawn(connection)));
    }
}

fn unavailable(reason: impl std::fmt::Display) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")).into_response()
}

async fn ready(State(node): State<Observed>) -> Response {
    match node.get() {
        None if node.folders.iter().any(|it| !it.is_online()) => unavailable("waiting for a disk"),
        None => unavailable("starting"),
        Some(node) if node.lifetime.is_stopping() => unavailable("stopping"),
        Some(_) => "ready\n".into_response(),
    }
}

async fn metrics(State(observed): State<Observed>) -> Response {
    let rendered = match observed.get() {
        Some(node) => {
            let (lifetime, folders) = (node.lifetime.clone(), observed.folders.clone());
            // A disk that hangs may hold a log that a mirror's metrics need. It also stops the node.
            tokio::select! {
                biased;
                () = lifetime.stopping() => render(None, &observed.folders),
                whole = ferry_env::blocking(move || render(Some(&node), &folders)) => whole,
            }
        }
        None => render(None, &observed.folders),
    };
    match rendered {
        Err(error) => unavailable(error),
        Ok(text) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
    }
}
