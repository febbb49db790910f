//! Calls that every process of a communicator makes, in the same order.
//!
//! Each checks that all made the same call, and so waits for them all. On an intercommunicator, each side
//! gets what the other sends.

mod call;
mod describe;
mod operation;
mod root;
pub(crate) mod spawn;

use self::call::{Reduction, reduce_locally};
use self::operation::Reducer;
#[cfg(feature = "user-operations")]
pub use self::operation::UserOperation;
pub use self::operation::{Operation, SystemOperation, UnsafeUserFunction, UnsafeUserOperation};
pub use self::root::Root;
use crate::datatype::traits::*;
use crate::datatype::typemap::AsTypemap;
use crate::request::pending::Call;
use crate::request::{Data, Request, Scope, StaticScope};
use crate::topology::Communicator;
use crate::wire::Typed;
use crate::{check, natural};

/// This module's traits.
pub mod traits {
    pub use super::{CommunicatorCollectives, Operation, Root};
}

/// The collectives in which all processes have the same role.
pub trait CommunicatorCollectives: Communicator {
    /// Returns once every process has called it.
    #[track_caller]
    fn barrier(&self) {
        check(self.as_handle().comm.barrier());
    }

    /// Starts [`barrier`](Self::barrier).
    #[track_caller]
    fn immediate_barrier(&self) -> Request<'static, ()> {
        Request::new(
            StaticScope,
            Data::of(&()),
            Call::Barrier(self.as_handle().comm.nonblocking().barrier()),
        )
    }

    /// Fills `recvbuf` with every rank's `sendbuf`, in rank order.
    #[track_caller]
    fn all_gather_into<S: Buffer + ?Sized, R: BufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::all_gather(self.as_handle(), sendbuf, recvbuf).run();
    }

    /// Starts [`all_gather_into`](Self::all_gather_into).
    #[track_caller]
    fn immediate_all_gather_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::all_gather(self.as_handle(), sendbuf, recvbuf).start(scope, data)
    }

    /// Fills each rank's part of `recvbuf` with that rank's `sendbuf`.
    #[track_caller]
    fn all_gather_varcount_into<S: Buffer + ?Sized, R: PartitionedBufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::all_gather_varcount(self.as_handle(), sendbuf, recvbuf).run();
    }

    /// Starts [`all_gather_varcount_into`](Self::all_gather_varcount_into).
    #[track_caller]
    fn immediate_all_gather_varcount_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + PartitionedBufferMut + ?Sized,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::all_gather_varcount(self.as_handle(), sendbuf, recvbuf).start(scope, data)
    }

    /// Sends each rank an equal part of `sendbuf`, and fills an equal part of `recvbuf` from each.
    #[track_caller]
    fn all_to_all_into<S: Buffer + ?Sized, R: BufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::all_to_all(self.as_handle(), sendbuf, recvbuf).run();
    }

    /// Starts [`all_to_all_into`](Self::all_to_all_into).
    #[track_caller]
    fn immediate_all_to_all_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::all_to_all(self.as_handle(), sendbuf, recvbuf).start(scope, data)
    }

    /// Sends each rank its part of `sendbuf`, and fills its part of `recvbuf` from it.
    #[track_caller]
    fn all_to_all_varcount_into<S: PartitionedBuffer + ?Sized, R: PartitionedBufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::all_to_all_varcount(self.as_handle(), sendbuf, recvbuf).run();
    }

    /// Starts [`all_to_all_varcount_into`](Self::all_to_all_varcount_into).
    #[track_caller]
    fn immediate_all_to_all_varcount_into<
        'a,
        S: 'a + PartitionedBuffer + ?Sized,
        R: 'a + PartitionedBufferMut + ?Sized,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::all_to_all_varcount(self.as_handle(), sendbuf, recvbuf).start(scope, data)
    }

    /// Gives every rank the reduction of all ranks' `sendbuf`.
    #[inline]
    #[track_caller]
    fn all_reduce_into<S: Buffer + ?Sized, R: BufferMut + ?Sized, O: Operation>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
        op: O,
    ) {
        describe::reduce(self.as_handle(), Reduction::All, sendbuf, Typed::output(recvbuf), op)
            .run();
    }

    /// Starts [`all_reduce_into`](Self::all_reduce_into).
    #[track_caller]
    fn immediate_all_reduce_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        O: 'a + Operation,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
        op: O,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::reduce(self.as_handle(), Reduction::All, sendbuf, Typed::output(recvbuf), op)
            .start(scope, data)
    }

    /// Reduces all ranks' `sendbuf`, and gives each rank an equal part of the result.
    #[track_caller]
    fn reduce_scatter_block_into<S: Buffer + ?Sized, R: BufferMut + ?Sized, O: Operation>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
        op: O,
    ) {
        describe::reduce_scatter(self.as_handle(), sendbuf, recvbuf, op).run();
    }

    /// Starts [`reduce_scatter_block_into`](Self::reduce_scatter_block_into).
    #[track_caller]
    fn immediate_reduce_scatter_block_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        O: 'a + Operation,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
        op: O,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::reduce_scatter(self.as_handle(), sendbuf, recvbuf, op).start(scope, data)
    }

    /// Gives each rank the reduction over itself and the lower ranks.
    #[track_caller]
    fn scan_into<S: Buffer + ?Sized, R: BufferMut + ?Sized, O: Operation>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
        op: O,
    ) {
        describe::reduce(self.as_handle(), Reduction::Scan, sendbuf, Typed::output(recvbuf), op)
            .run();
    }

    /// Starts [`scan_into`](Self::scan_into).
    #[track_caller]
    fn immediate_scan_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        O: 'a + Operation,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
        op: O,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::reduce(self.as_handle(), Reduction::Scan, sendbuf, Typed::output(recvbuf), op)
            .start(scope, data)
    }

    /// Gives each rank the reduction over the lower ranks. Rank 0's `recvbuf` stays as it is.
    #[track_caller]
    fn exclusive_scan_into<S: Buffer + ?Sized, R: BufferMut + ?Sized, O: Operation>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
        op: O,
    ) {
        describe::reduce(
            self.as_handle(),
            Reduction::ExclusiveScan,
            sendbuf,
            Typed::output(recvbuf),
            op,
        )
        .run();
    }

    /// Starts [`exclusive_scan_into`](Self::exclusive_scan_into).
    #[track_caller]
    fn immediate_exclusive_scan_into<
        'a,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        O: 'a + Operation,
        Sc: Scope<'a>,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
        op: O,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::reduce(
            self.as_handle(),
            Reduction::ExclusiveScan,
            sendbuf,
            Typed::output(recvbuf),
            op,
        )
        .start(scope, data)
    }
}

impl<C: Communicator + ?Sized> CommunicatorCollectives for C {}

/// Replaces `inoutbuf` with the reduction of `inbuf`, on the left, and itself. It involves no other process.
#[track_caller]
pub fn reduce_local_into<S: Buffer + ?Sized, R: BufferMut + ?Sized, O: Operation>(
    inbuf: &S,
    inoutbuf: &mut R,
    op: O,
) {
    let (left, mut right) = (Typed::input(inbuf), Typed::in_place(inoutbuf));
    describe::fit_result(&left, &mut right);
    let reducer =
        Reducer::new(op.kind(), inbuf.as_datatype().typemap(), natural("the count", inbuf.count()));
    reduce_locally(&reducer, left.element, left.bytes.as_ref(), right.bytes.as_mut());
    right.bytes.deliver_all();
}
