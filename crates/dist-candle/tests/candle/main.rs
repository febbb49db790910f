//! The adapter against candle on one process. Ranks are threads.

mod collectives;
mod training;
