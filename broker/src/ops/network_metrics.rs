//! The metrics of the limits that connections share.

use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::network::NetworkLimits;

/// Adds the readings of this moment.
pub(super) fn register(registry: &mut Registry, limits: &NetworkLimits) {
    let NetworkLimits { slots, memory, stalled, .. } = limits;
    let gauges = [
        ("connections", "Open connections from clients and nodes", slots.open()),
        ("max_client_connections", "Clients that ulimit -n has room for", slots.max_clients()),
        ("network_memory_bytes", "Reserved for large requests and replies", memory.reserved()),
        ("network_memory_waiters", "Requests and replies that wait for memory", memory.waiters()),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    let help = "New connections that found no place, by limit";
    registry.register("refused_connections", help, slots.refused.clone());
    let help = "Idle connections closed to make room";
    registry.register("evicted_connections", help, slots.evicted.clone());
    let help = "Connections closed for sending or reading too slowly";
    registry.register("stalled_connections", help, stalled.clone());
}
