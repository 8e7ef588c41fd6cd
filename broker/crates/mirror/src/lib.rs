//! Cluster mirroring's decisions as state machines.
