//! Prints the libraries' `tracing` events when `DIST_LOG` asks for them.

use std::fmt;

use dist_env::{LogLevel, Settings, Vars};
use dist_rdzv::guest::UnlockedStderr;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::prelude::*;

/// Installs a subscriber that prints on stderr, if `DIST_LOG` asks for one. Does nothing if the
/// program has a subscriber of its own, which gets the events anyway. Faulty variables are ignored
/// here, since joining reports them.
pub fn start_logs() {
    let level = match Settings::from_vars(&Vars::from_process()).ok().and_then(|all| all.log) {
        None | Some(LogLevel::Off) => return,
        Some(LogLevel::Error) => LevelFilter::ERROR,
        Some(LogLevel::Warn) => LevelFilter::WARN,
        Some(LogLevel::Info) => LevelFilter::INFO,
        Some(LogLevel::Debug) => LevelFilter::DEBUG,
        Some(_) => LevelFilter::TRACE,
    };
    let printer = tracing_subscriber::fmt::layer()
        .with_writer(|| UnlockedStderr)
        .with_timer(TimeAndPid)
        .with_ansi(false);
    let ours = Targets::new().with_targets([("dist_", level), ("distworld", level)]);
    let _ = tracing_subscriber::registry().with(printer).with(ours).try_init();
}

/// Starts a log line with the time and the process id. The ranks of a host share one stderr, so the
/// id tells their lines apart.
struct TimeAndPid;

impl FormatTime for TimeAndPid {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        SystemTime.format_time(line)?;
        write!(line, " pid {}", std::process::id())
    }
}
