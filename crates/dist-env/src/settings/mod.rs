//! The `DIST_*` variables that tune a job under any launcher, and the types of their values.

mod backend;
mod job_id;
mod key;
mod log_level;
mod timeout;

use std::time::Duration;

pub use self::backend::Backend;
pub use self::job_id::JobId;
pub use self::key::Key;
pub use self::log_level::LogLevel;
pub use self::timeout::parse_timeout;
use crate::device::chosen_device;
use crate::error::{ParseError, Result};
use crate::meeting::{Endpoint, Rendezvous, parse_port};
use crate::rdma::{self, RdmaPort};
use crate::var;
use crate::vars::Vars;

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
    /// `DIST_OP_TIMEOUT`. Its value `none` also gives `None`.
    pub op_timeout: Option<Duration>,
    /// `DIST_KEY`.
    pub key: Option<Key>,
    /// `DIST_ENCRYPT`.
    pub encrypt: Option<bool>,
    /// `DIST_LISTEN`. A port alone has the host `0.0.0.0`.
    pub listen: Option<Endpoint>,
    /// `DIST_JOIN`.
    pub join: Option<Vec<Endpoint>>,
    /// `DIST_IFACE`.
    pub interface: Option<String>,
    /// `DIST_RDMA_DEVICES`.
    pub rdma_devices: Option<Vec<RdmaPort>>,
    /// `DIST_RDMA_TRAFFIC_CLASS`.
    pub rdma_traffic_class: Option<u8>,
    /// `DIST_RDMA_SERVICE_LEVEL`.
    pub rdma_service_level: Option<u8>,
    /// `DIST_RDMA_PARTITION_KEY`.
    pub rdma_partition_key: Option<u16>,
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
        // The device is no setting, but a supervisor replaces it and would never see the fault.
        chosen_device(vars)?;
        let op_timeout = vars.parse_with(var::OP_TIMEOUT, |text| {
            (!text.eq_ignore_ascii_case("none")).then(|| parse_timeout(text)).transpose()
        })?;
        Ok(Self {
            backend: vars.parse(var::BACKEND)?,
            init_timeout: vars.parse_with(var::INIT_TIMEOUT, parse_timeout)?,
            peer_timeout: vars.parse_with(var::PEER_TIMEOUT, parse_timeout)?,
            op_timeout: op_timeout.flatten(),
            key: vars.get(var::KEY).map(|key| Key::new(key.as_encoded_bytes())),
            encrypt: vars.parse_with(var::ENCRYPT, parse_switch)?,
            listen: vars.parse_with(var::LISTEN, parse_listen)?,
            join: vars.parse_with(var::JOIN, parse_join)?,
            interface: vars.text(var::IFACE)?.map(str::to_owned),
            rdma_devices: vars
                .parse_with(var::RDMA_DEVICES, |text| text.split(',').map(str::parse).collect())?,
            rdma_traffic_class: vars
                .parse_with(var::RDMA_TRAFFIC_CLASS, |text| rdma::parse_field(text, u8::MAX))?,
            rdma_service_level: vars
                .parse_with(var::RDMA_SERVICE_LEVEL, |text| rdma::parse_field(text, 15))?,
            rdma_partition_key: vars
                .parse_with(var::RDMA_PARTITION_KEY, rdma::parse_partition_key)?,
            job_id: vars.parse(var::JOB_ID)?,
            seed: vars.number(var::SEED)?,
            rendezvous: vars.parse(var::RENDEZVOUS)?,
            pmi: vars.parse_with(var::PMI, parse_switch)?,
            log: vars.parse(var::LOG)?,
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
            encrypt: self.encrypt.or(fallback.encrypt),
            listen: self.listen.or(fallback.listen),
            join: self.join.or(fallback.join),
            interface: self.interface.or(fallback.interface),
            rdma_devices: self.rdma_devices.or(fallback.rdma_devices),
            rdma_traffic_class: self.rdma_traffic_class.or(fallback.rdma_traffic_class),
            rdma_service_level: self.rdma_service_level.or(fallback.rdma_service_level),
            rdma_partition_key: self.rdma_partition_key.or(fallback.rdma_partition_key),
            job_id: self.job_id.or(fallback.job_id),
            seed: self.seed.or(fallback.seed),
            rendezvous: self.rendezvous.or(fallback.rendezvous),
            pmi: self.pmi.or(fallback.pmi),
            log: self.log.or(fallback.log),
        }
    }
}

fn parse_listen(text: &str) -> Result<Endpoint, ParseError> {
    match text.trim_start_matches(':') {
        port if !port.contains(':') => {
            Ok(Endpoint { host: "0.0.0.0".into(), port: parse_port(port)? })
        }
        _ => text.parse(),
    }
}

/// A list that a script has joined may end with a comma, or have a line for each address.
fn parse_join(text: &str) -> Result<Vec<Endpoint>, ParseError> {
    let items = text.split([',', '\n']).filter(|item| !item.trim().is_empty());
    let listeners = items.map(str::parse).collect::<Result<Vec<_>, _>>()?;
    (!listeners.is_empty())
        .then_some(listeners)
        .ok_or_else(|| ParseError::new("expected HOST:PORT"))
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" => Ok(true),
        "off" | "0" | "false" | "no" => Ok(false),
        _ => Err("expected on or off"),
    }
}
