//! Joining and leaving the job, and what a process can learn of its surroundings.

use std::ffi::{c_double, c_int};
use std::string::FromUtf8Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Instant;

use distworld::Children;

use crate::collective::spawn;
use crate::handle::Handle;
use crate::point_to_point::buffered;
use crate::topology::{SimpleCommunicator, processes};
use crate::{check, lock};

/// Set by the first call to initialize, so that no second one waits for it.
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static THREADING: OnceLock<Threading> = OnceLock::new();
static JOB: Mutex<Option<Job>> = Mutex::new(None);

/// What this process holds between initializing and finalizing.
pub(crate) struct Job {
    pub world: Handle,
    pub alone: Handle,
    pub parent: Option<Handle>,
    pub children: Vec<Children>,
}

/// Runs `work` on the job, which must be under way.
#[track_caller]
pub(crate) fn with_job<T>(work: impl FnOnce(&mut Job) -> T) -> T {
    let result = lock(&JOB).as_mut().map(work);
    result.expect("MPI is not running: call mpi::initialize() first, and keep its Universe")
}

/// This process's part in the job. Dropping it leaves the job, once its buffered sends have been received
/// and the processes that it spawned have ended.
#[derive(Debug)]
pub struct Universe {
    buffer_size: usize,
    appnum: isize,
}

impl Universe {
    /// The communicator of all the processes that were started together.
    #[track_caller]
    pub fn world(&self) -> SimpleCommunicator {
        SimpleCommunicator::world()
    }

    /// How many processes the job could usefully have. No launcher tells us, so it is `None`.
    pub fn size(&self) -> Option<usize> {
        None
    }

    /// Which of the commands of a `spawn_multiple` this process runs, and otherwise 0.
    pub fn appnum(&self) -> Option<isize> {
        Some(self.appnum)
    }

    /// The size that was last set.
    pub fn buffer_size(&self) -> usize {
        self.buffer_size
    }

    /// Waits for the buffered sends so far, and notes a size for later ones. It is no limit: each send
    /// allocates what it needs.
    #[track_caller]
    pub fn set_buffer_size(&mut self, size: usize) {
        buffered::flush();
        self.buffer_size = size;
    }

    /// Waits for the buffered sends so far.
    #[track_caller]
    pub fn detach_buffer(&mut self) {
        self.set_buffer_size(0);
    }

    /// Lets go of the processes that spawned this one, so that `parent` gives `None`.
    pub fn disconnect_parent(&mut self) {
        drop(with_job(|job| job.parent.take()));
    }
}

impl Drop for Universe {
    fn drop(&mut self) {
        let is_orderly = !std::thread::panicking();
        if is_orderly {
            buffered::flush();
        }
        let job = lock(&JOB).take();
        Handle::close_all();
        processes::close_all();
        // A launcher waits for the processes that it started, and knows nothing of these.
        let children = job.iter().flat_map(|job| &job.children).filter(|_| is_orderly);
        for (rank, status) in children.flat_map(|it| it.wait().into_iter().enumerate()) {
            assert!(status.success(), "spawned rank {rank} ended with {status}");
        }
    }
}

/// Which threads make calls. Any may, whatever level was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Threading {
    /// The process has one thread.
    Single,
    /// Only the thread that initialized makes calls.
    Funneled,
    /// Any thread does, one at a time.
    Serialized,
    /// Any threads do, at any time.
    Multiple,
}

/// Joins the job that a launcher started; with none, this process is the whole job. Gives `None` if it has
/// been called before.
#[track_caller]
pub fn initialize() -> Option<Universe> {
    initialize_with_threading(Threading::Single).map(|(universe, _)| universe)
}

/// [`initialize`], which also grants the level that is asked for.
#[track_caller]
pub fn initialize_with_threading(threading: Threading) -> Option<(Universe, Threading)> {
    if HAS_BEGUN.swap(true, Ordering::Relaxed) {
        return None;
    }
    let world = check(distworld::init());
    let alone = Handle::new(check(world.subgroup(&[world.rank()], 0)), None).named("MPI_COMM_SELF");
    let (parent, appnum) = world.parent().map(|it| spawn::meet_parents(&it)).unzip();
    let world = Handle::new(world, None).named("MPI_COMM_WORLD");
    *lock(&JOB) = Some(Job { world, alone, parent, children: Vec::new() });
    let universe = Universe { buffer_size: 0, appnum: appnum.unwrap_or(0) };
    Some((universe, *THREADING.get_or_init(|| threading)))
}

/// Whether this process has joined a job, even if it has left since.
pub fn is_initialized() -> bool {
    THREADING.get().is_some()
}

/// Whether the [`Universe`] has been dropped.
pub fn is_finalized() -> bool {
    is_initialized() && lock(&JOB).is_none()
}

/// The level that was granted.
pub fn threading_support() -> Threading {
    THREADING.get().copied().unwrap_or(Threading::Single)
}

/// The version of the MPI standard whose rules the calls follow.
pub fn version() -> (c_int, c_int) {
    (3, 1)
}

/// This library's name and version. It never fails.
pub fn library_version() -> Result<String, FromUtf8Error> {
    Ok(concat!("distworld ", env!("CARGO_PKG_VERSION")).to_owned())
}

/// The host's name.
pub fn processor_name() -> Result<String, FromUtf8Error> {
    String::from_utf8(rustix::system::uname().nodename().to_bytes().to_vec())
}

/// Seconds since some moment in this process's past.
pub fn time() -> c_double {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}

/// The step of [`time`], in seconds.
pub fn time_resolution() -> c_double {
    1e-9
}
