//! One client's connection. Requests start in order and are answered in order, but a request that
//! only waits for replication does not hold up the next.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{SemaphorePermit, mpsc};
use tokio::time::{Instant, timeout, timeout_at};

use super::NetworkLimits;
use super::limits::Seat;
use super::login::{Login, Turn};
use super::outgoing::Output;
use crate::api::{self, Peer, Reply, RequestError};
use crate::config::Gate;
use crate::node::Node;

/// Requests that have run and wait to be answered. Java producers keep five in flight.
const MAX_UNANSWERED: usize = 8;
/// This much of a frame is read without a reservation. So small requests never queue behind large
/// ones, and a length that is followed by nothing reserves nothing.
const UNRESERVED_BYTES: usize = 64 * 1024;
/// How long a peer may fall silent in the middle of a frame.
const MAX_STALL: Duration = Duration::from_secs(30);

type Input = BufReader<Box<dyn AsyncRead + Send + Unpin>>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Closed {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error(
        "a frame of {length} bytes is outside 0 to {key} ({limit}); \
         is the client speaking TLS or HTTP to this port?"
    )]
    Length { length: i32, key: &'static str, limit: usize },
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("{0}")]
    Login(String),
    #[error("it did not log in within connection.login.timeout.ms")]
    SlowLogin,
    #[error("it stalled in the middle of a request")]
    Stalled,
    #[error("{0}")]
    Request(#[from] RequestError),
}

pub(super) async fn serve(
    node: Arc<Node>,
    gate: Arc<Gate>,
    stream: TcpStream,
    mut peer: Peer,
    _seat: Option<Seat>,
) {
    // Failing to set it costs only latency.
    let _ = stream.set_nodelay(true);
    let deadline = Instant::now() + node.network.login_timeout;
    let opened = timeout_at(deadline, open(&gate, stream, &mut peer)).await;
    let (input, output) = match opened.map_err(|_| Closed::SlowLogin).flatten() {
        Ok(halves) => halves,
        Err(reason) => return log_end(&peer, Err(reason)),
    };
    let login = Login::new(&gate, peer.clone(), deadline);
    let (replies, unanswered) = mpsc::channel(MAX_UNANSWERED);
    let reading = async {
        // What was already run still gets its answer.
        log_end(&peer, read_requests(&node, login, input, replies).await);
        std::future::pending().await
    };
    tokio::select! {
        ended = write_replies(&node, output, unanswered) => log_end(&peer, ended),
        () = reading => {}
    }
}

async fn open(gate: &Gate, stream: TcpStream, peer: &mut Peer) -> Result<(Input, Output), Closed> {
    let Some(tls) = &gate.tls else {
        let (input, output) = stream.into_split();
        return Ok((BufReader::new(Box::new(input)), Output::Plain(Arc::new(output))));
    };
    let stream = Box::pin(tls.accept(stream)).await.map_err(|error| {
        ferry_security::explain_tls_failure(&error).map_or(Closed::Io(error), Closed::Tls)
    })?;
    if gate.mechanisms.is_empty()
        && let Some(user) = tls.user_of(&stream).map_err(Closed::Tls)?
    {
        peer.principal = format!("User:{user}").into();
    }
    let (input, output) = tokio::io::split(stream);
    Ok((BufReader::new(Box::new(input)), Output::Tls(output)))
}

fn log_end(peer: &Peer, ended: Result<(), Closed>) {
    match ended {
        Ok(()) => {}
        Err(Closed::Io(error)) => tracing::debug!(peer = %peer.address, %error, "connection lost"),
        Err(reason) => tracing::warn!(peer = %peer.address, "closed a connection: {reason}"),
    }
}

async fn read_requests(
    node: &Arc<Node>,
    mut login: Login<'_>,
    mut input: Input,
    replies: mpsc::Sender<Reply>,
) -> Result<(), Closed> {
    loop {
        login.peer.pause.wait().await;
        let next = next_frame(&mut input, &node.network, login.deadline().is_some());
        let next = match login.deadline() {
            Some(deadline) => timeout_at(deadline, next).await.map_err(|_| Closed::SlowLogin)?,
            None => next.await,
        };
        let Some((frame, reservation)) = next? else { return Ok(()) };
        node.metrics.received_bytes.inc_by(4 + frame.len() as u64);
        let reply = match login.take(node, frame).await? {
            Turn::Request(frame) => api::dispatch(node, &login.peer, frame).await?,
            Turn::Answer(frame) => Reply::Now(frame.into()),
            Turn::Refusal(frame, cause) => {
                drop(replies.send(Reply::Now(frame.into())).await);
                return Err(Closed::Login(cause));
            }
        };
        drop(reservation);
        // A fetch's reply can be large, so only one may wait for a slow reader.
        let holds_data = matches!(&reply, Reply::Now(frame) if frame.len() > UNRESERVED_BYTES);
        if replies.send(reply).await.is_err() {
            return Ok(());
        }
        if holds_data {
            drop(replies.reserve_many(MAX_UNANSWERED).await);
        }
    }
}

/// `None` if the peer has left, or stays idle.
async fn next_frame<'a>(
    input: &mut Input,
    limits: &'a NetworkLimits,
    before_login: bool,
) -> Result<Option<(Bytes, Option<SemaphorePermit<'a>>)>, Closed> {
    match timeout(limits.max_idle, input.fill_buf()).await {
        Err(_) | Ok(Ok([])) => return Ok(None),
        Ok(filled) => filled?,
    };
    let length = timeout(MAX_STALL, input.read_i32()).await.map_err(|_| Closed::Stalled)??;
    let (key, limit) = match before_login {
        true => ("sasl.server.max.receive.size", limits.max_login_bytes),
        false => ("socket.request.max.bytes", limits.max_request_bytes),
    };
    let size = (usize::try_from(length).ok().filter(|size| *size <= limit))
        .ok_or(Closed::Length { length, key, limit })?;
    let mut frame = Vec::new();
    fill(input, &mut frame, size.min(UNRESERVED_BYTES)).await?;
    // A stranger must not be able to hold the memory that others wait for.
    let reservation =
        if size > UNRESERVED_BYTES && !before_login { limits.reserve(size).await } else { None };
    fill(input, &mut frame, size).await?;
    Ok(Some((frame.into(), reservation)))
}

async fn fill(input: &mut Input, frame: &mut Vec<u8>, size: usize) -> Result<(), Closed> {
    frame.reserve_exact(size - frame.len());
    while frame.len() < size {
        let mut rest = input.take((size - frame.len()) as u64);
        if timeout(MAX_STALL, rest.read_buf(frame)).await.map_err(|_| Closed::Stalled)?? == 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
    }
    Ok(())
}

async fn write_replies(
    node: &Node,
    mut output: Output,
    mut unanswered: mpsc::Receiver<Reply>,
) -> Result<(), Closed> {
    while let Some(reply) = unanswered.recv().await {
        let frame = match reply {
            Reply::Now(frame) => frame,
            Reply::Later(frame) => frame.await?,
            Reply::Silence => continue,
        };
        node.metrics.sent_bytes.inc_by(frame.len() as u64);
        output.send(frame, node.network.max_idle).await?;
    }
    output.close().await;
    Ok(())
}
