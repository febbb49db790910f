//! Collectives and messages between ranks, over shared memory and TCP.
