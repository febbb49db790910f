//! Describes each of MPI's collectives as one of distworld's.
//!
//! Between the sides of an intercommunicator each is an all-to-all, in which a side's own ranks exchange
//! nothing. A reduction then folds what has arrived.

use std::ops::Range;

use distworld::Pattern;

use super::Operation;
use super::call::{Collective, Kind, Reduction, reduce_locally};
use super::operation::Reducer;
use crate::datatype::signature::Element;
use crate::datatype::traits::*;
use crate::datatype::typemap::AsTypemap;
use crate::handle::Handle;
use crate::wire::{Bytes, Parts, Typed};

/// A communicator, and the rank of a call's root.
type Rooted<'h> = (&'h Handle, usize);

#[inline]
#[track_caller]
fn collective<'h, 'a>(
    handle: &'h Handle,
    kind: Kind<'a>,
    input: Typed<'a>,
    output: Typed<'a>,
) -> Collective<'h, 'a> {
    let element = match (input.bytes.len(), output.bytes.len()) {
        // No data is of any type, so all ranks must name the same. With variable counts, others may have some.
        (0, 0) if !matches!(kind, Kind::Exchange(_)) => Element::BYTE,
        (0, 0) if input.element == Element::BYTE => output.element,
        (_, 0) => input.element,
        (0, _) => output.element,
        _ => common_element(&input, &output),
    };
    let element = match kind {
        Kind::Reduce(_, Reducer::OnBytes(.., compared)) if input.bytes.len() > 0 => compared,
        _ => element,
    };
    Collective { handle, kind, element, input: input.bytes, output: output.bytes }
}

#[inline]
#[track_caller]
fn common_element(input: &Typed<'_>, output: &Typed<'_>) -> Element {
    let (sent, received) = (input.element, output.element);
    assert!(
        sent == received,
        "the buffer to send holds {sent}, but the one to receive into holds {received}"
    );
    sent
}

/// Leaves `output` as long as `input`, as a reduction's result is.
#[inline]
#[track_caller]
pub(super) fn fit_result(input: &Typed<'_>, output: &mut Typed<'_>) {
    let (needed, room) = (input.bytes.len(), output.bytes.len());
    if needed > 0 {
        common_element(input, output);
    }
    assert!(needed <= room, "the result has {needed} bytes, but its buffer has only {room}");
    output.bytes.truncate(needed);
}

/// Each rank of the remote side has a part of both buffers.
#[track_caller]
fn exchange<'h, 'a>(handle: &'h Handle, input: Parts<'a>, output: Parts<'a>) -> Collective<'h, 'a> {
    let of_all = |remote: Vec<Range<usize>>| {
        let mut all = vec![0..0; handle.comm.size()];
        all.splice(handle.remote.clone(), remote);
        all
    };
    let pattern = Pattern::AllToAll { input: of_all(input.ranges), output: of_all(output.ranges) };
    collective(handle, Kind::Exchange(pattern.into()), input.buffer, output.buffer)
}

#[track_caller]
pub(super) fn all_gather<'h, 'a>(
    handle: &'h Handle,
    input: &'a (impl Buffer + ?Sized),
    output: &'a mut (impl BufferMut + ?Sized),
) -> Collective<'h, 'a> {
    let ranks = handle.remote.len();
    let (input, output) = (Typed::input(input), Typed::even_output(output, ranks));
    if handle.is_inter() {
        return exchange(handle, Parts::repeated(input, ranks), Parts::even(output, ranks));
    }
    collective(handle, Kind::AllGather, input, output)
}

#[track_caller]
pub(super) fn all_gather_varcount<'h, 'a>(
    handle: &'h Handle,
    input: &'a (impl Buffer + ?Sized),
    output: &'a mut (impl PartitionedBufferMut + ?Sized),
) -> Collective<'h, 'a> {
    let ranks = handle.remote.len();
    let (input, output) = (Typed::input(input), Parts::output(output, ranks));
    if handle.is_inter() {
        return exchange(handle, Parts::repeated(input, ranks), output);
    }
    let pattern = Pattern::AllGather { output: output.ranges };
    collective(handle, Kind::Exchange(pattern.into()), input, output.buffer)
}

#[track_caller]
pub(super) fn all_to_all<'h, 'a>(
    handle: &'h Handle,
    input: &'a (impl Buffer + ?Sized),
    output: &'a mut (impl BufferMut + ?Sized),
) -> Collective<'h, 'a> {
    let ranks = handle.remote.len();
    let (input, output) = (Typed::even_input(input, ranks), Typed::even_output(output, ranks));
    if handle.is_inter() {
        return exchange(handle, Parts::even(input, ranks), Parts::even(output, ranks));
    }
    collective(handle, Kind::AllToAll, input, output)
}

#[track_caller]
pub(super) fn all_to_all_varcount<'h, 'a>(
    handle: &'h Handle,
    input: &'a (impl PartitionedBuffer + ?Sized),
    output: &'a mut (impl PartitionedBufferMut + ?Sized),
) -> Collective<'h, 'a> {
    exchange(
        handle,
        Parts::input(input, handle.remote.len()),
        Parts::output(output, handle.remote.len()),
    )
}

#[track_caller]
pub(super) fn broadcast<'h, 'a>(
    (handle, root): Rooted<'h>,
    buffer: &'a mut (impl BufferMut + ?Sized),
) -> Collective<'h, 'a> {
    let buffer =
        if handle.comm.rank() == root { Typed::in_place(buffer) } else { Typed::output(buffer) };
    collective(handle, Kind::Broadcast(root), Typed::NONE, buffer)
}

#[track_caller]
pub(super) fn gather<'h, 'a>(
    (handle, root): Rooted<'h>,
    input: &'a (impl Buffer + ?Sized),
    output: Typed<'a>,
) -> Collective<'h, 'a> {
    collective(handle, Kind::Gather(root), Typed::input(input), output)
}

#[track_caller]
pub(super) fn gather_varcount<'h, 'a>(
    (handle, root): Rooted<'h>,
    input: &'a (impl Buffer + ?Sized),
    output: Parts<'a>,
) -> Collective<'h, 'a> {
    let pattern = Pattern::Gather { output: output.ranges, root };
    collective(handle, Kind::Exchange(pattern.into()), Typed::input(input), output.buffer)
}

#[track_caller]
pub(super) fn scatter<'h, 'a>(
    (handle, root): Rooted<'h>,
    input: Typed<'a>,
    output: &'a mut (impl BufferMut + ?Sized),
) -> Collective<'h, 'a> {
    collective(handle, Kind::Scatter(root), input, Typed::output(output))
}

#[track_caller]
pub(super) fn scatter_varcount<'h, 'a>(
    (handle, root): Rooted<'h>,
    input: Parts<'a>,
    output: &'a mut (impl BufferMut + ?Sized),
) -> Collective<'h, 'a> {
    let pattern = Pattern::Scatter { input: input.ranges, root };
    collective(handle, Kind::Exchange(pattern.into()), input.buffer, Typed::output(output))
}

#[track_caller]
pub(super) fn reduce_to<'h, 'a>(
    (handle, root): Rooted<'h>,
    input: &'a (impl Buffer + ?Sized),
    output: Typed<'a>,
    op: impl Operation + 'a,
) -> Collective<'h, 'a> {
    reduce(handle, Reduction::Root(root), input, output, op)
}

/// Any reduction whose result is as long as its input.
#[inline(always)]
#[track_caller]
pub(super) fn reduce<'h, 'a>(
    handle: &'h Handle,
    reduction: Reduction,
    buffer: &'a (impl Buffer + ?Sized),
    mut output: Typed<'a>,
    op: impl Operation + 'a,
) -> Collective<'h, 'a> {
    let input = Typed::input(buffer);
    let reducer = Reducer::new(op.kind(), buffer.as_datatype().typemap(), buffer.count() as usize);
    match reduction {
        Reduction::Root(root) if root != handle.comm.rank() => {}
        Reduction::ExclusiveScan if handle.comm.rank() == 0 => output = Typed::NONE,
        _ => fit_result(&input, &mut output),
    }
    if reduction == Reduction::All && handle.is_inter() {
        return reduce_across(handle, Parts::repeated(input, handle.remote.len()), output, reducer);
    }
    handle.intra("scan");
    collective(handle, Kind::Reduce(reduction, reducer), input, output)
}

#[track_caller]
pub(super) fn reduce_scatter<'h, 'a>(
    handle: &'h Handle,
    input: &'a (impl Buffer + ?Sized),
    output: &'a mut (impl BufferMut + ?Sized),
    op: impl Operation + 'a,
) -> Collective<'h, 'a> {
    let (mut input, count) = (Typed::input(input), output.count().max(0) as usize);
    let reducer = Reducer::new(op.kind(), output.as_datatype().typemap(), count);
    let output = Typed::output(output);
    input.bytes.truncate(output.bytes.len() * handle.local.len());
    if handle.is_inter() {
        return reduce_across(handle, Parts::even(input, handle.remote.len()), output, reducer);
    }
    collective(handle, Kind::Reduce(Reduction::Scatter, reducer), input, output)
}

/// Gives `output` the reduction of the parts that the other side has for this rank.
#[cold]
#[track_caller]
fn reduce_across<'h, 'a>(
    handle: &'h Handle,
    input: Parts<'a>,
    output: Typed<'a>,
    reducer: Reducer<'a>,
) -> Collective<'h, 'a> {
    let (Typed { bytes: mut result, element }, ranks) = (output, handle.remote.len());
    let len = result.len();
    let fold = move |arrived: &[u8]| {
        let mut values = Vec::from_iter(arrived.chunks(len.max(1)).map(<[u8]>::to_vec));
        // The pairwise tree, a level at a time.
        while values.len() > 1 {
            let level = values.chunks_mut(2).map(|pair| {
                if let [left, right] = pair {
                    reduce_locally(&reducer, element, left, right);
                }
                pair.last_mut().map(std::mem::take).unwrap_or_default()
            });
            values = level.collect();
        }
        result.as_mut().copy_from_slice(&values.concat());
        result.deliver_all();
    };
    let arrivals =
        Typed { bytes: Bytes::staged(vec![0; len * ranks], Some(Box::new(fold))), element };
    exchange(handle, input, Parts::even(arrivals, ranks))
}
