//! Connections that behave as TCP's do. Bytes arrive in order and late, wait while a link is cut,
//! and are lost only with their whole connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use ferry_env::simulation::ByteStream;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::process::{Host, Process};
use super::{elapsed, latency};

type Accepting = (Arc<Process>, mpsc::UnboundedSender<(ByteStream, SocketAddr)>);

#[derive(Default)]
struct Links {
    /// Each goes from one host to another. The way back may be open.
    cut: BTreeSet<(Host, Host)>,
    /// These have no power, so they do not even refuse a connection.
    unplugged: BTreeSet<Host>,
    listeners: BTreeMap<SocketAddr, Accepting>,
    pipes: Vec<Weak<Mutex<Pipe>>>,
    digest: DefaultHasher,
}

static LINKS: LazyLock<Mutex<Links>> = LazyLock::new(Mutex::default);
static MENDED: Notify = Notify::const_new();

fn is_open(from: Host, to: Host) -> bool {
    let links = LINKS.lock();
    !links.cut.contains(&(from, to))
        && !links.unplugged.contains(&from)
        && !links.unplugged.contains(&to)
}

/// Stands for when each write was made, and how large it was.
pub fn digest() -> u64 {
    LINKS.lock().digest.finish()
}

pub fn cut(from: Host, to: Host) {
    LINKS.lock().cut.insert((from, to));
}

pub fn mend_all() {
    LINKS.lock().cut.clear();
    wake_all();
}

pub fn unplug(host: Host) {
    LINKS.lock().unplugged.insert(host);
}

pub fn plug_in(host: Host) {
    if LINKS.lock().unplugged.remove(&host) {
        reset(host, 1.0);
        wake_all();
    }
}

/// Breaks each direction of each of the host's connections, with this chance.
pub fn reset(host: Host, chance: f64) {
    for pipe in pipes() {
        let mut pipe = pipe.lock();
        if (pipe.from == host || pipe.to == host) && rand::random_bool(chance) {
            pipe.is_reset = true;
            pipe.wake();
        }
    }
}

fn pipes() -> Vec<Arc<Mutex<Pipe>>> {
    let mut links = LINKS.lock();
    links.pipes.retain(|pipe| pipe.strong_count() > 0);
    links.pipes.iter().filter_map(Weak::upgrade).collect()
}

fn wake_all() {
    pipes().iter().for_each(|pipe| pipe.lock().wake());
    MENDED.notify_waiters();
}

pub(super) fn listen(
    process: Arc<Process>,
    port: u16,
) -> mpsc::UnboundedReceiver<(ByteStream, SocketAddr)> {
    let (sender, incoming) = mpsc::unbounded_channel();
    LINKS.lock().listeners.insert((process.host.ip(), port).into(), (process, sender));
    incoming
}

pub(super) async fn connect(
    caller: Option<Arc<Process>>,
    address: SocketAddr,
) -> io::Result<ByteStream> {
    let from = caller.as_ref().map_or(Host::CLIENTS, |process| process.host);
    let to = Host::at(address.ip());
    sleep(latency()).await;
    while !(is_open(from, to) && is_open(to, from)) {
        MENDED.notified().await;
    }
    let listener = LINKS.lock().listeners.get(&address).cloned();
    let (callee, accepting) =
        listener.filter(|(it, _)| !it.is_dead()).ok_or(ErrorKind::ConnectionRefused)?;
    let (request_input, request_output) = pipe(caller, from, to);
    let (reply_input, reply_output) = pipe(Some(callee), to, from);
    let theirs = ByteStream { input: Box::new(request_input), output: Box::new(reply_output) };
    accepting.send((theirs, (from.ip(), 0).into())).map_err(|_| ErrorKind::ConnectionRefused)?;
    Ok(ByteStream { input: Box::new(reply_input), output: Box::new(request_output) })
}

/// One direction of a connection.
struct Pipe {
    from: Host,
    to: Host,
    /// Each write, with the time of its arrival. An empty one ends the stream.
    in_flight: VecDeque<(Instant, Bytes)>,
    is_reset: bool,
    reader: Option<Waker>,
}

impl Pipe {
    fn wake(&mut self) {
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    fn push(&mut self, bytes: Bytes) {
        (elapsed(), bytes.len()).hash(&mut LINKS.lock().digest);
        self.in_flight.push_back((Instant::now() + latency(), bytes));
        self.wake();
    }
}

fn pipe(writer: Option<Arc<Process>>, from: Host, to: Host) -> (Input, Output) {
    let pipe = Pipe { from, to, in_flight: VecDeque::new(), is_reset: false, reader: None };
    let pipe = Arc::new(Mutex::new(pipe));
    LINKS.lock().pipes.push(Arc::downgrade(&pipe));
    (
        Input { pipe: pipe.clone(), arrival: Box::pin(sleep_until(Instant::now())) },
        Output { pipe, writer },
    )
}

struct Input {
    pipe: Arc<Mutex<Pipe>>,
    arrival: Pin<Box<Sleep>>,
}

impl AsyncRead for Input {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { pipe, arrival } = self.get_mut();
        let pipe = &mut *pipe.lock();
        if pipe.is_reset {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        pipe.reader = Some(context.waker().clone());
        let next = pipe.in_flight.front_mut().filter(|_| is_open(pipe.from, pipe.to));
        let Some((arrives_at, bytes)) = next else { return Poll::Pending };
        if *arrives_at > Instant::now() {
            arrival.as_mut().reset(*arrives_at);
            ready!(arrival.as_mut().poll(context));
        }
        let is_end = bytes.is_empty();
        buffer.put_slice(&bytes.split_to(bytes.len().min(buffer.remaining())));
        if bytes.is_empty() && !is_end {
            pipe.in_flight.pop_front();
        }
        Poll::Ready(Ok(()))
    }
}

struct Output {
    pipe: Arc<Mutex<Pipe>>,
    writer: Option<Arc<Process>>,
}

impl AsyncWrite for Output {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !bytes.is_empty() && self.writer.as_ref().is_none_or(|writer| !writer.is_dead()) {
            self.pipe.lock().push(Bytes::copy_from_slice(bytes));
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.pipe.lock().push(Bytes::new());
    }
}
