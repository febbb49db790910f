//! The examples, run as a user runs them.

mod small;
mod train;
