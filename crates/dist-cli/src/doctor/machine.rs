//! Checks what one machine offers a job. Each transport is checked by running a real sum over it.

use std::time::{Duration, Instant};

use dist_comm::Options;
use dist_env::{Meeting, Settings, Vars, var};
use dist_rdzv::dial::Interfaces;
use dist_rdzv::{MemoryStore, StoreExchange};
use distworld::{Backend, Communicator, Devices, Op};
use rustix::process::{Resource, getrlimit};

use super::{Finding, optional};

/// `meeting` is the launcher's, if there is one.
pub fn check(meeting: Option<&Meeting>, settings: &Settings, vars: &Vars) -> Vec<Finding> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let vectors = dist_comm::vector_level();
    let mut findings = vec![
        Finding::ok("host", format!("{}, with {cpus} CPU(s) for this process", host_name())),
        Finding::ok("vector level", vectors),
        interfaces(settings),
        shared_memory(settings),
        match try_transport(Backend::Tcp) {
            Ok(()) => Finding::ok("tcp", "two ranks summed correctly over loopback"),
            Err(error) => {
                Finding::problem("tcp", error, "bring loopback up, and let it through the firewall")
            }
        },
        limits(),
        match Devices::All.resolve(vars) {
            Ok(devices) => Finding::ok("gpus", format!("{} visible", devices.len())),
            Err(dist_spawn::Error::NoGpu { reason, .. }) => {
                Finding::ok("gpus", format!("none: {reason}"))
            }
            Err(error) => Finding::problem("gpus", error, "correct CUDA_VISIBLE_DEVICES"),
        },
    ];
    findings.extend(optional::check(meeting, settings));
    findings.extend(unknown_variables(vars));
    findings
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn interfaces(settings: &Settings) -> Finding {
    const TOPIC: &str = "interfaces";
    let mut all = match if_addrs::get_if_addrs() {
        Ok(all) => all,
        Err(error) => return Finding::problem(TOPIC, error, "let this process list interfaces"),
    };
    all.retain(|interface| !interface.is_link_local());
    let list: Vec<_> = all.iter().map(|each| format!("{} {}", each.name, each.ip())).collect();
    let list = list.join(", ");
    match &settings.interface {
        Some(name) if Interfaces::read().is_ok_and(|it| it.offer(Some(name), None).is_err()) => {
            Finding::problem(
                TOPIC,
                format!("{}={name}, but the interfaces with an address are: {list}", var::IFACE),
                "set DIST_IFACE to one of those, or unset it",
            )
        }
        _ if all.iter().all(if_addrs::Interface::is_loopback) => {
            Finding::note(TOPIC, list, "a job on several hosts needs more than loopback")
        }
        _ => Finding::ok(TOPIC, list),
    }
}

fn shared_memory(settings: &Settings) -> Finding {
    const TOPIC: &str = "shared memory";
    const FIX: &str = "allow memfd_create and Unix sockets in the container's profile; until then, \
                       ranks on one host use TCP, which is slower";
    match try_transport(Backend::Shm) {
        Ok(()) => Finding::ok(TOPIC, "two ranks summed correctly; /dev/shm is not needed"),
        Err(error) if settings.backend == Some(Backend::Shm) => Finding::problem(TOPIC, error, FIX),
        Err(error) => Finding::note(TOPIC, error, FIX),
    }
}

/// Sums a megabyte between two threads of this process.
fn try_transport(backend: Backend) -> anyhow::Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let store = MemoryStore::new();
    let run_as_rank = |rank: usize| {
        let options = Options::default().backend(backend).op_timeout(TIMEOUT);
        let mut exchange = StoreExchange::new(store.clone(), rank, 2);
        let pair = Communicator::join(&mut exchange, options.deadline(Instant::now() + TIMEOUT))?;
        let mut values = vec![rank as u32 + 1; 1 << 18];
        pair.all_reduce(&mut values, Op::Sum)?;
        anyhow::ensure!(values.iter().all(|&sum| sum == 3), "two ranks got a wrong sum");
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = std::thread::Builder::new().spawn_scoped(scope, || run_as_rank(1))?;
        run_as_rank(0).and(other.join().unwrap_or_else(|_| Err(anyhow::anyhow!("a rank panicked"))))
    })
}

fn limits() -> Finding {
    let [files, processes, locked] =
        [Resource::Nofile, Resource::Nproc, Resource::Memlock].map(|kind| getrlimit(kind).current);
    let show = |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
    let text = format!(
        "open files {}, processes and threads {}, locked KiB {}",
        show(files),
        show(processes),
        show(locked.map(|bytes| bytes >> 10))
    );
    match (files, processes) {
        (Some(..1024), _) => Finding::note("limits", text, "256 ranks need `ulimit -n 1024`"),
        (_, Some(..1024)) => Finding::note("limits", text, "256 ranks need `ulimit -u 1024`"),
        _ => Finding::ok("limits", text),
    }
}

fn unknown_variables(vars: &Vars) -> Option<Finding> {
    let unknown: Vec<_> = crate::env::unknown_variables(vars).collect();
    let text = format!("set, but not read by distworld: {}", unknown.join(", "));
    (!unknown.is_empty()).then(|| Finding::note("variables", text, "check the spelling"))
}
