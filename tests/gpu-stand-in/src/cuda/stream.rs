//! A stream is a thread that runs its jobs in order, and in no order with other streams'.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::{Handles, context};
use crate::require;

pub static STREAMS: Handles<Stream> = Handles::new("stream");

/// The handle that means another stream on each thread.
const PER_THREAD: usize = 2;

/// When a stream passed a point.
pub type Mark = Arc<OnceLock<Instant>>;

pub struct Stream {
    pub context: usize,
    /// Set while NCCL has taken a call for this stream, and not yet put it here.
    pub awaits_nccl: AtomicBool,
    pub is_capturing: AtomicBool,
    jobs: Sender<Box<dyn FnOnce() + Send>>,
}

impl Stream {
    pub fn create() -> usize {
        let (jobs, queue) = channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(move || queue.into_iter().for_each(|job| job()));
        let (awaits_nccl, is_capturing) = Default::default();
        STREAMS.add(Self { context: context(), awaits_nccl, is_capturing, jobs })
    }

    pub fn get(handle: usize) -> Arc<Self> {
        static DEFAULTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
        thread_local!(static OWN: RefCell<BTreeMap<usize, usize>> = RefCell::default());
        let stream = STREAMS.get(match handle {
            PER_THREAD => {
                OWN.with_borrow_mut(|own| *own.entry(context()).or_insert_with(Self::create))
            }
            0 => *DEFAULTS.lock().unwrap().entry(context()).or_insert_with(Self::create),
            handle => handle,
        });
        require!(stream.context == context(), "a stream of another context was used");
        stream
    }

    /// What `handle` means on a new thread that has this one's context.
    pub fn get_on_new_thread(handle: usize) -> Arc<Self> {
        Self::get(if handle == PER_THREAD { Self::create() } else { handle })
    }

    pub fn push(&self, job: impl FnOnce() + Send + 'static) {
        require!(
            !self.awaits_nccl.load(Ordering::SeqCst),
            "work was queued on a stream while NCCL was in progress with a call for it"
        );
        require!(!self.is_capturing.load(Ordering::SeqCst), "work was captured");
        self.jobs.send(Box::new(job)).unwrap();
    }

    /// Waits for all the work that a GPU has now, as the driver does before it frees memory.
    pub fn wait_for_all(context: usize) {
        let (sender, receiver) = channel::<()>();
        for stream in STREAMS.all().into_iter().filter(|stream| stream.context == context) {
            let sender = sender.clone();
            stream.jobs.send(Box::new(move || drop(sender))).unwrap();
        }
        drop(sender);
        let _ = receiver.recv();
    }

    pub fn mark(&self) -> Mark {
        let mark = Mark::default();
        let reached = Arc::clone(&mark);
        self.push(move || reached.set(Instant::now()).unwrap());
        mark
    }
}
