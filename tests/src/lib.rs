//! Tests that use real processes, launchers and peers.
