//! A communicator's states, and the rules about who may call what in each.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::wire::Wire;
use super::work::{self, Kind, Work};
use super::{CUDA_ERROR, IN_PROGRESS, INVALID_USAGE, SUCCESS, is_switched_on, version};
use crate::cuda::stream::Stream;
use crate::cuda::{Handles, context, memory, only_gpu};
use crate::script::Action;
use crate::{require, say};

pub static COMMUNICATORS: Handles<Communicator> = Handles::new("NCCL communicator");

/// The context of each kernel of NCCL's that is running.
static RUNNING: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// The buffers of one peer's connection: 32 channels of 12 MiB.
const PEER_BYTES: usize = 384 << 20;

pub struct Communicator {
    pub wire: Wire,
    context: usize,
    pub is_blocking: bool,
    is_entered: AtomicBool,
    is_finalized: AtomicBool,
    error: AtomicI32,
    in_progress: Mutex<Option<Job>>,
    /// Launches that are on a stream and have not ended.
    on_streams: AtomicUsize,
    /// Held by the launch that is running.
    running: Mutex<()>,
    /// Those with which it has made a transfer.
    peers: Mutex<BTreeSet<usize>>,
}

pub enum Task {
    Join,
    Launch(Arc<Stream>, Vec<Work>),
    Finalize,
}

struct Job {
    task: Task,
    action: Action,
    polls: usize,
}

/// A thread's stay inside NCCL with one communicator.
pub struct Entered(pub Arc<Communicator>);

impl Entered {
    pub fn new(handle: usize) -> Self {
        let communicator = COMMUNICATORS.get(handle);
        let was_entered = communicator.is_entered.swap(true, SeqCst);
        require!(!was_entered, "two threads used a communicator at once, or a group was left open");
        Self(communicator)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.is_entered.store(false, SeqCst);
    }
}

impl Communicator {
    pub fn new(wire: Wire, is_blocking: bool) -> Self {
        Self {
            wire,
            context: context(),
            is_blocking,
            is_entered: false.into(),
            is_finalized: false.into(),
            error: SUCCESS.into(),
            in_progress: Mutex::default(),
            on_streams: 0.into(),
            running: Mutex::default(),
            peers: Mutex::default(),
        }
    }

    pub fn require_ready(&self) {
        require!(self.in_progress.lock().unwrap().is_none(), "a call while NCCL was in progress");
        require!(self.context == context(), "a call with another GPU's context current");
    }

    pub fn begin(self: &Arc<Self>, task: Task, action: Action) -> c_int {
        self.require_ready();
        let is_last = matches!(task, Task::Finalize);
        require!(!self.is_finalized.swap(is_last, SeqCst), "a call after ncclCommFinalize");
        if let Task::Launch(stream, _) = &task {
            require!(
                !stream.awaits_nccl.swap(true, SeqCst),
                "two calls in progress for one stream"
            );
        }
        *self.in_progress.lock().unwrap() = Some(Job { task, action, polls: 0 });
        if !self.is_blocking {
            return IN_PROGRESS;
        }
        self.wire.wait(|| self.poll() != IN_PROGRESS);
        self.poll()
    }

    pub fn poll(self: &Arc<Self>) -> c_int {
        let mut in_progress = self.in_progress.lock().unwrap();
        let is_over = |job: &mut Job| {
            job.polls += 1;
            let is_possible = match job.task {
                Task::Join => self.wire.has_everyone(),
                Task::Launch(..) => true,
                Task::Finalize => self.on_streams.load(SeqCst) == 0,
            };
            job.polls >= 2
                && job.action != Action::Pending
                && (is_possible || matches!(job.action, Action::Async(_)))
        };
        if let Some(Job { task, action, .. }) = in_progress.take_if(is_over) {
            task.release_stream();
            match (task, action) {
                (_, Action::Async(code)) => self.error.store(code, SeqCst),
                (Task::Join, _) if self.has_duplicate_gpu() => {
                    self.error.store(INVALID_USAGE, SeqCst)
                }
                (Task::Launch(..), _) if self.has_hidden_gpu() => {
                    self.error.store(CUDA_ERROR, SeqCst)
                }
                (Task::Launch(stream, group), _) => self.launch(&stream, group, action),
                _ => {}
            }
        }
        if in_progress.is_some() { IN_PROGRESS } else { self.error.load(SeqCst) }
    }

    fn has_duplicate_gpu(&self) -> bool {
        let (others, own) = self.wire.seats_of_host();
        let may_share = version() >= 23_000 && is_switched_on("NCCL_MULTI_RANK_GPU_ENABLE");
        others.contains(&own) && !may_share
    }

    /// NCCL assumes that it can reach the host's other GPUs, and finds out only as it connects.
    fn has_hidden_gpu(&self) -> bool {
        only_gpu().is_some() && !self.wire.seats_of_host().0.is_empty()
    }

    fn launch(self: &Arc<Self>, stream: &Stream, group: Vec<Work>, action: Action) {
        for work in &group {
            if let Kind::Send { peer } | Kind::Recv { peer } = work.kind
                && self.peers.lock().unwrap().insert(peer)
            {
                memory::RESERVED.fetch_add(PEER_BYTES, SeqCst);
            }
        }
        let this = Arc::clone(self);
        self.on_streams.fetch_add(1, SeqCst);
        stream.push(move || {
            let running = this.running.try_lock();
            require!(running.is_ok(), "two calls of one communicator ran at once");
            let _room = RoomOnGpu::take(this.context);
            if let Action::Late(code) | Action::Abandon(code) = action {
                this.error.store(code, SeqCst);
            }
            let is_stalled = matches!(action, Action::Stall | Action::Late(_));
            let may_run = !this.wire.is_aborted.load(SeqCst)
                && !matches!(action, Action::Abandon(_))
                && this.wire.wait(|| !is_stalled).is_some();
            if !(may_run && work::run(&this.wire, &group).is_some()) {
                this.wire.abandon();
            }
            this.on_streams.fetch_sub(1, SeqCst);
        });
    }

    pub fn abort(&self) {
        self.wire.is_aborted.store(true, SeqCst);
        self.in_progress.lock().unwrap().take().inspect(|job| job.task.release_stream());
    }

    pub fn destroy(&self) {
        self.require_ready();
        require!(self.error.load(SeqCst) == SUCCESS, "a failed communicator was not aborted");
        require!(self.on_streams.load(SeqCst) == 0, "a communicator was destroyed with work left");
        let is_flushed = self.is_blocking || self.is_finalized.load(SeqCst);
        require!(is_flushed, "a nonblocking communicator was destroyed without ncclCommFinalize");
    }

    /// Freeing its memory waits for all the work of the GPU, other communicators' too.
    pub fn free(&self) {
        Stream::wait_for_all(self.context);
        memory::RESERVED.fetch_sub(self.peers.lock().unwrap().len() * PEER_BYTES, SeqCst);
    }
}

/// A running kernel's hold on the GPU of this context.
struct RoomOnGpu(usize);

impl RoomOnGpu {
    fn take(context: usize) -> Self {
        let mut running = RUNNING.lock().unwrap();
        if running.contains(&context) {
            let is_safe = is_switched_on("NCCL_LAUNCH_ORDER_IMPLICIT");
            require!(is_safe, "two communicators' kernels were in no order, which may deadlock");
            say("two kernels overlapped");
        }
        running.push(context);
        Self(context)
    }
}

impl Drop for RoomOnGpu {
    fn drop(&mut self) {
        let mut running = RUNNING.lock().unwrap();
        let own = running.iter().position(|&context| context == self.0).unwrap();
        running.swap_remove(own);
    }
}

impl Task {
    fn release_stream(&self) {
        if let Self::Launch(stream, _) = self {
            stream.awaits_nccl.store(false, SeqCst);
        }
    }
}
