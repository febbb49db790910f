//! The `DIST_*` variables that tune a job under any launcher, and the types of their values.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::{ParseError, RdmaPort, Rendezvous, Result, Vars, var};

/// What the user chose. `None` leaves a setting to the next source, or to its default.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// `DIST_BACKEND`.
    pub backend: Option<Backend>,
    /// `DIST_INIT_TIMEOUT`.
    pub init_timeout: Option<Duration>,
    /// `DIST_PEER_TIMEOUT`.
    pub peer_timeout: Option<Duration>,
    /// `DIST_OP_TIMEOUT`.
    pub op_timeout: Option<Duration>,
    /// `DIST_KEY`.
    pub key: Option<Key>,
    /// `DIST_IFACE`.
    pub interface: Option<String>,
    /// `DIST_RDMA_DEVICES`.
    pub rdma_devices: Option<Vec<RdmaPort>>,
    /// `DIST_JOB_ID`.
    pub job_id: Option<JobId>,
    /// `DIST_SEED`.
    pub seed: Option<u64>,
    /// `DIST_RENDEZVOUS`.
    pub rendezvous: Option<Rendezvous>,
    /// `DIST_PMI`: whether PMI and PMIx may be used.
    pub pmi: Option<bool>,
    /// `DIST_LOG`.
    pub log: Option<LogLevel>,
}

impl Settings {
    /// The default of [`init_timeout`](Self::init_timeout).
    pub const DEFAULT_INIT_TIMEOUT: Duration = Duration::from_secs(120);
    /// The default of [`peer_timeout`](Self::peer_timeout).
    pub const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

    /// Reads every setting that `vars` holds.
    pub fn from_vars(vars: &Vars) -> Result<Self> {
        // A blank key or job id is most often a failed substitution in a script. Going on without
        // it would quietly drop the protection that the user asked for.
        for name in [var::KEY, var::JOB_ID] {
            if vars.get(name).is_some() && !vars.has(name) {
                return Err(vars.invalid(name, "this is empty; give it a value or unset it"));
            }
        }
        let op_timeout = vars.parse_with(var::OP_TIMEOUT, |text| {
            (!text.eq_ignore_ascii_case("none")).then(|| parse_timeout(text)).transpose()
        })?;
        Ok(Self {
            backend: vars.parse(var::BACKEND)?,
            init_timeout: vars.parse_with(var::INIT_TIMEOUT, parse_timeout)?,
            peer_timeout: vars.parse_with(var::PEER_TIMEOUT, parse_timeout)?,
            op_timeout: op_timeout.flatten(),
            key: vars.get(var::KEY).map(|key| Key::new(key.as_encoded_bytes().trim_ascii())),
            interface: vars.text(var::IFACE)?.map(str::to_owned),
            rdma_devices: vars
                .parse_with(var::RDMA_DEVICES, |text| text.split(',').map(str::parse).collect())?,
            job_id: vars.parse(var::JOB_ID)?,
            seed: vars.number(var::SEED)?,
            rendezvous: vars.parse(var::RENDEZVOUS)?,
            pmi: vars.parse_with(var::PMI, parse_switch)?,
            log: vars.parse_with(var::LOG, parse_log_level)?,
        })
    }

    /// These settings, with `fallback`'s wherever one is not set.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        Self {
            backend: self.backend.or(fallback.backend),
            init_timeout: self.init_timeout.or(fallback.init_timeout),
            peer_timeout: self.peer_timeout.or(fallback.peer_timeout),
            op_timeout: self.op_timeout.or(fallback.op_timeout),
            key: self.key.or(fallback.key),
            interface: self.interface.or(fallback.interface),
            rdma_devices: self.rdma_devices.or(fallback.rdma_devices),
            job_id: self.job_id.or(fallback.job_id),
            seed: self.seed.or(fallback.seed),
            rendezvous: self.rendezvous.or(fallback.rendezvous),
            pmi: self.pmi.or(fallback.pmi),
            log: self.log.or(fallback.log),
        }
    }
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" => Ok(true),
        "off" | "0" | "false" | "no" => Ok(false),
        _ => Err("expected on or off"),
    }
}

/// How much to log. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LogLevel {
    /// Nothing.
    Off,
    /// Faults that no call reports.
    Error,
    /// What may become a fault.
    Warn,
    /// The life of each world.
    Info,
    /// The steps of joining, and what the control plane hears.
    Debug,
    /// Everything.
    Trace,
}

fn parse_log_level(text: &str) -> Result<LogLevel, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "off" => Ok(LogLevel::Off),
        "error" => Ok(LogLevel::Error),
        "warn" | "warning" => Ok(LogLevel::Warn),
        "info" => Ok(LogLevel::Info),
        "debug" => Ok(LogLevel::Debug),
        "trace" => Ok(LogLevel::Trace),
        _ => Err("expected off, error, warn, info, debug or trace"),
    }
}

/// Parses a timeout: a bare number of seconds (`30`, `0.5`), or a time with units (`500ms`, `2m`).
///
/// It must be above zero and at most a year, so adding it to an `Instant` cannot overflow.
pub fn parse_timeout(text: &str) -> Result<Duration, ParseError> {
    const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
    let text = text.trim();
    let timeout =
        match text.parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => {
                // To humantime a capital M is a month, which nobody means by a timeout.
                let parsed = humantime::parse_duration(&text.to_ascii_lowercase());
                Some(parsed.map_err(|_| {
                    ParseError::new("expected seconds, or a time such as 500ms or 2m")
                })?)
            }
        };
    timeout
        .filter(|timeout| !timeout.is_zero() && *timeout <= YEAR)
        .ok_or_else(|| ParseError::new("a timeout must be above zero and at most a year"))
}

/// The transport that a world is asked to use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The best one for each pair of ranks.
    #[default]
    Any,
    /// Shared memory only.
    Shm,
    /// TCP only, even within a host. Also spelled `ring`.
    Tcp,
    /// The wire format of MLX's ring.
    MlxRing,
    /// RDMA verbs. Also spelled `jaccl`.
    Rdma,
    /// NCCL, for device buffers.
    Nccl,
}

impl Backend {
    /// Every backend.
    pub const ALL: &[Self] =
        &[Self::Any, Self::Shm, Self::Tcp, Self::MlxRing, Self::Rdma, Self::Nccl];

    /// The name that `DIST_BACKEND` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Any => "any",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::MlxRing => "mlx-ring",
            Self::Rdma => "rdma",
            Self::Nccl => "nccl",
        }
    }
}

impl FromStr for Backend {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "any" => Ok(Self::Any),
            "shm" => Ok(Self::Shm),
            "tcp" | "ring" => Ok(Self::Tcp),
            "mlx-ring" | "mlx_ring" => Ok(Self::MlxRing),
            "rdma" | "jaccl" => Ok(Self::Rdma),
            "nccl" => Ok(Self::Nccl),
            _ => Err(ParseError::new(
                "expected any, shm, tcp (or ring), mlx-ring, rdma (or jaccl) or nccl",
            )),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A job's secret. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Arc<[u8]>);

impl Key {
    /// Takes any bytes as the secret. A key that travels in `DIST_KEY` should be text.
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self(secret.as_ref().into())
    }

    /// The secret itself.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(<hidden>)")
    }
}

/// A job's name, which is always safe as one component of a path or of a store's key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(String);

impl JobId {
    /// The longest id, in bytes.
    pub const MAX_LEN: usize = 200;

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Makes an id of a launcher's own name for the job, which the user cannot always choose.
    pub(crate) fn lossy(name: &str) -> Option<Self> {
        let safe = name.replace(is_forbidden, "_");
        safe[..safe.floor_char_boundary(Self::MAX_LEN)].parse().ok()
    }
}

fn is_forbidden(c: char) -> bool {
    matches!(c, '/' | '\\') || c.is_control()
}

impl FromStr for JobId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        if matches!(text, "" | "." | "..") {
            Err(ParseError::new("a job id cannot be empty, `.` or `..`"))
        } else if text.contains(is_forbidden) {
            Err(ParseError::new("a job id cannot hold a path separator or a control character"))
        } else if text.len() > Self::MAX_LEN {
            Err(ParseError::new(format!("a job id has at most {} bytes", Self::MAX_LEN)))
        } else {
            Ok(Self(text.to_owned()))
        }
    }
}

impl AsRef<str> for JobId {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
