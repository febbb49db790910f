//! Starts, supervises and ends the processes of a world. A *supervisor* is distworld's own
//! launcher: a process that starts a node's ranks, forwards their output and signals, and ends them
//! together.
//!
//! [`supervise`] is the supervisor's side: it runs a command once per rank and returns a
//! [`Report`]. [`attach`] is a rank's side, under that supervisor or any other launcher. Both
//! take a [`Config`] and the variables as values, and keep no process-wide world. Ranks inherit
//! this process's real environment, whatever those variables hold.
//!
//! ```
//! use std::process::Command;
//!
//! use dist_spawn::dist_env::Vars;
//! use dist_spawn::{Config, supervise};
//!
//! let report = supervise(&Config::new().ranks(3), &Vars::new(), |rank| {
//!     let mut command = Command::new("sh");
//!     command.args(["-c", if rank == 2 { "exit 1" } else { "echo $DIST_RANK" }]);
//!     command
//! })?;
//! assert_eq!(report.culprit().map(|exit| exit.rank()), Some(2));
//! # Ok::<(), dist_spawn::Error>(())
//! ```

mod blame;
mod config;
mod devices;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod inherit;
mod launched;
mod limits;
mod member;
mod options;
mod output;
mod process;
mod report;
mod signals;
mod spawn;
#[doc(hidden)]
pub mod ssh;
mod supervisor;
mod util;
mod wait;

pub use config::Config;
pub use devices::Devices;
pub use error::Error;
pub use member::{Member, attach, attach_with};
pub use process::Bind;
pub use report::{RankExit, Report};
pub use spawn::Children;
pub use supervisor::{supervise, supervise_self};
pub use {dist_comm, dist_env};
#[doc(hidden)]
pub use {launched::is_task, limits::MAX_LOCAL_RANKS, output::warn};
