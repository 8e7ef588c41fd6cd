//! The HTTP server of `metrics.listener`.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::network::{Descriptors, accept};
use crate::node::Node;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The node, once it serves. The server starts before it, so that a long recovery looks alive.
pub(crate) type Observed = Arc<OnceLock<Arc<Node>>>;

pub(crate) async fn serve(listener: TcpListener, node: Observed) {
    let routes = Router::new()
        .route("/health", get(async || "alive\n"))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .with_state(node);
    let most = Descriptors::of_this_process().metrics;
    let mut open = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let (stream, _) = accept(&listener, "metrics").await;
        open.retain(|connection| !connection.is_finished());
        // The oldest makes room, so that idle connections cannot lock monitoring out.
        if open.len() >= most
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            drop(oldest.await);
        }
        let service = TowerToHyperService::new(routes.clone());
        let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        open.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
    }
}

fn unavailable(reason: impl std::fmt::Display) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")).into_response()
}

async fn ready(State(node): State<Observed>) -> Response {
    match node.get() {
        None => unavailable("starting"),
        Some(node) if node.is_stopping() => unavailable("stopping"),
        Some(_) => "ready\n".into_response(),
    }
}

async fn metrics(State(node): State<Observed>) -> Response {
    match crate::node::blocking(move || node.get().map(|node| super::metrics::render(node))).await {
        None => unavailable("starting"),
        Some(Err(error)) => unavailable(error),
        Some(Ok(text)) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
    }
}
