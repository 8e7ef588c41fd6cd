//! Carries packets of any kind, and loses, repeats and delays them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::NodeId;
use rand::Rng;

/// The chance of each mishap, for each packet.
#[derive(Default, Clone, Copy)]
pub struct Weather {
    pub loss: f64,
    pub repetition: f64,
    pub long_delay: f64,
}

#[derive(Clone)]
pub struct Packet<P> {
    pub from: NodeId,
    pub to: NodeId,
    pub payload: P,
}

pub struct Network<P> {
    pub weather: Weather,
    /// Each from one node to another; the way back may be open.
    pub cut: BTreeSet<(NodeId, NodeId)>,
    in_flight: BTreeMap<(Duration, u64), Packet<P>>,
    sent: u64,
}

impl<P: Clone> Network<P> {
    pub fn new() -> Self {
        Self {
            weather: Weather::default(),
            cut: BTreeSet::new(),
            in_flight: BTreeMap::new(),
            sent: 0,
        }
    }

    pub fn send(&mut self, packet: Packet<P>, time: Duration, random: &mut impl Rng) {
        if self.cut.contains(&(packet.from, packet.to)) || random.random_bool(self.weather.loss) {
            return;
        }
        for _ in 0..1 + u8::from(random.random_bool(self.weather.repetition)) {
            let longest =
                if random.random_bool(self.weather.long_delay) { 4_000_000 } else { 20_000 };
            let arrival = time + Duration::from_micros(random.random_range(100..longest));
            self.sent += 1;
            self.in_flight.insert((arrival, self.sent), packet.clone());
        }
    }

    /// Keeps a packet for a receiver that cannot take it before `time`.
    pub fn hold(&mut self, packet: Packet<P>, time: Duration) {
        self.sent += 1;
        self.in_flight.insert((time, self.sent), packet);
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.keys().next().map(|(arrival, _)| *arrival)
    }

    pub fn receive(&mut self) -> Option<Packet<P>> {
        self.in_flight.pop_first().map(|(_, packet)| packet)
    }

    /// Cuts every link between these nodes and the others, both ways.
    pub fn split(&mut self, side: &[NodeId], all: &[NodeId]) {
        for other in all.iter().filter(|id| !side.contains(id)) {
            self.cut.extend(side.iter().flat_map(|id| [(*id, *other), (*other, *id)]));
        }
    }
}
