//! Many requests that are waited for together.

use super::pending::{Pending, over};
use super::{Data, Request, Scope};
use crate::point_to_point::Status;

/// Requests on buffers of one type. Each call reports a request once, as the index that
/// [`add`](Self::add) gave it, its status and its buffer. Those that are left at the end are waited for.
pub struct RequestCollection<'a, D: ?Sized> {
    requests: Vec<Option<(Pending, Data<'a, D>)>>,
    incomplete: usize,
    /// Requests that a look has found to be over, the first of them last. One look at many requests thus
    /// serves many calls of `wait_any`.
    found: Vec<usize>,
}

impl<'a, D: ?Sized> RequestCollection<'a, D> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { requests: Vec::with_capacity(capacity), incomplete: 0, found: Vec::new() }
    }

    /// How many requests have not been reported.
    pub fn incomplete(&self) -> usize {
        self.incomplete
    }

    /// Takes a request over, and returns its index.
    #[inline]
    pub fn add<S: Scope<'a>>(&mut self, req: Request<'a, D, S>) -> usize {
        // The collection is dropped inside `multiple_scope`, and so within `'a`.
        self.requests.push(Some(req.leave_scope()));
        self.incomplete += 1;
        self.requests.len() - 1
    }

    /// Waits for one request. Gives `None` if none is left.
    #[track_caller]
    pub fn wait_any(&mut self) -> Option<(usize, Status, &'a D)> {
        self.any(true)
    }

    /// Gives one request that is over, if there is any.
    #[track_caller]
    pub fn test_any(&mut self) -> Option<(usize, Status, &'a D)> {
        self.any(false)
    }

    /// Waits for at least one request, and replaces `result` with all that are over.
    #[track_caller]
    pub fn wait_some(&mut self, result: &mut Vec<(usize, Status, &'a D)>) {
        let over = self.over(true);
        self.report(over, result);
    }

    /// Replaces `result` with the requests that are over.
    #[track_caller]
    pub fn test_some(&mut self, result: &mut Vec<(usize, Status, &'a D)>) {
        let over = self.over(false);
        self.report(over, result);
    }

    /// Waits for all requests, and replaces `result` with them.
    #[track_caller]
    pub fn wait_all(&mut self, result: &mut Vec<(usize, Status, &'a D)>) {
        self.report(0..self.requests.len(), result);
    }

    /// Whether all requests are over. If so, it replaces `result` with them.
    #[track_caller]
    pub fn test_all(&mut self, result: &mut Vec<(usize, Status, &'a D)>) -> bool {
        let are_over = self.requests.iter_mut().flatten().all(|(pending, _)| pending.test());
        if are_over {
            self.wait_all(result);
        }
        are_over
    }

    #[track_caller]
    fn over(&mut self, may_wait: bool) -> Vec<usize> {
        over(self.requests.iter_mut().map(|request| Some(&mut request.as_mut()?.0)), may_wait)
    }

    #[track_caller]
    fn any(&mut self, may_wait: bool) -> Option<(usize, Status, &'a D)> {
        if self.found.is_empty() {
            self.found = self.over(may_wait);
            self.found.reverse();
        }
        let index = self.found.pop()?;
        self.finish(index)
    }

    #[track_caller]
    fn report(
        &mut self,
        indices: impl IntoIterator<Item = usize>,
        result: &mut Vec<(usize, Status, &'a D)>,
    ) {
        self.found.clear();
        result.clear();
        for index in indices {
            result.extend(self.finish(index));
        }
    }

    #[inline]
    #[track_caller]
    fn finish(&mut self, index: usize) -> Option<(usize, Status, &'a D)> {
        let (pending, data) = self.requests[index].take()?;
        self.incomplete -= 1;
        let (status, data) = data.after(pending);
        Some((index, status, data))
    }
}
