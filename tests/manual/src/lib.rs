//! The pages of the manual, as documentation, so that `cargo test` compiles and runs their code.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
