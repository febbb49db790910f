//! A collective in distworld's terms, which can be run or started.

use std::sync::LazyLock;

use distworld::{Communicator, Pattern};

use super::operation::{Reducer, with_operator};
use crate::check;
use crate::datatype::signature::Element;
use crate::handle::Handle;
use crate::request::pending::Call;
use crate::request::{Data, Request, Scope};
use crate::wire::Bytes;

/// Which ranks' inputs a rank gets the reduction of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reduction {
    All,
    Root(usize),
    Scatter,
    Scan,
    ExclusiveScan,
}

pub(super) enum Kind<'a> {
    Broadcast(usize),
    AllGather,
    AllToAll,
    Gather(usize),
    Scatter(usize),
    Exchange(Box<Pattern>),
    Reduce(Reduction, Reducer<'a>),
}

pub(super) struct Collective<'h, 'a> {
    pub handle: &'h Handle,
    pub kind: Kind<'a>,
    pub element: Element,
    pub input: Bytes<'a>,
    pub output: Bytes<'a>,
}

/// Makes the call on `$calls`, and passes its result through `$in_place` or `$out_of_place`. distworld's
/// blocking and nonblocking calls have the same names and arguments.
macro_rules! call {
    ($calls:expr, $kind:expr, $input:expr, $output:expr, $in_place:expr, $out_of_place:expr) => {
        match $kind {
            Kind::Broadcast(root) => $in_place($calls.broadcast($output, root)),
            Kind::AllGather => $out_of_place($calls.all_gather($input, $output)),
            Kind::AllToAll => $out_of_place($calls.all_to_all($input, $output)),
            Kind::Gather(root) => $out_of_place($calls.gather($input, $output, root)),
            Kind::Scatter(root) => $out_of_place($calls.scatter($input, $output, root)),
            Kind::Exchange(pattern) => $out_of_place($calls.exchange($input, $output, &pattern)),
            Kind::Reduce(reduction, reducer) => {
                $out_of_place(with_operator!(reducer, |op| match reduction {
                    Reduction::All => $calls.all_reduce_into($input, $output, op),
                    Reduction::Root(root) => $calls.reduce_into($input, $output, op, root),
                    Reduction::Scatter => $calls.reduce_scatter($input, $output, op),
                    Reduction::Scan => $calls.scan_into($input, $output, op),
                    Reduction::ExclusiveScan => $calls.exclusive_scan_into($input, $output, op),
                }))
            }
        }
    };
}

impl<'a> Collective<'_, 'a> {
    #[inline(always)]
    #[track_caller]
    pub(super) fn run(self) {
        let Self { handle, kind, element, input, mut output } = self;
        let calls = &handle.calls(element).blocking;
        call!(calls, kind, input.as_ref(), output.as_mut(), check, check);
        output.deliver_all();
    }

    #[track_caller]
    pub(super) fn start<D: ?Sized, S: Scope<'a>>(
        self,
        scope: S,
        data: Data<'a, D>,
    ) -> Request<'a, D, S> {
        let calls = &self.handle.calls(self.element).nonblocking;
        // SAFETY: only the lifetime changes. The request drops them all, and its scope sees that it does so
        // within `'a`.
        let (kind, input, output) = unsafe {
            let kind = std::mem::transmute::<Kind<'a>, Kind<'static>>(self.kind);
            (kind, self.input.erase_lifetime(), self.output.erase_lifetime())
        };
        Request::new(
            scope,
            data,
            call!(calls, kind, input, output, Call::InPlace, Call::OutOfPlace),
        )
    }
}

/// Replaces `right` with the reduction of `left` and itself.
#[track_caller]
pub(super) fn reduce_locally(
    reducer: &Reducer<'_>,
    element: Element,
    left: &[u8],
    right: &mut [u8],
) {
    static ALONE: LazyLock<Communicator> = LazyLock::new(Communicator::alone);
    let typed = element.dtype().map_or_else(|| ALONE.clone(), |dtype| ALONE.with_dtype(dtype));
    check(match reducer {
        Reducer::BuiltIn(op) => typed.reduce_local(left, right, *op),
        Reducer::OnBytes(len, function, _) => {
            typed.reduce_local(left, right, distworld::SliceOp::new(*len, function))
        }
    });
}
