//! A test's ranks as real processes: copies of the test program that run just this test.
//!
//! The test runner names each test's thread after the test, and that name tells a copy which test
//! to run. Results come back as files in a temporary folder. A copy runs the test from its start,
//! so it first reaches the test's earlier calls; the folder also holds their results (the
//! *history*), which the copy returns rather than start those worlds again.

use std::cell::RefCell;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use dist_env::{Settings, Vars, var};
use dist_spawn::Config;
use rustix::process::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{TestError, World, describe_panic};
use crate::comm::Comm;

/// Each rank's encoded result, or why the call failed.
type CallResult = Result<Vec<Option<Vec<u8>>>, String>;

thread_local! {
    /// The results of the calls that this thread's test has made.
    static HISTORY: RefCell<Vec<CallResult>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn run<T: Serialize + DeserializeOwned>(
    plan: &World,
    settings: &Settings,
    body: impl FnOnce(Comm) -> T,
) -> Result<Vec<Option<T>>, TestError> {
    let outcome = match std::env::var_os(var::TEST_CASE).map(PathBuf::from) {
        None => supervise(plan, settings).map_err(|failure| failure.to_string()),
        Some(folder) => {
            let history: Vec<CallResult> =
                postcard::from_bytes(&fs::read(folder.join("history"))?)?;
            match history.into_iter().nth(HISTORY.with_borrow(Vec::len)) {
                Some(earlier) => earlier,
                None => run_as_rank(plan, &folder, body),
            }
        }
    };
    HISTORY.with_borrow_mut(|history| history.push(outcome.clone()));
    let decode = |bytes: Vec<u8>| {
        postcard::from_bytes(&bytes).map_err(|error| format!("cannot decode a result: {error}"))
    };
    outcome?.into_iter().map(|bytes| Ok(bytes.map(decode).transpose()?)).collect()
}

fn supervise(plan: &World, settings: &Settings) -> Result<Vec<Option<Vec<u8>>>, TestError> {
    let thread = std::thread::current();
    let test = thread.name().filter(|&name| name != "main").ok_or(
        "`testing::processes` must be called on the thread of a #[test]; use `testing::threads` \
         in a doctest",
    )?;
    let folder = tempfile::Builder::new().prefix("distworld-test-").tempdir()?;
    let history = HISTORY.with_borrow(postcard::to_stdvec)?;
    fs::write(folder.path().join("history"), history)?;

    let config = Config::new()
        .ranks(plan.ranks)
        .seed(plan.faults.seed)
        .backend(settings.backend.unwrap_or_default())
        .init_timeout(settings.init_timeout.unwrap_or(World::DEFAULT_TIMEOUT))
        .encrypt(settings.encrypt == Some(true))
        .env(var::TEST_CASE, folder.path())
        .inside_test(plan.victims());
    let config = settings.op_timeout.into_iter().fold(config, Config::op_timeout);
    let program = std::env::current_exe()?;
    let report = dist_spawn::supervise(&config, &Vars::new(), |_rank| {
        let mut command = Command::new(&program);
        command.args(["--exact", "--include-ignored", "--nocapture", "--quiet", "--", test]);
        command
    })?;

    let read =
        |kind: &str, rank: usize| fs::read(folder.path().join(format!("{kind}-{rank}"))).ok();
    if !report.success() {
        let message = report.culprit().and_then(|culprit| read("failure", culprit.rank()));
        let message = message.map(|text| String::from_utf8_lossy(&text).into_owned());
        return Err(message.unwrap_or_else(|| report.to_string()).into());
    }
    let result = |exit: &dist_spawn::RankExit| match read("result", exit.rank()) {
        None if exit.status().success() => Err(TestError::from(format!(
            "rank {} exited with code 0 but gave no result: either it called `exit`, or the test \
             {test:?} did not reach this call when it was run again",
            exit.rank()
        ))),
        bytes => Ok(bytes),
    };
    report.ranks().iter().map(result).collect()
}

/// Runs `body` as one rank, saves its result, and exits. It never returns, since the rest of the
/// test runs only in the process that started the ranks.
fn run_as_rank<T: Serialize>(plan: &World, folder: &Path, body: impl FnOnce(Comm) -> T) -> ! {
    let vars = Vars::from_process();
    let rank = vars.display_value(var::RANK).parse().unwrap_or_default();
    let save = |kind: &str, bytes: &[u8]| fs::write(folder.join(format!("{kind}-{rank}")), bytes);
    let work = || -> Result<(), TestError> {
        let world = join(plan, rank, &vars)?;
        match catch_unwind(AssertUnwindSafe(|| body(world.clone()))) {
            Ok(result) => Ok(save("result", &postcard::to_stdvec(&result)?)?),
            Err(payload) => {
                save("failure", describe_panic(rank, &*payload).as_bytes())?;
                // Unwinding drops the last handle, which tells the other ranks of the panic.
                resume_unwind(payload)
            }
        }
    };
    std::process::exit(match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            let _ = save("failure", format!("rank {rank} failed: {error}").as_bytes());
            1
        }
        Err(_) => 101,
    })
}

fn join(plan: &World, rank: usize, vars: &Vars) -> dist_comm::Result<Comm> {
    let die = || _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
    let config = Config::new().ranks(plan.ranks);
    let member = dist_spawn::attach_with(&config, vars, |options| match plan.faults.is_none() {
        true => options,
        false => options.on_call(plan.faults.hook(rank, plan.ranks, die)),
    })?;
    let world = Comm::world(Arc::new(member.ok_or(dist_spawn::Error::NoLauncher)?));
    crate::groups::install_for_process(&world);
    Ok(world)
}
