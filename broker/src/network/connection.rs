//! One client's connection. Requests start in order and are answered in order, but a request that
//! only waits for replication does not hold up the next.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{SemaphorePermit, mpsc};
use tokio::time::timeout;

use super::NetworkLimits;
use super::limits::Seat;
use crate::api::{self, Peer, Reply, RequestError};
use crate::node::Node;

/// Requests that have run and wait to be answered. Java producers keep five in flight.
const MAX_UNANSWERED: usize = 8;
/// This much of a frame is read without a reservation. So small requests never queue behind large
/// ones, and a length that is followed by nothing reserves nothing.
const UNRESERVED_BYTES: usize = 64 * 1024;
/// How long a peer may fall silent in the middle of a frame.
const MAX_STALL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
enum Closed {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error(
        "a frame of {length} bytes is outside 0 to socket.request.max.bytes ({limit}); \
         is the client speaking TLS or HTTP to this port?"
    )]
    Length { length: i32, limit: usize },
    #[error("it stalled in the middle of a request")]
    Stalled,
    #[error("{0}")]
    Request(#[from] RequestError),
}

pub(super) async fn serve(node: Arc<Node>, stream: TcpStream, peer: Peer, _seat: Option<Seat>) {
    // Failing to set it costs only latency.
    let _ = stream.set_nodelay(true);
    let (input, output) = stream.into_split();
    let (replies, unanswered) = mpsc::channel(MAX_UNANSWERED);
    let reading = async {
        // What was already run still gets its answer.
        log_end(&peer, read_requests(&node, &peer, BufReader::new(input), replies).await);
        std::future::pending().await
    };
    tokio::select! {
        ended = write_replies(&node, Arc::new(output), unanswered) => log_end(&peer, ended),
        () = reading => {}
    }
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
    peer: &Peer,
    mut input: BufReader<OwnedReadHalf>,
    replies: mpsc::Sender<Reply>,
) -> Result<(), Closed> {
    loop {
        peer.pause.wait().await;
        match timeout(node.network.max_idle, input.fill_buf()).await {
            Err(_) | Ok(Ok([])) => return Ok(()),
            Ok(filled) => filled?,
        };
        let (frame, reservation) = read_frame(&mut input, &node.network).await?;
        node.metrics.received_bytes.inc_by(4 + frame.len() as u64);
        let reply = api::dispatch(node, peer, frame).await?;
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

async fn read_frame<'a>(
    input: &mut BufReader<OwnedReadHalf>,
    limits: &'a NetworkLimits,
) -> Result<(Bytes, Option<SemaphorePermit<'a>>), Closed> {
    let length = timeout(MAX_STALL, input.read_i32()).await.map_err(|_| Closed::Stalled)??;
    let limit = limits.max_request_bytes;
    let size = (usize::try_from(length).ok().filter(|size| *size <= limit))
        .ok_or(Closed::Length { length, limit })?;
    let mut frame = Vec::new();
    fill(input, &mut frame, size.min(UNRESERVED_BYTES)).await?;
    let reservation = if size > UNRESERVED_BYTES { limits.reserve(size).await } else { None };
    fill(input, &mut frame, size).await?;
    Ok((frame.into(), reservation))
}

async fn fill(
    input: &mut BufReader<OwnedReadHalf>,
    frame: &mut Vec<u8>,
    size: usize,
) -> Result<(), Closed> {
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
    output: Arc<OwnedWriteHalf>,
    mut unanswered: mpsc::Receiver<Reply>,
) -> Result<(), Closed> {
    while let Some(reply) = unanswered.recv().await {
        let frame = match reply {
            Reply::Now(frame) => frame,
            Reply::Later(frame) => frame.await?,
            Reply::Silence => continue,
        };
        node.metrics.sent_bytes.inc_by(frame.len() as u64);
        frame.send(&output, node.network.max_idle).await?;
    }
    Ok(())
}
