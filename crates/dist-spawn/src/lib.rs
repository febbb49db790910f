//! Starts, supervises and ends the processes of a world.
//!
//! [`supervise`] is the supervisor's side: it runs a command once per rank and returns a
//! [`Report`]. [`attach`] is a rank's side, under that supervisor or any other launcher. Both
//! take a [`Config`] and the variables as values, and keep no process-wide world.
//!
//! ```
//! use std::process::Command;
//!
//! use dist_env::Vars;
//! use dist_spawn::{Config, supervise};
//!
//! let report = supervise(&Config::new().ranks(3), &Vars::new(), || {
//!     let mut command = Command::new("sh");
//!     command.args(["-c", "test $DIST_RANK != 2"]);
//!     command
//! })?;
//! assert_eq!(report.culprit().map(|exit| exit.rank()), Some(2));
//! # Ok::<(), dist_spawn::Error>(())
//! ```

mod attach;
mod blame;
mod config;
mod devices;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod offspring;
mod output;
mod process;
mod report;
mod supervisor;
mod wait;

pub use attach::{Member, attach, attach_with};
pub use config::Config;
pub use devices::Devices;
pub use error::Error;
pub use offspring::Children;
pub use process::Bind;
pub use report::{RankExit, Report};
pub use supervisor::{supervise, supervise_self};

/// The most ranks that one supervisor starts.
pub const MAX_LOCAL_RANKS: usize = 16_384;
