//! The settings that a program or `distworld run` gives for its world. This module holds and checks
//! the values, and starts nothing.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use dist_env::{Backend, Key, MAX_WORLD, Rendezvous, Settings, Vars, var};

use crate::devices::Devices;
use crate::error::Error;
use crate::limits::MAX_LOCAL_RANKS;
use crate::output::OutputOptions;
use crate::process::Bind;

/// Begins a key that supervisors made from nothing but bytes that crossed the network.
pub(crate) const EXPOSED_KEY: &str = "distworld-exposed-";

/// How to start or join a world. The default is whatever the launcher started, or else one rank.
///
/// A `DIST_*` variable overrides the matching setting, except that a device which
/// [`devices`](Self::devices) names beats `DIST_DEVICE`. Faulty values are reported by the call that
/// uses the config. The settings from [`bind`](Self::bind) on concern only our own
/// supervisor, and are ignored under another launcher.
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    pub(crate) ranks: Option<usize>,
    default_ranks: Option<usize>,
    pub(crate) devices: Option<Devices>,
    job_id: Option<String>,
    settings: Settings,
    pub(crate) bind: Bind,
    pub(crate) output: OutputOptions,
    pub(crate) max_restarts: usize,
    pub(crate) min_ranks: Option<usize>,
    grace: Option<Duration>,
    /// The number of nodes, and this one's index.
    pub(crate) nodes: Option<(usize, usize)>,
    pub(crate) env: Vec<(OsString, OsString)>,
    /// Ranks whose death by SIGKILL is part of a test.
    pub(crate) victims: Vec<usize>,
}

impl Config {
    pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(5);

    /// The default config.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of ranks; with [`nodes`](Self::nodes), those of this node. It is an error if a
    /// launcher started another number. `None` leaves it open, as an optional flag would.
    pub fn ranks(mut self, ranks: impl Into<Option<usize>>) -> Self {
        self.ranks = ranks.into();
        self
    }

    /// The number of ranks to start when no launcher, [`ranks`](Self::ranks) or
    /// [`devices`](Self::devices) gives one.
    pub fn default_ranks(mut self, ranks: usize) -> Self {
        self.default_ranks = Some(ranks);
        self
    }

    /// The devices of each node, with a rank for each.
    pub fn devices(mut self, devices: Devices) -> Self {
        self.devices = Some(devices);
        self
    }

    /// The job's name: 1 to 200 bytes, with no `/`, `\` or control character, and not `.` or `..`.
    pub fn job_id(mut self, id: impl Into<String>) -> Self {
        self.job_id = Some(id.into());
        self
    }

    /// The seed that every rank reads.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Where the ranks meet, in place of the launcher's way.
    pub fn rendezvous(mut self, rendezvous: Rendezvous) -> Self {
        self.settings.rendezvous = Some(rendezvous);
        self
    }

    /// The transport to insist on.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.settings.backend = Some(backend);
        self
    }

    /// The deadline for joining as a whole. The default is 120 s, or 600 s where processes start apart.
    pub fn init_timeout(mut self, timeout: Duration) -> Self {
        self.settings.init_timeout = Some(timeout);
        self
    }

    /// How long a peer may stay silent before it counts as lost; 30 s by default.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.settings.peer_timeout = Some(timeout);
        self
    }

    /// The deadline for one operation; none by default.
    pub fn op_timeout(mut self, timeout: Duration) -> Self {
        self.settings.op_timeout = Some(timeout);
        self
    }

    /// A secret that every rank must prove that it knows. It cannot be blank.
    pub fn key(mut self, key: Key) -> Self {
        self.settings.key = Some(key);
        self
    }

    /// Whether to encrypt and authenticate the TCP traffic between processes. That needs a
    /// [`key`](Self::key), unless this config starts the ranks on one host. A supervisor that is another
    /// program must be given `DIST_ENCRYPT` itself.
    pub fn encrypt(mut self, is_on: bool) -> Self {
        self.settings.encrypt = Some(is_on);
        self
    }

    /// The network interfaces on which ranks listen, written as in `DIST_IFACE`.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.settings.interface = Some(name.into());
        self
    }

    /// With `false`, leaves PMI and PMIx untouched for a later `MPI_Init`. Under `mpirun` the
    /// ranks then need a [`rendezvous`](Self::rendezvous), except under Open MPI on one host.
    pub fn pmi(mut self, allowed: bool) -> Self {
        self.settings.pmi = Some(allowed);
        self
    }

    /// Whether to pin ranks to CPUs.
    pub fn bind(mut self, bind: Bind) -> Self {
        self.bind = bind;
        self
    }

    /// Starts each line of output with its rank, as `[2] `.
    pub fn prefix_output(mut self, prefix: bool) -> Self {
        self.output.prefix = prefix;
        self
    }

    /// Also writes each rank's output to `rank-N.log` in this folder.
    pub fn log_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.output.log_dir = Some(dir.into());
        self
    }

    /// After a failure, starts all ranks again, up to this many times.
    pub fn max_restarts(mut self, restarts: usize) -> Self {
        self.max_restarts = restarts;
        self
    }

    /// Lets the job live on while this many ranks do, over all nodes, so that survivors can
    /// `shrink`. It succeeds if as many exit with code 0. By default the first failure ends it.
    pub fn min_ranks(mut self, ranks: impl Into<Option<usize>>) -> Self {
        self.min_ranks = ranks.into();
        self
    }

    /// How long ranks have between SIGTERM and SIGKILL; 5 s by default.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = Some(grace);
        self
    }

    /// Makes this supervisor node `index` of `count`. They meet at the
    /// [`rendezvous`](Self::rendezvous), and their ranks form one world.
    pub fn nodes(mut self, count: usize, index: usize) -> Self {
        self.nodes = Some((count, index));
        self
    }

    /// Sets a variable in every rank's environment.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// For `distworld::testing`: supervises from inside a test runner, leaving its signals
    /// and input alone. The job goes on when one of `victims` is killed.
    #[doc(hidden)]
    pub fn inside_test(mut self, victims: Vec<usize>) -> Self {
        (self.output.prefix, self.output.for_tests) = (true, true);
        self.victims = victims;
        self
    }

    pub(crate) fn grace_period(&self) -> Duration {
        // Bounded, so that adding it to an `Instant` cannot overflow.
        self.grace.unwrap_or(Self::DEFAULT_GRACE).min(Duration::from_secs(u32::MAX.into()))
    }

    /// Checks the config, and merges it with the variables, which win.
    #[doc(hidden)]
    pub fn settings(&self, vars: &Vars) -> Result<Settings, Error> {
        let refuse = |why: String| Err(Error::config(why));
        let mut own = self.settings.clone();
        if let Some(id) = &self.job_id {
            own.job_id = Some(id.parse().map_err(|why| Error::config(format!("{id:?}: {why}")))?);
        }
        if own.key.as_ref().is_some_and(|key| is_blank(key.as_bytes())) {
            return refuse("the key is empty, and would protect nothing".into());
        }
        let timeouts =
            [("init", own.init_timeout), ("peer", own.peer_timeout), ("op", own.op_timeout)];
        for (name, timeout) in timeouts.into_iter().filter_map(|(name, t)| Some((name, t?))) {
            if let Err(why) = dist_env::parse_timeout(&timeout.as_secs_f64().to_string()) {
                return refuse(format!("the {name} timeout is {timeout:?}: {why}"));
            }
        }
        if self.ranks.or(self.default_ranks) == Some(0) {
            return refuse("a world needs at least one rank".into());
        }
        if self.min_ranks == Some(0) {
            return refuse("the minimum of ranks must be at least 1".into());
        }
        if let Some((count, index)) = self.nodes
            && (index >= count || count > MAX_WORLD)
        {
            return refuse(format!(
                "there is no node {index} among {count}: nodes count from 0, and a job has 1 to \
                 {MAX_WORLD}"
            ));
        }
        // `DIST_OP_TIMEOUT=none` parses to `None`, so the merge below would fall back to the
        // config's timeout. The variable must win, so drop that timeout whenever it is set.
        if vars.get(var::OP_TIMEOUT).is_some_and(|value| !is_blank(value.as_encoded_bytes())) {
            own.op_timeout = None;
        }
        let settings = Settings::from_vars(vars)?.or(own);
        let is_exposed = |key: &Key| key.as_bytes().starts_with(EXPOSED_KEY.as_bytes());
        if settings.encrypt == Some(true) && settings.key.as_ref().is_some_and(is_exposed) {
            return refuse(
                "DIST_ENCRYPT is on, but the supervisors agreed on this rank's key in the clear; give \
                 each of them DIST_ENCRYPT=on and the same DIST_KEY"
                    .into(),
            );
        }
        Ok(settings)
    }

    /// One entry for each rank that a supervisor would start here: its device, if any.
    pub(crate) fn local_devices(&self, vars: &Vars) -> Result<Vec<Option<usize>>, Error> {
        let Some(devices) = &self.devices else {
            let ranks = self.ranks.or(self.default_ranks).unwrap_or(1);
            if ranks > MAX_LOCAL_RANKS {
                return Err(Error::config(format!(
                    "{ranks} ranks are too many: one node runs at most {MAX_LOCAL_RANKS}"
                )));
            }
            let mut vars = vars.clone();
            if ranks > 1 {
                // `DIST_DEVICE` is meant for one process. Left in, it would put every rank on that
                // one device.
                vars.remove(var::DEVICE);
            }
            return (0..ranks).map(|rank| Ok(dist_env::device_for(Some(rank), &vars)?)).collect();
        };
        let list = devices.resolve(vars)?;
        match self.ranks {
            Some(ranks) if ranks != list.len() => Err(Error::config(format!(
                "{ranks} rank(s) were asked for, but the devices `{devices}` make {}; give only \
                 one of the two",
                list.len()
            ))),
            _ => Ok(list.into_iter().map(Some).collect()),
        }
    }
}

fn is_blank(text: &[u8]) -> bool {
    text.trim_ascii().is_empty()
}

/// Shows the names of added variables but not their values, which may be secret.
impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config")
            .field("ranks", &self.ranks)
            .field("default_ranks", &self.default_ranks)
            .field("devices", &self.devices)
            .field("job_id", &self.job_id)
            .field("settings", &self.settings)
            .field("bind", &self.bind)
            .field("output", &self.output)
            .field("max_restarts", &self.max_restarts)
            .field("min_ranks", &self.min_ranks)
            .field("grace", &self.grace_period())
            .field("nodes", &self.nodes)
            .field("env", &self.env.iter().map(|(name, _)| name).collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faulty_values_are_refused_by_name() {
        let new = Config::new;
        for (config, why) in [
            (new().ranks(0), "at least one rank"),
            (new().ranks(usize::MAX), "too many"),
            (new().min_ranks(0), "minimum of ranks"),
            (new().job_id(".."), "job id"),
            (new().job_id("a/b"), "separator"),
            (new().init_timeout(Duration::MAX), "init timeout"),
            (new().peer_timeout(Duration::ZERO), "peer timeout"),
            (new().key(Key::new("")), "key is empty"),
            (new().key(Key::new("\n")), "key is empty"),
            (new().nodes(2, 2), "no node 2 among 2"),
            (new().ranks(3).devices(Devices::Count(2)), "make 2"),
        ] {
            let vars = Vars::new();
            let error =
                config.settings(&vars).and_then(|_| config.local_devices(&vars)).unwrap_err();
            assert!(error.to_string().contains(why), "{config:?}: {error}");
        }
    }

    #[test]
    fn the_variable_can_lift_the_operation_timeout() {
        let config = Config::new().op_timeout(Duration::from_secs(3));
        for (text, seconds) in [("None", None), ("7", Some(7)), (" ", Some(3))] {
            let settings = config.settings(&Vars::from_iter([(var::OP_TIMEOUT, text)])).unwrap();
            assert_eq!(settings.op_timeout, seconds.map(Duration::from_secs), "{text:?}");
        }
    }

    #[test]
    fn debug_shows_no_secret() {
        let config = Config::new().key(Key::new("hunter2")).env("TOKEN", "hunter2");
        let shown = format!("{config:?}");
        assert!(shown.contains("Key(<hidden>)") && !shown.contains("hunter2"), "{shown}");
    }
}
