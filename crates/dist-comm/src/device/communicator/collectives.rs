//! The collectives on device buffers. Each checks its arguments, and then queues either one NCCL
//! operation or a plan that reduces with our own kernel.
//!
//! # Safety
//!
//! A buffer's address, length and guard come from cudarc's `DevicePtr` traits, which are safe to
//! implement. Nothing here can verify them, so every `SAFETY` comment below assumes that they are
//! true, as the `device` module's docs tell users.

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::DeviceComm;
use super::consistency::CallType;
use super::plan::{Reduction, Target};
use super::session::{Issuer, Work};
use crate::device::kernel::Variant;
use crate::device::nccl::{NcclReduction, Operation, Transfer};
use crate::reduce::{Element, Op, Order};
use crate::types::{Call, Fingerprint, Kind, Result, Site};

/// The error says why the call is refused.
type Checked<T> = Result<T, String>;

/// Reductions take every element type and operator that the host's do. Under
/// [`Order::Tree`], the default, their bits are the host's too. Under
/// [`Order::Ascending`], sums, means and products of floats are refused.
impl DeviceComm {
    /// Replaces `data` on every rank with the element-wise reduction of all ranks' `data`.
    #[track_caller]
    pub fn all_reduce<T: Element>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: Op,
        stream: &CudaStream,
    ) -> Result<()> {
        self.reduce_into(fingerprint_of::<T>(Kind::AllReduce, data.len()), data, op, None, stream)
    }

    /// Replaces `data` on `root` with the reduction of all ranks' `data`. The others' stays as it is.
    #[track_caller]
    pub fn reduce<T: Element>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: Op,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let fingerprint = fingerprint_of::<T>(Kind::Reduce, data.len()).root(root);
        self.reduce_into(fingerprint, data, op, Some(root), stream)
    }

    /// Reduces all ranks' `input`, and gives each rank its part of the result, in rank order.
    /// `input` is `size()` times as long as `output`.
    #[track_caller]
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
        stream: &CudaStream,
    ) -> Result<()> {
        let (count, bytes) = (output.len(), output.num_bytes() as u64);
        let (mut call, variant) = self.begin(
            fingerprint_of::<T>(Kind::ReduceScatter, count).op(Some(op), self.order),
            stream,
            &[("input", input.stream()), ("output", output.stream())],
            self.check_parts("input", input.len(), count).and(self.variant::<T>(op)),
        )?;
        let ((input, _read), (output, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        let work = match NcclReduction::new(T::DTYPE, op, self.order) {
            Some(reduction) => {
                Work::Nccl(Operation::ReduceScatter { input, output, count, reduction })
            }
            None => self.plan(variant, Target::Parts, input, output, bytes),
        };
        // SAFETY: the work stays within the reported extents of the two buffers, since the input
        // was checked to have a part for every rank. Both guards are alive.
        unsafe { call.issue(work) }
    }

    #[track_caller]
    fn reduce_into<T: Element>(
        &self,
        fingerprint: Fingerprint,
        data: &mut impl DevicePtrMut<T>,
        op: Op,
        root: Option<usize>,
        stream: &CudaStream,
    ) -> Result<()> {
        let (count, bytes) = (data.len(), data.num_bytes() as u64);
        let (mut call, variant) = self.begin(
            fingerprint.op(Some(op), self.order),
            stream,
            &[("buffer", data.stream())],
            self.check_root(root.unwrap_or(0)).and(self.variant::<T>(op)),
        )?;
        let (data, _written) = data.device_ptr_mut(stream);
        let work = match NcclReduction::new(T::DTYPE, op, self.order) {
            Some(reduction) => Work::Nccl(Operation::Reduce { data, count, reduction, root }),
            None => self.plan(variant, root.map_or(Target::All, Target::Root), data, data, bytes),
        };
        // SAFETY: the work stays within the buffer's reported extent, the root was checked, and the
        // guard is alive.
        unsafe { call.issue(work) }
    }

    fn plan(&self, variant: Variant, target: Target, input: u64, output: u64, bytes: u64) -> Work {
        let reduction = Reduction { target, input, output, bytes, widens: variant.widens() };
        Work::Plan(variant, self.session.planner.plan(reduction))
    }
}

/// Collectives that only move data. Parts lie one after another, in rank order.
impl DeviceComm {
    /// Copies `root`'s `data` to every rank.
    #[track_caller]
    pub fn broadcast<T: Element>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let fingerprint = fingerprint_of::<T>(Kind::Broadcast, data.len()).root(root);
        let bytes = data.num_bytes() as u64;
        let (mut call, ()) =
            self.begin(fingerprint, stream, &[("buffer", data.stream())], self.check_root(root))?;
        let (data, _written) = data.device_ptr_mut(stream);
        // SAFETY: the operation covers exactly the buffer's reported extent, the root was checked,
        // and the guard is alive.
        unsafe { call.issue(Work::Nccl(Operation::Broadcast { data, bytes, root })) }
    }

    /// Gives every rank all ranks' `input`. `output` is `size()` times as long.
    #[track_caller]
    pub fn all_gather<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        let bytes = input.num_bytes() as u64;
        let (mut call, ()) = self.begin(
            fingerprint_of::<T>(Kind::AllGather, input.len()),
            stream,
            &[("input", input.stream()), ("output", output.stream())],
            self.check_parts("output", output.len(), input.len()),
        )?;
        let ((input, _read), (output, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        // SAFETY: the output's reported length was checked to hold every rank's input, and both
        // guards are alive.
        unsafe { call.issue(Work::Nccl(Operation::AllGather { input, output, bytes })) }
    }

    /// Sends part `r` of `input` to rank `r`, and puts what rank `r` sends in part `r` of `output`.
    #[track_caller]
    pub fn all_to_all<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        let each = input.len() / self.size();
        let check = |name, len| self.check_parts(name, len, each);
        let (mut call, ()) = self.begin(
            fingerprint_of::<T>(Kind::AllToAll, each),
            stream,
            &[("input", input.stream()), ("output", output.stream())],
            check("input", input.len()).and(check("output", output.len())),
        )?;
        let ((input, _read), (output, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        let bytes = (each * size_of::<T>()) as u64;
        let part = |buffer, peer| buffer + peer as u64 * bytes..buffer + (peer as u64 + 1) * bytes;
        let pair = |peer: usize| Transfer::pair(peer, part(input, peer), part(output, peer));
        let transfers = (0..self.size()).flat_map(pair).collect();
        // SAFETY: the reported lengths of both buffers were checked to have a part for every rank,
        // and both guards are alive.
        unsafe { call.issue(Work::Nccl(Operation::Exchange(transfers))) }
    }
}

/// A collective whose arguments have passed their checks, and which has its sequence number. It
/// outlives the buffers' guards, which change the thread's context, so that it can put that back.
struct CheckedCall<'a> {
    issuer: Issuer<'a>,
    call: Call,
    stream: &'a CudaStream,
}

impl CheckedCall<'_> {
    /// # Safety
    /// `work` names only ranks of the communicator, and only memory of the buffers that were
    /// checked. The guards that came with those buffers' addresses are still alive.
    unsafe fn issue(&mut self, work: Work) -> Result<()> {
        // SAFETY: `begin` checked the stream. When the caller drops the guards, they order all
        // later use of the buffers, their drop included, after this work. That leaves two gaps,
        // which users are told of: the guards and addresses are trusted, and if this call fails and
        // NCCL's abort hangs, NCCL may queue work on the buffers after the guards have gone.
        unsafe { self.issuer.issue(self.call, CallType::Collective, self.stream, work) }
    }
}

/// Checks of arguments.
impl DeviceComm {
    /// Takes the next sequence number, and refuses the call if the stream, the buffers in `owners`
    /// or the other arguments, whose result is `checked`, are invalid.
    #[track_caller]
    fn begin<'a, V>(
        &'a self,
        fingerprint: Fingerprint,
        stream: &'a CudaStream,
        owners: &[(&str, &CudaStream)],
        checked: Checked<V>,
    ) -> Result<(CheckedCall<'a>, V)> {
        let (mut issuer, call) = self.session.number(fingerprint, Site::caller())?;
        match issuer.check(stream, owners).and(checked) {
            Ok(value) => Ok((CheckedCall { issuer, call, stream }, value)),
            Err(why) => Err(issuer.refuse(call, why)),
        }
    }

    fn variant<T: Element>(&self, op: Op) -> Checked<Variant> {
        let needs_order = T::DTYPE.is_floating() && matches!(op, Op::Sum | Op::Mean | Op::Product);
        if needs_order && self.order == Order::Ascending {
            return Err(format!(
                "GPUs have no {op} of {} in ascending order; use the tree order, or reduce on the host",
                T::DTYPE
            ));
        }
        Variant::new(T::DTYPE, op, self.size())
    }

    fn check_root(&self, root: usize) -> Checked<()> {
        let size = self.size();
        let refusal = || format!("root {root} is no rank of a communicator of {size}");
        (root < size).then_some(()).ok_or_else(refusal)
    }

    fn check_parts(&self, name: &str, len: usize, each: usize) -> Checked<()> {
        let size = self.size();
        if each.checked_mul(size) == Some(len) {
            return Ok(());
        }
        Err(format!("the {name} has {len} elements, but needs {each} for each of {size} ranks"))
    }
}

fn fingerprint_of<T: Element>(kind: Kind, count: usize) -> Fingerprint {
    Fingerprint::new(kind).element(T::DTYPE.into()).count(count)
}
