//! The task that owns a stream: it writes requests in order and hands each reply to its caller.
//!
//! Callers never touch the stream, so cancelling one cannot leave half a frame on it.

use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use ferry_env::net::ByteStream;
use ferry_wire::fields::Reader;
use ferry_wire::frame::encode_request;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{HeaderVersion, Request};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{ClientConfig, ClientError, ReplyBuffers};

/// Further requests wait for a reply before they are written.
const MAX_IN_FLIGHT: usize = 64;

/// Kafka's quotas ask for seconds. A nonsensical number must not stall a connection for weeks.
const MAX_THROTTLE: Duration = Duration::from_secs(300);

/// How a TLS server begins its answer to plain bytes.
const TLS_ALERT: [u8; 2] = [21, 3];

pub(super) struct Pipeline {
    state: Arc<State>,
    client_id: String,
    next_correlation_id: AtomicI32,
    requests: mpsc::Sender<(Bytes, Expected)>,
    task: AbortHandle,
}

struct State {
    address: String,
    /// Why the connection closed.
    failure: OnceLock<ClientError>,
    throttled_until: Mutex<Instant>,
    buffers: Option<ReplyBuffers>,
}

pub(super) struct EncodedRequest {
    frame: Bytes,
    api_key: i16,
    version: i16,
    correlation_id: i32,
    /// Whether the reply's header ends in tagged fields.
    flexible_header: bool,
}

/// A reply that the broker owes.
struct Expected {
    correlation_id: i32,
    patience: Duration,
    max_bytes: usize,
    opens_with_throttle: bool,
    flexible_header: bool,
    /// It is dropped once the request has left this process, or never will.
    unwritten: Option<oneshot::Sender<()>>,
    caller: oneshot::Sender<Result<Bytes, ClientError>>,
}

impl Pipeline {
    pub fn start(stream: ByteStream, address: &str, config: &ClientConfig) -> Self {
        let state = Arc::new(State {
            address: address.to_owned(),
            failure: OnceLock::new(),
            throttled_until: Mutex::new(Instant::now()),
            buffers: config.reply_buffers.clone(),
        });
        let (requests, queued) = mpsc::channel(MAX_IN_FLIGHT);
        let task = ferry_env::spawn(Arc::clone(&state).run(stream, queued)).abort_handle();
        Self {
            state,
            client_id: config.client_id.clone(),
            next_correlation_id: 0.into(),
            requests,
            task,
        }
    }

    pub fn address(&self) -> &str {
        &self.state.address
    }

    pub fn is_closed(&self) -> bool {
        self.state.failure.get().is_some() || self.requests.is_closed()
    }

    pub fn close(&self, why: &str) {
        self.state.fail(self.state.disconnected(io::Error::other(why)));
        self.task.abort();
    }

    pub fn encode<R: Request>(
        &self,
        request: &R,
        version: i16,
    ) -> Result<EncodedRequest, ClientError> {
        let correlation_id = self.next_correlation_id.fetch_add(1, Ordering::Relaxed) & i32::MAX;
        let frame = encode_request(request, version, correlation_id, &self.client_id)
            .map_err(|error| ClientError::protocol(self.address(), error))?;
        let flexible_header = R::Response::header_version(version) >= 1;
        Ok(EncodedRequest { frame, api_key: R::KEY, version, correlation_id, flexible_header })
    }

    /// Returns the reply's frame. `patience` bounds each silence rather than the whole transfer,
    /// so a large reply on a slow link gets through.
    pub async fn exchange(
        &self,
        request: EncodedRequest,
        patience: Duration,
        max_bytes: usize,
    ) -> Result<Bytes, ClientError> {
        self.enqueue(request, patience, max_bytes, None).await?.frame().await
    }

    /// Puts a request in line. `unwritten` is dropped once it is out of memory.
    pub async fn enqueue(
        &self,
        request: EncodedRequest,
        patience: Duration,
        max_bytes: usize,
        unwritten: Option<oneshot::Sender<()>>,
    ) -> Result<OwedReply, ClientError> {
        let EncodedRequest { frame, api_key, version, correlation_id, flexible_header } = request;
        tracing::trace!(api = api_key, version, to = self.address(), "sending a request");
        let (caller, reply) = oneshot::channel();
        let expected = Expected {
            correlation_id,
            patience,
            max_bytes,
            opens_with_throttle: opens_with_throttle(api_key, version),
            flexible_header,
            unwritten,
            caller,
        };
        self.requests.send((frame, expected)).await.map_err(|_| self.state.why_closed())?;
        Ok(OwedReply { reply, state: self.state.clone() })
    }
}

/// The reply to a request that is in line.
pub(super) struct OwedReply {
    reply: oneshot::Receiver<Result<Bytes, ClientError>>,
    state: Arc<State>,
}

impl OwedReply {
    pub async fn frame(self) -> Result<Bytes, ClientError> {
        self.reply.await.map_err(|_| self.state.why_closed())?
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl State {
    async fn run(
        self: Arc<Self>,
        stream: ByteStream,
        mut queued: mpsc::Receiver<(Bytes, Expected)>,
    ) {
        let (owe, mut owed) = mpsc::channel(MAX_IN_FLIGHT);
        let mut input = BufReader::new(stream.input);
        let Err(failure) = tokio::select! {
            ended = self.write_requests(stream.output, &mut queued, owe) => ended,
            ended = self.read_replies(&mut input, &mut owed) => ended,
        };
        // Set before the queues drop, since that is what wakes the callers.
        self.fail(failure);
    }

    async fn write_requests(
        &self,
        mut output: impl AsyncWrite + Unpin,
        queued: &mut mpsc::Receiver<(Bytes, Expected)>,
        owe: mpsc::Sender<Expected>,
    ) -> Result<Infallible, ClientError> {
        loop {
            let slot = owe.reserve().await.map_err(|_| self.why_closed())?;
            let (frame, mut expected) = queued.recv().await.ok_or_else(|| self.why_closed())?;
            self.wait_out_throttle().await;
            if expected.caller.is_closed() {
                continue;
            }
            let _unwritten = expected.unwritten.take();
            // From here the reader's time-out covers a write that blocks.
            slot.send(expected);
            let written = async { output.write_all(&frame).await.and(output.flush().await) };
            written.await.map_err(|error| self.fail(self.disconnected(error)))?;
        }
    }

    async fn read_replies(
        &self,
        input: &mut BufReader<impl AsyncRead + Unpin>,
        owed: &mut mpsc::Receiver<Expected>,
    ) -> Result<Infallible, ClientError> {
        loop {
            // Reading while idle notices a broker that hangs up, before a request is wasted on it.
            let expected = tokio::select! {
                biased;
                expected = owed.recv() => expected.ok_or_else(|| self.why_closed())?,
                filled = input.fill_buf() => return Err(match filled {
                    Ok([]) => self.disconnected(io::ErrorKind::UnexpectedEof.into()),
                    Ok(_) => ClientError::protocol(&self.address, "it sent bytes unasked"),
                    Err(error) => self.disconnected(error),
                }),
            };
            // A throttling broker reads nothing meanwhile, so that time is not its silence.
            self.wait_out_throttle().await;
            let reply = self.read_reply(input, &expected).await.map_err(|error| self.fail(error));
            let failure = reply.as_ref().err().cloned();
            // The caller may have been cancelled.
            let _ = expected.caller.send(reply);
            failure.map_or(Ok(()), Err)?;
        }
    }

    async fn read_reply(
        &self,
        input: &mut (impl AsyncRead + Unpin),
        expected: &Expected,
    ) -> Result<Bytes, ClientError> {
        let prefix = self.read_exactly(input, 4, expected.patience).await?;
        let length = Reader::new(&prefix, false).get::<u32>().unwrap_or_default() as usize;
        if length > expected.max_bytes {
            if prefix.starts_with(&TLS_ALERT) {
                let cause = "it speaks TLS, so it is no PLAINTEXT listener; set security.protocol to SSL or SASL_SSL";
                return Err(ClientError::rejected(&self.address, cause));
            }
            let limit = expected.max_bytes;
            let cause = format!("its reply of {length} bytes is over the limit of {limit}");
            return Err(ClientError::protocol(&self.address, cause));
        }
        let frame = self.read_exactly(input, length, expected.patience).await?;
        let mut fields = Reader::new(&frame, expected.flexible_header);
        if fields.get() != Ok(expected.correlation_id) {
            return Err(ClientError::protocol(&self.address, "its reply answers another request"));
        }
        if expected.opens_with_throttle
            && let Ok(millis @ 1..) = fields.skip_tags().and_then(|()| fields.get::<i32>())
        {
            let pause = Duration::from_millis(millis.unsigned_abs().into()).min(MAX_THROTTLE);
            tracing::debug!(address = self.address, ?pause, "throttled by a quota");
            *self.throttled_until.lock() = Instant::now() + pause;
        }
        Ok(frame)
    }

    /// The bytes go from the socket straight into their final buffer, which is never zeroed.
    async fn read_exactly(
        &self,
        input: &mut (impl AsyncRead + Unpin),
        length: usize,
        patience: Duration,
    ) -> Result<Bytes, ClientError> {
        let buffer = self.buffers.as_ref().map(|buffers| buffers.take(length));
        let mut buffer = buffer.unwrap_or_else(|| Vec::with_capacity(length)).limit(length);
        while buffer.has_remaining_mut() {
            match timeout(patience, input.read_buf(&mut buffer)).await {
                Ok(Ok(0)) => return Err(self.disconnected(io::ErrorKind::UnexpectedEof.into())),
                Ok(Ok(_)) => {}
                Ok(Err(error)) => return Err(self.disconnected(error)),
                Err(_) => {
                    let address = self.address.clone();
                    return Err(ClientError::TimedOut { address, waited: patience });
                }
            }
        }
        Ok(match &self.buffers {
            Some(buffers) => buffers.lend(buffer.into_inner()),
            None => buffer.into_inner().into(),
        })
    }

    async fn wait_out_throttle(&self) {
        let until = *self.throttled_until.lock();
        if until > Instant::now() {
            sleep_until(until).await;
        }
    }

    fn disconnected(&self, error: io::Error) -> ClientError {
        super::transport::broken(&self.address, &error)
    }

    /// Marks the connection closed before any caller hears of it, so that none reuses it.
    fn fail(&self, error: ClientError) -> ClientError {
        self.failure.get_or_init(|| error).clone()
    }

    fn why_closed(&self) -> ClientError {
        let failure = self.failure.get().cloned();
        failure.unwrap_or_else(|| self.disconnected(io::Error::other("the client is stopping")))
    }
}

/// Whether `throttle_time_ms` is the first field of the reply.
fn opens_with_throttle(api_key: i16, version: i16) -> bool {
    use ApiKey::*;
    let since = match ApiKey::try_from(api_key) {
        Ok(Metadata | OffsetCommit | OffsetFetch) => 3,
        Ok(ListOffsets | OffsetForLeaderEpoch | CreateTopics) => 2,
        Ok(Fetch | FindCoordinator | ListGroups | DescribeGroups | DeleteTopics) => 1,
        Ok(DescribeConfigs | AlterConfigs | IncrementalAlterConfigs | DeleteRecords) => 0,
        Ok(DescribeProducers | ConsumerGroupDescribe | DescribeAcls) => 0,
        _ => return false,
    };
    version >= since
}
