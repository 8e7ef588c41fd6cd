//! Loopback ports that stay ours while a server starts, dies and starts again.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

/// Below the range from which kernels pick ports, so that no connection takes one by chance.
const CANDIDATES: Range<u16> = 20_000..32_000;
const ATTEMPTS: usize = 1_000;

/// A TCP port that no other test, in this process or another, uses until it is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock. The kernel frees it however we end.
    _claim: UdpSocket,
}

impl Port {
    pub fn claim() -> Result<Self> {
        let try_claim = |number| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim: claim })
        };
        (0..ATTEMPTS)
            .find_map(|_| try_claim(rand::random_range(CANDIDATES)))
            .with_context(|| format!("no free loopback port in {CANDIDATES:?}"))
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// As `127.0.0.1:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}
