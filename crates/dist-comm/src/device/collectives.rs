//! The collectives on device buffers: checks their arguments, and chooses who does the work.

use std::panic::Location;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::DeviceComm;
use super::audit::Claimed;
use super::fold::Variant;
use super::nccl::{Operation, Reduction, Transfer};
use super::session::{Issuer, Work};
use crate::reduce::{Element, Op};
use crate::types::{Call, Fingerprint, Kind, Result};

/// Why a call is refused.
type Checked<T> = Result<T, String>;

/// Reductions take every element type and operator that the host's do. Under
/// [`Order::Tree`](crate::Order::Tree), the default, their bits are the host's too.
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
        let (turn, variant) = self.begin(
            fingerprint_of::<T>(Kind::ReduceScatter, count).op(Some(op), self.order),
            stream,
            &[("input", input.stream()), ("output", output.stream())],
            self.check_parts("input", input.len(), count).and(self.variant::<T>(op)),
        )?;
        let ((input, _read), (output, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        let mut steps = self.session.planner.reduce_scatter(input, output, bytes);
        let work = match Reduction::new(T::DTYPE, op, self.order) {
            Some(reduction) => {
                Work::Nccl(Operation::ReduceScatter { input, output, count, reduction })
            }
            None => Work::Plan(variant, &mut steps),
        };
        // SAFETY: the work stays within the two buffers, whose lengths were checked.
        unsafe { turn.issue(work) }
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
        let (turn, variant) = self.begin(
            fingerprint.op(Some(op), self.order),
            stream,
            &[("buffer", data.stream())],
            self.check_root(root.unwrap_or(0)).and(self.variant::<T>(op)),
        )?;
        let ((data, _written), planner) = (data.device_ptr_mut(stream), self.session.planner);
        let work = match (Reduction::new(T::DTYPE, op, self.order), root) {
            (Some(reduction), _) => Work::Nccl(Operation::Reduce { data, count, reduction, root }),
            (None, None) => Work::Plan(variant, &mut planner.all_reduce(data, bytes)),
            (None, Some(root)) => Work::Plan(variant, &mut planner.reduce(data, bytes, root)),
        };
        // SAFETY: the work stays within the buffer, and the root was checked.
        unsafe { turn.issue(work) }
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
        let (fingerprint, bytes) =
            (fingerprint_of::<T>(Kind::Broadcast, data.len()).root(root), data.num_bytes() as u64);
        let (turn, ()) =
            self.begin(fingerprint, stream, &[("buffer", data.stream())], self.check_root(root))?;
        let (data, _written) = data.device_ptr_mut(stream);
        // SAFETY: that is the whole buffer, and the root was checked.
        unsafe { turn.issue(Work::Nccl(Operation::Broadcast { data, bytes, root })) }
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
        let (turn, ()) = self.begin(
            fingerprint_of::<T>(Kind::AllGather, input.len()),
            stream,
            &[("input", input.stream()), ("output", output.stream())],
            self.check_parts("output", output.len(), input.len()),
        )?;
        let ((input, _read), (output, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        // SAFETY: the output was checked to hold every rank's input.
        unsafe { turn.issue(Work::Nccl(Operation::AllGather { input, output, bytes })) }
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
        let (turn, ()) = self.begin(
            fingerprint_of::<T>(Kind::AllToAll, each),
            stream,
            &[("input", input.stream()), ("output", output.stream())],
            self.check_parts("input", input.len(), each).and(self.check_parts(
                "output",
                output.len(),
                each,
            )),
        )?;
        let ((input, _read), (output, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        let bytes = (each * size_of::<T>()) as u64;
        let both = |peer: usize| {
            [(true, input), (false, output)].map(|(is_send, buffer)| Transfer {
                peer,
                is_send,
                address: buffer + peer as u64 * bytes,
                bytes,
            })
        };
        let transfers = (0..self.size()).flat_map(both).collect();
        // SAFETY: both buffers were checked to have a part for every rank.
        unsafe { turn.issue(Work::Nccl(Operation::Exchange(transfers))) }
    }
}

/// A collective that has its number, and whose stream and buffers are this GPU's.
struct Turn<'a> {
    issuer: Issuer<'a>,
    call: Call,
    stream: &'a CudaStream,
}

impl Turn<'_> {
    /// # Safety
    /// `work` names only ranks of the communicator, and only memory of the buffers that were checked.
    /// The guards of their pointers are alive.
    unsafe fn issue(mut self, work: Work<'_>) -> Result<()> {
        // SAFETY: once dropped, the guards order all later use of the buffers after this work.
        // `DevicePtr` is a safe trait, whose addresses and guards we trust as cudarc itself does.
        unsafe { self.issuer.issue(self.call, Claimed::Collective, self.stream, work) }
    }
}

/// Checks of arguments.
impl DeviceComm {
    #[track_caller]
    fn begin<'a, V>(
        &'a self,
        fingerprint: Fingerprint,
        stream: &'a CudaStream,
        owners: &[(&str, &CudaStream)],
        checked: Checked<V>,
    ) -> Result<(Turn<'a>, V)> {
        let (mut issuer, site) = (self.session.issuer()?, Location::caller());
        match issuer.check(stream, owners).and(checked) {
            Ok(value) => {
                let call = issuer.number(fingerprint, site);
                Ok((Turn { issuer, call, stream }, value))
            }
            Err(why) => Err(issuer.refuse(fingerprint, site, why)),
        }
    }

    fn variant<T: Element>(&self, op: Op) -> Checked<Variant> {
        Variant::new(T::DTYPE, op, self.size())
    }

    fn check_root(&self, root: usize) -> Checked<()> {
        if root < self.size() {
            Ok(())
        } else {
            Err(format!("root {root} is no rank of a communicator of {}", self.size()))
        }
    }

    fn check_parts(&self, name: &str, len: usize, each: usize) -> Checked<()> {
        if each.checked_mul(self.size()) == Some(len) {
            Ok(())
        } else {
            Err(format!(
                "the {name} has {len} elements, but needs {each} for each of {} ranks",
                self.size()
            ))
        }
    }
}

fn fingerprint_of<T: Element>(kind: Kind, count: usize) -> Fingerprint {
    Fingerprint::new(kind).element(T::DTYPE.into()).count(count)
}
