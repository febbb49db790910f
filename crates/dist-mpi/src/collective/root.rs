//! The collectives in which one process, the root, has a role of its own.

use std::process::Command;

use super::{Operation, describe, spawn};
use crate::datatype::traits::*;
use crate::handle::{AsHandle, Handle};
use crate::request::{Data, Request, Scope};
use crate::topology::{AsCommunicator, InterCommunicator, Process};
use crate::wire::{Parts, Typed};
use crate::{MpiError, Rank};

/// The root of a collective. Where a call has two methods, the root uses the one that ends in `_root`.
pub trait Root: AsCommunicator {
    /// Its rank.
    fn root_rank(&self) -> Rank;

    /// Copies the root's `buf` to every rank.
    #[track_caller]
    fn broadcast_into<Buf: BufferMut + ?Sized>(&self, buf: &mut Buf) {
        describe::broadcast(at(self, Role::Either), buf).run();
    }

    /// Starts [`broadcast_into`](Self::broadcast_into).
    #[track_caller]
    fn immediate_broadcast_into<'a, Buf: 'a + BufferMut + ?Sized, Sc: Scope<'a>>(
        &self,
        scope: Sc,
        buf: &'a mut Buf,
    ) -> Request<'a, Buf, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, buf) = unsafe { Data::lend(buf) };
        describe::broadcast(at(self, Role::Either), buf).start(scope, data)
    }

    /// Sends `sendbuf` to the root.
    #[track_caller]
    fn gather_into<S: Buffer + ?Sized>(&self, sendbuf: &S) {
        describe::gather(at(self, Role::Other), sendbuf, Typed::NONE).run();
    }

    /// Starts [`gather_into`](Self::gather_into).
    #[track_caller]
    fn immediate_gather_into<'a, S: 'a + Buffer + ?Sized, Sc: Scope<'a>>(
        &self,
        scope: Sc,
        sendbuf: &'a S,
    ) -> Request<'a, S, Sc> {
        describe::gather(at(self, Role::Other), sendbuf, Typed::NONE)
            .start(scope, Data::of(sendbuf))
    }

    /// Fills `recvbuf` with every rank's `sendbuf`, in rank order.
    #[track_caller]
    fn gather_into_root<S: Buffer + ?Sized, R: BufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::gather(at(self, Role::Root), sendbuf, Typed::even_output(recvbuf, size(self)))
            .run();
    }

    /// Starts [`gather_into_root`](Self::gather_into_root).
    #[track_caller]
    fn immediate_gather_into_root<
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
        describe::gather(at(self, Role::Root), sendbuf, Typed::even_output(recvbuf, size(self)))
            .start(scope, data)
    }

    /// Sends `sendbuf`, of any length, to the root.
    #[track_caller]
    fn gather_varcount_into<S: Buffer + ?Sized>(&self, sendbuf: &S) {
        describe::gather_varcount(at(self, Role::Other), sendbuf, Parts::NONE).run();
    }

    /// Starts [`gather_varcount_into`](Self::gather_varcount_into).
    #[track_caller]
    fn immediate_gather_varcount_into<'a, Sc: Scope<'a>, S: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        sendbuf: &'a S,
    ) -> Request<'a, S, Sc> {
        describe::gather_varcount(at(self, Role::Other), sendbuf, Parts::NONE)
            .start(scope, Data::of(sendbuf))
    }

    /// Fills each rank's part of `recvbuf` with that rank's `sendbuf`.
    #[track_caller]
    fn gather_varcount_into_root<S: Buffer + ?Sized, R: PartitionedBufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::gather_varcount(
            at(self, Role::Root),
            sendbuf,
            Parts::output(recvbuf, size(self)),
        )
        .run();
    }

    /// Starts [`gather_varcount_into_root`](Self::gather_varcount_into_root).
    #[track_caller]
    fn immediate_gather_varcount_into_root<
        'a,
        Sc: Scope<'a>,
        S: 'a + Buffer + ?Sized,
        R: 'a + PartitionedBufferMut + ?Sized,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::gather_varcount(at(self, Role::Root), sendbuf, Parts::output(recvbuf, size(self)))
            .start(scope, data)
    }

    /// Receives this rank's equal part of the root's buffer.
    #[track_caller]
    fn scatter_into<R: BufferMut + ?Sized>(&self, recvbuf: &mut R) {
        describe::scatter(at(self, Role::Other), Typed::NONE, recvbuf).run();
    }

    /// Starts [`scatter_into`](Self::scatter_into).
    #[track_caller]
    fn immediate_scatter_into<'a, Sc: Scope<'a>, R: 'a + BufferMut + ?Sized>(
        &self,
        scope: Sc,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::scatter(at(self, Role::Other), Typed::NONE, recvbuf).start(scope, data)
    }

    /// Sends each rank an equal part of `sendbuf`.
    #[track_caller]
    fn scatter_into_root<S: Buffer + ?Sized, R: BufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::scatter(at(self, Role::Root), Typed::even_input(sendbuf, size(self)), recvbuf)
            .run();
    }

    /// Starts [`scatter_into_root`](Self::scatter_into_root).
    #[track_caller]
    fn immediate_scatter_into_root<
        'a,
        Sc: Scope<'a>,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::scatter(at(self, Role::Root), Typed::even_input(sendbuf, size(self)), recvbuf)
            .start(scope, data)
    }

    /// Receives this rank's part of the root's buffer.
    #[track_caller]
    fn scatter_varcount_into<R: BufferMut + ?Sized>(&self, recvbuf: &mut R) {
        describe::scatter_varcount(at(self, Role::Other), Parts::NONE, recvbuf).run();
    }

    /// Starts [`scatter_varcount_into`](Self::scatter_varcount_into).
    #[track_caller]
    fn immediate_scatter_varcount_into<'a, Sc: Scope<'a>, R: 'a + BufferMut + ?Sized>(
        &self,
        scope: Sc,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::scatter_varcount(at(self, Role::Other), Parts::NONE, recvbuf).start(scope, data)
    }

    /// Sends each rank its part of `sendbuf`.
    #[track_caller]
    fn scatter_varcount_into_root<S: PartitionedBuffer + ?Sized, R: BufferMut + ?Sized>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
    ) {
        describe::scatter_varcount(
            at(self, Role::Root),
            Parts::input(sendbuf, size(self)),
            recvbuf,
        )
        .run();
    }

    /// Starts [`scatter_varcount_into_root`](Self::scatter_varcount_into_root).
    #[track_caller]
    fn immediate_scatter_varcount_into_root<
        'a,
        Sc: Scope<'a>,
        S: 'a + PartitionedBuffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::scatter_varcount(at(self, Role::Root), Parts::input(sendbuf, size(self)), recvbuf)
            .start(scope, data)
    }

    /// Adds `sendbuf` to the root's reduction.
    #[track_caller]
    fn reduce_into<S: Buffer + ?Sized, O: Operation>(&self, sendbuf: &S, op: O) {
        describe::reduce_to(at(self, Role::Other), sendbuf, Typed::NONE, op).run();
    }

    /// Starts [`reduce_into`](Self::reduce_into).
    #[track_caller]
    fn immediate_reduce_into<'a, Sc: Scope<'a>, S: 'a + Buffer + ?Sized, O: 'a + Operation>(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        op: O,
    ) -> Request<'a, S, Sc> {
        describe::reduce_to(at(self, Role::Other), sendbuf, Typed::NONE, op)
            .start(scope, Data::of(sendbuf))
    }

    /// Fills `recvbuf` with the reduction of all ranks' `sendbuf`.
    #[track_caller]
    fn reduce_into_root<S: Buffer + ?Sized, R: BufferMut + ?Sized, O: Operation>(
        &self,
        sendbuf: &S,
        recvbuf: &mut R,
        op: O,
    ) {
        describe::reduce_to(at(self, Role::Root), sendbuf, Typed::output(recvbuf), op).run();
    }

    /// Starts [`reduce_into_root`](Self::reduce_into_root).
    #[track_caller]
    fn immediate_reduce_into_root<
        'a,
        Sc: Scope<'a>,
        S: 'a + Buffer + ?Sized,
        R: 'a + BufferMut + ?Sized,
        O: 'a + Operation,
    >(
        &self,
        scope: Sc,
        sendbuf: &'a S,
        recvbuf: &'a mut R,
        op: O,
    ) -> Request<'a, R, Sc> {
        // SAFETY: the buffer goes to this request's call.
        let (data, recvbuf) = unsafe { Data::lend(recvbuf) };
        describe::reduce_to(at(self, Role::Root), sendbuf, Typed::output(recvbuf), op)
            .start(scope, data)
    }

    /// Starts `command` on the root's host, `maxprocs` times, as a world of its own. The other ranks'
    /// arguments are only checked.
    ///
    /// # Errors
    /// If any of them cannot be started, or ends before it has initialized. None is left then.
    #[track_caller]
    fn spawn(&self, command: &Command, maxprocs: Rank) -> Result<InterCommunicator, MpiError> {
        self.spawn_multiple(std::slice::from_ref(command), &[maxprocs])
    }

    /// [`spawn`](Self::spawn) for several commands, each with its count. They form one world.
    #[track_caller]
    fn spawn_multiple(
        &self,
        commands: &[Command],
        maxprocs: &[Rank],
    ) -> Result<InterCommunicator, MpiError> {
        let (handle, root) = at(self, Role::Either);
        spawn::spawn(handle, root, commands, maxprocs).map(InterCommunicator)
    }
}

impl Root for Process<'_> {
    fn root_rank(&self) -> Rank {
        self.rank()
    }
}

/// Which processes a method is for.
enum Role {
    Root,
    Other,
    Either,
}

/// The communicator and the root's rank, once this process is known to have `role`.
#[inline]
#[track_caller]
fn at(root: &(impl Root + ?Sized), role: Role) -> (&Handle, usize) {
    let handle = root.as_communicator().as_handle();
    let (rank, root) = (handle.intra("call with a root").rank(), handle.peer(root.root_rank()));
    match role {
        Role::Root => assert!(
            rank == root,
            "rank {rank} called a method that ends in _root, but the root is rank {root}"
        ),
        Role::Other => assert!(
            rank != root,
            "rank {rank} is the root, so it must call the method that ends in _root"
        ),
        Role::Either => {}
    }
    (handle, root)
}

fn size(root: &(impl Root + ?Sized)) -> usize {
    root.as_communicator().as_handle().remote.len()
}
