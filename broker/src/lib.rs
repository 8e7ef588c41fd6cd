//! A KRaft broker with cluster mirroring built in.
