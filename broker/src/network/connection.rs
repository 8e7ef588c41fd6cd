//! One client's connection. Requests start in order and are answered in order, but a request that
//! only waits for replication does not hold up the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferry_env::net::{ByteStream, Socket};
use kafka_protocol::messages::ApiKey;
use tokio::io::BufReader;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};

use super::closed::Closed;
use super::incoming::{Sender, SocketReader, next_frame};
use super::login::{Login, LoginStep};
use super::memory::{Reservation, UNRESERVED_BYTES};
use super::output::{LARGE_CHUNK_BYTES, Output, SMALL_CHUNK_BYTES};
use super::slots::Slot;
use super::transfer::Transfer;
use super::{SocketServer, caller};
use crate::config::Gate;
use crate::request::{Outgoing, Peer, Reply};

/// This many requests may have run and wait to be answered. Java producers keep five in flight.
const MAX_UNANSWERED: usize = 8;
/// Writes have small answers, which may wait for a distant mirror. librdkafka sends one request for
/// each batch.
const MAX_UNANSWERED_WRITES: usize = 64;
/// How long a peer may take nothing of a reply. Clients give up on a request sooner.
const MAX_STALL: Duration = Duration::from_secs(60);

/// What the reading and the writing half share.
struct Connection<'a> {
    server: &'a Arc<SocketServer>,
    slot: &'a Slot,
    /// The memory that a client's unsent replies take. A node's are not counted.
    unsent: AtomicUsize,
    reply_sent: Notify,
}

pub(super) async fn serve(
    server: Arc<SocketServer>,
    gate: Arc<Gate>,
    stream: Socket,
    peer: Peer,
    slot: Slot,
) {
    let connection =
        Connection { server: &server, slot: &slot, unsent: 0.into(), reply_sent: Notify::new() };
    let ended = tokio::select! {
        ended = connection.run(&gate, stream, peer.clone()) => ended,
        limit = slot.lost() => Err(Closed::NoPlace(limit)),
    };
    connection.log_end(&peer, ended);
}

impl<'a> Connection<'a> {
    async fn run(&self, gate: &Gate, stream: Socket, mut peer: Peer) -> Result<(), Closed> {
        let deadline = Instant::now() + self.server.limits.login_timeout;
        let opening = self.open(gate, stream, &mut peer);
        let (input, output) =
            timeout_at(deadline, opening).await.map_err(|_| Closed::SlowLogin)??;
        let login = Login::new(gate, peer.clone(), deadline);
        let (replies, unanswered) = mpsc::channel(MAX_UNANSWERED_WRITES);
        let reading = async {
            // What was already run still gets its answer.
            self.log_end(&peer, self.read_requests(login, input, replies).await);
            std::future::pending().await
        };
        tokio::select! {
            ended = self.write_replies(output, unanswered) => ended,
            ended = reading => ended,
        }
    }

    async fn open(
        &self,
        gate: &Gate,
        socket: Socket,
        peer: &mut Peer,
    ) -> Result<(SocketReader, Output), Closed> {
        let stream = match (socket, &gate.tls) {
            (Socket::Simulated(stream), _) => stream,
            (Socket::Tcp(socket), None) => {
                let (input, output) = socket.into_split();
                return Ok((BufReader::new(Box::new(input)), Output::Plain(Arc::new(output))));
            }
            (Socket::Tcp(socket), Some(tls)) => {
                socket.peek(&mut [0]).await?;
                self.slot.note_greeting();
                let stream = Box::pin(tls.accept(socket)).await.map_err(|error| {
                    ferry_security::explain_tls_failure(&error)
                        .map_or(Closed::Io(error), Closed::Tls)
                })?;
                if gate.mechanisms.is_empty()
                    && let Some(user) = tls.user_of(&stream).map_err(Closed::Tls)?
                {
                    peer.principal = format!("User:{user}").into();
                }
                ByteStream::split(stream)
            }
        };
        Ok((BufReader::new(stream.input), Output::Copied(stream.output)))
    }

    fn log_end(&self, peer: &Peer, ended: Result<(), Closed>) {
        if matches!(ended, Err(Closed::Stalled | Closed::HoldsMemory)) {
            self.server.limits.stalled.inc();
        }
        match ended {
            Ok(()) => {}
            Err(Closed::Io(error)) => {
                tracing::debug!(peer = %peer.address, %error, "connection lost")
            }
            Err(reason) => tracing::warn!(peer = %peer.address, "closed a connection: {reason}"),
        }
    }

    async fn read_requests(
        &self,
        mut login: Login<'_>,
        mut input: SocketReader,
        replies: mpsc::Sender<(Reply, usize)>,
    ) -> Result<(), Closed> {
        loop {
            login.peer.pause.wait().await;
            let sender = match login.deadline() {
                Some(_) => Sender::Stranger,
                None if self.slot.is_node() => Sender::Node,
                None => Sender::Client,
            };
            let next = next_frame(&mut input, &self.server.limits, sender);
            let next = match login.deadline() {
                Some(deadline) => {
                    timeout_at(deadline, next).await.map_err(|_| Closed::SlowLogin)?
                }
                None => next.await,
            };
            let Some((frame, mut reservation)) = next? else { return Ok(()) };
            self.server.metrics.received_bytes.inc_by(4 + frame.len() as u64);
            self.identify(&login, &frame)?;
            let is_write = frame.starts_with(&(ApiKey::Produce as i16).to_be_bytes());
            let (reply, is_reserved) = match login.take(self.server, frame).await? {
                LoginStep::Request(frame) => {
                    self.answer(&login.peer, frame, &mut reservation).await?
                }
                LoginStep::Answer(frame) => (Reply::Now(frame.into()), false),
                LoginStep::Refusal(frame, cause) => {
                    drop(replies.send((Reply::Now(frame.into()), 0)).await);
                    return Err(Closed::Login(cause));
                }
            };
            self.slot.note_idle();
            let reservation = is_reserved.then_some(reservation);
            // A fetch's reply can pin much of a log, so only one may wait for a slow reader.
            let holds_data = matches!(&reply, Reply::Now(frame) if frame.len() > UNRESERVED_BYTES);
            let memory = if let Reply::Now(frame) = &reply { self.count(frame) } else { 0 };
            let queueing = async {
                if replies.send((reply, memory)).await.is_ok() {
                    self.await_unsent_within(UNRESERVED_BYTES).await;
                }
            };
            self.reserving(if is_reserved { 0 } else { memory }, queueing).await;
            drop(reservation);
            if holds_data {
                drop(replies.reserve_many(MAX_UNANSWERED_WRITES).await);
            } else if !is_write {
                drop(replies.reserve_many(MAX_UNANSWERED_WRITES - MAX_UNANSWERED).await);
            }
        }
    }

    /// Moves the connection to the place that is due to the sender of this frame.
    fn identify(&self, login: &Login<'_>, frame: &[u8]) -> Result<(), Closed> {
        let is_greeting = login.deadline().is_some() || caller::is_greeting(frame);
        if is_greeting {
            self.slot.note_greeting();
        } else {
            self.slot.note_busy();
        }
        if self.slot.is_node() {
            return Ok(());
        }
        if caller::claims_to_be_node(&self.server.config, &login.peer, frame) {
            if is_greeting {
                return Ok(());
            }
            if self.server.router.may_act_as_node(&login.peer) {
                self.slot.become_node();
            }
        }
        if self.slot.is_newcomer() {
            let caps = self.server.caps(&login.peer);
            self.slot.become_client(caps).map_err(Closed::NoPlace)?;
        }
        if !is_greeting && !self.slot.is_node() {
            self.server.clients.note_request(&login.peer, caller::client_id(frame));
        }
        Ok(())
    }

    /// Answers a request, and says whether `reservation` has grown to cover the reply.
    async fn answer(
        &self,
        peer: &Peer,
        frame: Bytes,
        reservation: &mut Reservation<'a>,
    ) -> Result<(Reply, bool), Closed> {
        if self.slot.is_node() || !self.server.router.only_reads(&frame, peer) {
            return Ok((self.server.router.route(peer, frame).await?, false));
        }
        let reply = self.server.router.route(peer, frame.clone()).await?;
        let memory = if let Reply::Now(frame) = &reply { frame.memory() } else { 0 };
        if memory <= UNRESERVED_BYTES {
            return Ok((reply, false));
        }
        if reservation.try_grow(memory) {
            return Ok((reply, true));
        }
        // Waiting with the reply in hand would save nothing, so it is made anew afterwards.
        drop(reply);
        reservation.grow(memory).await;
        Ok((self.server.router.route(peer, frame).await?, true))
    }

    /// Runs `work` without waiting for memory that is in use already. Asking for it still makes
    /// the peers that stall give theirs up, this one included.
    async fn reserving<T>(&self, bytes: usize, work: impl Future<Output = T>) -> T {
        let holding = async {
            let mut reservation = self.server.limits.memory.nothing();
            reservation.grow(bytes).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = holding, if bytes > UNRESERVED_BYTES => never,
        }
    }

    /// Adds a reply to `unsent`, and returns by how much.
    fn count(&self, frame: &Outgoing) -> usize {
        let memory = if self.slot.is_node() { 0 } else { frame.memory() };
        self.unsent.fetch_add(memory, Ordering::Relaxed);
        memory
    }

    async fn await_unsent_within(&self, bytes: usize) {
        while self.unsent.load(Ordering::Relaxed) > bytes {
            self.reply_sent.notified().await;
        }
    }

    async fn write_replies(
        &self,
        mut output: Output,
        mut unanswered: mpsc::Receiver<(Reply, usize)>,
    ) -> Result<(), Closed> {
        while let Some((reply, counted)) = unanswered.recv().await {
            match reply {
                Reply::Now(frame) => self.send(&mut output, frame, counted).await?,
                Reply::Later(frame) => {
                    let frame = frame.await?;
                    if frame.0.is_empty() {
                        continue;
                    }
                    let counted = self.count(&frame);
                    self.reserving(counted, self.send(&mut output, frame, counted)).await?;
                }
                Reply::Silence => {}
            }
        }
        output.close().await;
        Ok(())
    }

    async fn send(
        &self,
        output: &mut Output,
        frame: Outgoing,
        counted: usize,
    ) -> Result<(), Closed> {
        let limits = &self.server.limits;
        self.server.metrics.sent_bytes.inc_by(frame.len() as u64);
        let mut reservation = limits.memory.nothing();
        let is_reserved = !self.slot.is_node()
            && output.bytes_to_copy(&frame) > SMALL_CHUNK_BYTES
            && reservation.try_grow(LARGE_CHUNK_BYTES);
        let reserved = if is_reserved { LARGE_CHUNK_BYTES } else { 0 };
        let chunk_bytes =
            if self.slot.is_node() { LARGE_CHUNK_BYTES } else { reserved.max(SMALL_CHUNK_BYTES) };
        self.unsent.fetch_add(reserved, Ordering::Relaxed);

        let max_stall = limits.max_idle.min(MAX_STALL);
        let mut transfer = Transfer::new(&limits.memory, &self.unsent, max_stall);
        output.send(frame, chunk_bytes, &mut transfer).await?;
        self.unsent.fetch_sub(counted + reserved, Ordering::Relaxed);
        self.reply_sent.notify_one();
        Ok(())
    }
}
