//! The finished program of `docs/tutorial.md`, which is that page's last block of Rust.

include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
