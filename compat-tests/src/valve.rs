//! A loopback proxy that can hold a copy still at a chosen point, or put it far from its source.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{LongLink, NarrowLinks, Port};

const CHUNK_BYTES: usize = 64 * 1024;

#[derive(Debug, Clone)]
enum Link {
    Long(LongLink),
    Narrow(NarrowLinks),
}

/// Stands before each broker of a cluster. It starts open.
#[derive(Debug)]
pub struct Valve {
    allowance: watch::Sender<usize>,
    link: watch::Sender<Option<Link>>,
    /// Each change closes all connections. While it is true, new ones are closed too.
    breaks: watch::Sender<bool>,
    accepted: Arc<AtomicUsize>,
    ports: Vec<Port>,
    proxies: JoinSet<()>,
}

impl Valve {
    pub(crate) fn new() -> Self {
        let allowance = watch::Sender::new(usize::MAX);
        Self {
            allowance,
            link: watch::Sender::new(None),
            breaks: watch::Sender::new(false),
            accepted: Arc::default(),
            ports: Vec::new(),
            proxies: JoinSet::new(),
        }
    }

    /// Returns the address that now leads to `broker`.
    pub(crate) async fn stand_before(&mut self, broker: String) -> Result<String> {
        let port = Port::claim()?;
        let address = port.address();
        let listener = TcpListener::bind(&address).await?;
        let (allowance, link) = (self.allowance.subscribe(), self.link.subscribe());
        let mut breaks = self.breaks.subscribe();
        let accepted = self.accepted.clone();
        self.ports.push(port);
        self.proxies.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let client = tokio::select! {
                    Ok((client, _)) = listener.accept() => client,
                    Ok(()) = breaks.changed() => {
                        connections.abort_all();
                        continue;
                    }
                    else => return,
                };
                if *breaks.borrow() {
                    continue;
                }
                accepted.fetch_add(1, Ordering::Relaxed);
                while connections.try_join_next().is_some() {}
                match link.borrow().clone() {
                    Some(Link::Long(link)) => connections.spawn(link.relay(client, broker.clone())),
                    Some(Link::Narrow(link)) => {
                        connections.spawn(link.relay(client, broker.clone()))
                    }
                    None => connections.spawn(relay(client, broker.clone(), allowance.clone())),
                };
            }
        });
        Ok(address)
    }

    /// A client that starts here reaches every broker through the valve.
    pub fn bootstrap(&self) -> String {
        self.ports.iter().map(Port::address).collect::<Vec<_>>().join(",")
    }

    /// How many connections it has let through.
    pub fn connections(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }

    /// Each connection, old or new, stalls once it has received `bytes` in all. So a bulk copy
    /// stops, most likely in the middle of a response, while small requests still get answers.
    pub fn limit_each_connection(&self, bytes: usize) {
        self.allowance.send_replace(bytes);
    }

    /// New connections cross this link, and have no limit.
    pub fn lengthen(&self, link: LongLink) {
        self.link.send_replace(Some(Link::Long(link)));
    }

    /// New connections share their client's link, and have no limit.
    pub fn narrow(&self, links: NarrowLinks) {
        self.link.send_replace(Some(Link::Narrow(links)));
    }

    /// Closes every connection, with whatever is on its way.
    pub fn break_connections(&self) {
        self.breaks.send_replace(false);
    }

    /// Closes every connection, and each new one until [`Self::break_connections`].
    pub fn cut(&self) {
        self.breaks.send_replace(true);
    }

    pub fn open(&self) {
        self.limit_each_connection(usize::MAX);
    }
}

/// Ends, closing both sides, when either does.
async fn relay(
    mut client: TcpStream,
    broker: String,
    mut allowance: watch::Receiver<usize>,
) -> Result<()> {
    let mut broker = TcpStream::connect(broker).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_broker, mut to_broker) = broker.split();
    let responses = async {
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut passed = 0;
        loop {
            let allowed = *allowance.wait_for(|allowed| *allowed > passed).await? - passed;
            let length = from_broker.read(&mut chunk[..allowed.min(CHUNK_BYTES)]).await?;
            if length == 0 {
                return Ok(());
            }
            to_client.write_all(&chunk[..length]).await?;
            passed += length;
        }
    };
    tokio::select! {
        ended = responses => ended,
        ended = tokio::io::copy(&mut from_client, &mut to_broker) => Ok(ended.map(drop)?),
    }
}
