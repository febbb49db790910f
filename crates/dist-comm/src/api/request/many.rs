//! Waiting for several requests at once.

use std::time::{Duration, Instant};

use sealed::{Sealed, View};
use smallvec::SmallVec;

use super::{Request, State};
use crate::api::communicator::Handle;
use crate::link::Links;
use crate::progress::activity;
use crate::runtime::{Awaited, ProcessState};
use crate::types::LONGEST_TIMEOUT;
use crate::util::SpinLockGuard;

/// A thread can sleep on the connections of only one joined world. If its requests are from several, it
/// looks at the others this often.
const LOOK_AROUND: Duration = Duration::from_millis(1);

/// A [`Request`] of any type, so that sends, receives and collectives can be waited for together. An
/// `Option` of one is one too, where `None` is never over and is not waited for.
pub trait AnyRequest: Sealed {}

impl<T> AnyRequest for Request<T> {}
impl<R: AnyRequest> AnyRequest for Option<R> {}
impl<R: AnyRequest + ?Sized> AnyRequest for &R {}

mod sealed {
    use crate::api::communicator::Handle;
    use crate::link::RequestId;
    use crate::types::ContextId;

    pub struct View<'a> {
        /// `None` if it is over.
        pub(super) handle: Option<&'a Handle>,
        /// Set if the links must be asked whether it is over.
        pub(super) message: Option<RequestId>,
        pub(super) collective: Option<(ContextId, u64)>,
    }

    pub trait Sealed {
        fn view(&self) -> Option<View<'_>>;
    }
}

impl<T> Sealed for Request<T> {
    #[inline]
    fn view(&self) -> Option<View<'_>> {
        let (handle, message, collective) = match &self.0 {
            _ if self.is_inherited() => (None, None, None),
            State::Message(message) => (Some(&*message.handle), Some(message.id), None),
            State::Task(task) if !task.is_done() => (Some(&task.handle), None, task.collective()),
            _ => (None, None, None),
        };
        Some(View { handle: handle.map(|handle| &**handle), message, collective })
    }
}

impl<R: Sealed> Sealed for Option<R> {
    #[inline]
    fn view(&self) -> Option<View<'_>> {
        self.as_ref()?.view()
    }
}

impl<R: Sealed + ?Sized> Sealed for &R {
    #[inline]
    fn view(&self) -> Option<View<'_>> {
        (**self).view()
    }
}

/// Waits until `at_least` of `requests` are over, or all of them, or until `timeout` has passed. Returns
/// the indices of all that are over, in order. [`Request::wait`] then gives each one's result at once.
///
/// | `at_least` | With no timeout | With a timeout of zero |
/// |---|---|---|
/// | 1 | MPI's `Waitany` and `Waitsome` | `Testany` and `Testsome` |
/// | `requests.len()` | `Waitall` | `Testall` |
///
/// ```
/// # use dist_comm::{AnyRequest, wait_some};
/// # let world = dist_comm::Communicator::alone();
/// let receive = world.nonblocking().recv_vec::<u8>(0, 1);
/// let send = world.nonblocking().send(vec![1.0f32], 0, 2);
/// assert_eq!(wait_some::<&dyn AnyRequest>(&[&receive, &send], 1, None), [1]);
/// # world.recv_vec::<f32>(0, 2)?;
/// # Ok::<(), dist_comm::Error>(())
/// ```
#[doc(alias("wait_any", "wait_all", "test_any", "test_some", "test_all"))]
pub fn wait_some<R: AnyRequest>(
    requests: &[R],
    at_least: usize,
    timeout: Option<Duration>,
) -> Vec<usize> {
    let active = requests.iter().filter(|request| request.view().is_some()).count();
    let (wanted, mut unfinished) = (at_least.min(active), requests);
    wait_until(requests, active - wanted, timeout, || {
        if wanted < active {
            return over(requests, wanted).len() == wanted;
        }
        // Those that are over stay so, which spares a wait for all a look at each of them at every poll.
        let mut first = unfinished.len();
        scan(unfinished, |index, is_over| {
            is_over || {
                first = index;
                false
            }
        });
        unfinished = &unfinished[first..];
        unfinished.is_empty()
    });
    over(requests, usize::MAX).into_vec()
}

/// The index of the first request that is over, once there is one.
pub(super) fn wait_first<T>(requests: &[Request<T>]) -> Option<usize> {
    let mut first = None;
    wait_until(requests, requests.len().saturating_sub(1), None, || {
        first = over(requests, 1).pop();
        first.is_some() || requests.is_empty()
    });
    first
}

/// Makes progress for `requests` until `is_enough`, which is when at most `spare` of them are unfinished.
/// Their links get one turn even if the time is up.
fn wait_until<R: AnyRequest>(
    requests: &[R],
    spare: usize,
    timeout: Option<Duration>,
    mut is_enough: impl FnMut() -> bool,
) {
    if is_enough() {
        return;
    }
    let mut processes = SmallVec::<[&ProcessState; 1]>::new();
    let mut last = std::ptr::null();
    for handle in requests.iter().filter_map(|request| request.view()?.handle) {
        let is_new = !std::ptr::eq(std::mem::replace(&mut last, handle), handle);
        if is_new
            && let process = &*handle.comm.process
            && !processes.iter().any(|known| std::ptr::eq(*known, process))
        {
            processes.push(process);
        }
    }
    let Some(first) = processes.first() else {
        // The last tasks have ended since the first look.
        is_enough();
        return;
    };
    let end = timeout.map(|timeout| Instant::now() + timeout.min(LONGEST_TIMEOUT));
    let mut poll = || {
        for process in &processes {
            process.progress.tasks.poll_all();
            process.with_links(|links| links.progress_all(false));
            if processes.len() > 1 {
                activity::wake_by(Instant::now() + LOOK_AROUND);
            }
        }
        is_enough()
    };
    if timeout == Some(Duration::ZERO) {
        let is_pending = !poll();
        for process in &processes {
            process.progress.wake_if_needed();
            process.progress.after_poll(is_pending);
        }
    } else if let Some(end) = end {
        first.wait_until(end, poll);
    } else {
        let awaited = || {
            let is_here = |handle: &Handle| std::ptr::eq(&*handle.comm.process, *first);
            let views =
                || requests.iter().filter_map(R::view).filter(|it| it.handle.is_some_and(is_here));
            Awaited {
                requests: views().filter_map(|view| view.message).collect(),
                collectives: views().filter_map(|view| view.collective).collect(),
                spare,
                ..Awaited::default()
            }
        };
        first.wait_for(awaited, || poll().then_some(()));
    }
}

/// The indices of the first requests that are over, up to `most` of them.
pub(super) fn over<R: AnyRequest>(requests: &[R], most: usize) -> SmallVec<[usize; 2]> {
    let mut found = SmallVec::new();
    if most > 0 {
        scan(requests, |index, is_over| {
            found.extend(is_over.then_some(index));
            found.len() < most
        });
    }
    found
}

/// Tells `visit` whether each request is over, while it returns true. A run of requests of one communicator
/// takes its lock once.
#[inline]
fn scan<R: AnyRequest>(requests: &[R], mut visit: impl FnMut(usize, bool) -> bool) {
    let mut locked: Option<(&Handle, SpinLockGuard<'_, Links>)> = None;
    for (index, request) in requests.iter().enumerate() {
        let is_over = match request.view() {
            None => continue,
            Some(View { handle: Some(handle), message: Some(id), .. }) => {
                locked.take_if(|(other, _)| !std::ptr::eq(*other, handle));
                locked
                    .get_or_insert_with(|| (handle, handle.comm.process.links.lock()))
                    .1
                    .is_over(id)
            }
            Some(view) => view.handle.is_none(),
        };
        if !visit(index, is_over) {
            return;
        }
    }
}
