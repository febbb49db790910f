//! What the ranks do. A rank ends by printing `finished`, or by reporting its error.

mod bare;
mod bits;
mod calls;
mod data;
mod faults;
mod memory;
mod pairs;
mod speed;

use std::ffi::c_void;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use distworld::Comm;
use distworld::device::DeviceComm;
use distworld::device::cudarc::driver::{CudaContext, CudaStream, sys};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Rank {
    world: Comm,
    gpus: DeviceComm,
    stream: Arc<CudaStream>,
    rank: usize,
    size: usize,
}

impl Rank {
    fn join() -> Result<Self> {
        Self::form(distworld::init()?)
    }

    fn form(world: Comm) -> Result<Self> {
        let gpus = world.device_comm()?;
        // A context of the user's own making, as a framework would have.
        let stream = CudaContext::new(gpus.gpu().index())?.new_stream()?;
        assert_eq!((gpus.rank(), gpus.size()), (world.rank(), world.size()));
        println!("rank {} has GPU {}", gpus.rank(), gpus.gpu().index());
        Ok(Self { rank: world.rank(), size: world.size(), world, gpus, stream })
    }

    /// Prints a line of a table, which the report takes from rank 0.
    fn print(&self, line: std::fmt::Arguments<'_>) {
        if self.rank == 0 {
            println!("{line}");
        }
    }

    /// How many ranks have this rank's GPU, this one included.
    fn ranks_per_gpu(&self) -> Result<usize> {
        let own = self.stream.context().uuid()?.bytes;
        let mut all = vec![0; own.len() * self.size];
        self.world.all_gather(&own, &mut all)?;
        Ok(all.chunks(own.len()).filter(|&theirs| theirs == own).count())
    }
}

/// Keeps `stream` busy for a while.
fn delay(stream: &CudaStream) -> Result {
    unsafe extern "C" fn nap(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(100));
    }
    // SAFETY: the stream is live, and `nap` makes no call to CUDA.
    Ok(unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(nap), std::ptr::null_mut()) }
        .result()?)
}

pub fn main(scenario: &[&str]) -> ExitCode {
    match play(scenario) {
        Ok(()) => {
            println!("finished");
            ExitCode::SUCCESS
        }
        Err(error) => {
            dist_tests::errors::report(&*error);
            ExitCode::FAILURE
        }
    }
}

fn play(scenario: &[&str]) -> Result {
    match *scenario {
        ["fold", effort] => bits::fold(effort == "full"),
        ["time-fold", effort] => speed::fold(effort == "full"),
        ["fall-back"] => faults::fall_back(),
        ["absent"] => faults::absent(),
        ["late-split"] => calls::late_split(),
        ["kept"] => calls::kept(&Rank::join()?),
        ["threads"] => calls::threads(),
        ["bits", effort] => bits::reductions(&Rank::join()?, effort == "full"),
        ["rounds", effort] => bits::rounds(&Rank::join()?, effort == "full"),
        ["memory", effort] => memory::report(effort == "full"),
        ["two", mode] => pairs::at_once(&Rank::join()?, mode == "blocking"),
        ["two-killed", mode] => pairs::killed(&Rank::join()?, mode == "blocking"),
        ["failure-between"] => pairs::failure_between(&Rank::join()?),
        ["any-order"] => calls::any_order(&Rank::join()?),
        ["moves"] => calls::moves(&Rank::join()?),
        ["pipeline"] => calls::pipeline(&Rank::join()?),
        ["streams"] => calls::streams(&Rank::join()?),
        ["per-thread"] => calls::per_thread(&Rank::join()?),
        ["split"] => calls::split(&Rank::join()?),
        ["refusals"] => calls::refusals(&Rank::join()?),
        ["other-gpu"] => calls::other_gpu(&Rank::join()?),
        ["run-ahead"] => calls::run_ahead(&Rank::join()?),
        ["misuse", how] => bare::misuse(&Rank::join()?, how),
        ["steps"] => faults::steps(&Rank::join()?),
        ["fork"] => faults::fork(Rank::join()?),
        ["linger"] => faults::linger(&Rank::join()?),
        ["unwaited", how] => faults::unwaited(Rank::join()?, how),
        ["hasty", last] => faults::hasty(&Rank::join()?, last),
        ["stale", what] => faults::stale(&Rank::join()?, what),
        ["lose", how] => faults::lose(Rank::join()?, how),
        ["mismatch", what] => faults::mismatch(&Rank::join()?, what),
        ["time-all-reduce", effort] => speed::all_reduce(&Rank::join()?, effort == "full"),
        ["time-queueing", effort] => speed::queueing(&Rank::join()?, effort == "full"),
        _ => panic!("there is no scenario {scenario:?}"),
    }
}
