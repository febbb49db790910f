//! Describes each collective: its fingerprint, which all ranks must agree on, and its work in bytes.
//!
//! A user's buffers hold the elements that the handle's settings say. The library's own traffic, which
//! goes through `all_gather_as` and `broadcast_vec`, holds those of its Rust type.

use std::ops::Range;

use super::Operator;
use super::arguments::{Buffer, Checked, Division, check_same_length};
use super::caller::Caller;
use super::operator::sealed::Resolved;
use crate::backend::{Collective, Parts, ReduceBuffers, Slices};
use crate::reduce::{Plain, Writable, bytes_of};
use crate::types::{ElementType, Fingerprint, Kind, Result};

impl Caller<'_> {
    pub(super) fn barrier(self) -> impl Future<Output = Result<()>> {
        self.run(Fingerprint::new(Kind::Barrier), Ok(Collective::Barrier))
    }

    pub(super) async fn broadcast<T: Plain>(self, data: &mut [T], root: usize) -> Result<()> {
        let buffer = Buffer::new("buffer", data, self.settings.element::<T>());
        let fingerprint =
            Fingerprint::new(Kind::Broadcast).element(buffer.element).count(buffer.count);
        self.broadcast_as(fingerprint, data, root, buffer.check_whole()).await
    }

    /// A broadcast of the library's own data, as part of the call `kind`.
    pub(super) async fn broadcast_vec<T: Plain>(
        self,
        kind: Kind,
        data: &mut Vec<T>,
        root: usize,
    ) -> Result<()> {
        self.broadcast_vec_of(ElementType::of::<T>(), kind, data, root).await
    }

    /// The count, and then the elements.
    pub(super) async fn broadcast_vec_of<T: Plain>(
        self,
        element: ElementType,
        kind: Kind,
        data: &mut Vec<T>,
        root: usize,
    ) -> Result<()> {
        let buffer = Buffer::new("buffer", data, element);
        let (fingerprint, mut count) = (Fingerprint::new(kind).element(element), [buffer.count]);
        let checked = if self.rank() == root { buffer.check_whole() } else { Ok(()) };
        self.broadcast_as(fingerprint, &mut count, root, checked).await?;
        let len = element.slice_len::<T>(count[0]);
        if data.len() != len {
            *data = self.allocate_vec(kind, len)?;
        }
        self.broadcast_as(fingerprint.count(count[0]), data, root, Ok(())).await
    }

    async fn broadcast_as<T: Plain>(
        self,
        fingerprint: Fingerprint,
        data: &mut [T],
        root: usize,
        checked: Checked<()>,
    ) -> Result<()> {
        let mut data = Writable::new(data);
        let checked = self.check_root(root).and(checked);
        let work = checked.map(|()| Collective::Broadcast { data: data.bytes(), root });
        self.run(fingerprint.root(root), work).await
    }

    /// With no `input`, the operand is in `output`.
    #[inline]
    pub(super) async fn reduce<T: Plain>(
        self,
        kind: Kind,
        input: Option<&[T]>,
        output: &mut [T],
        op: &impl Operator<T>,
        root: Option<usize>,
    ) -> Result<()> {
        let resolved = op.resolve(self, self.size());
        let (fingerprint, reducer) =
            resolved.in_place(kind, input.unwrap_or(output), self.settings.order);
        let (mut output, checked) =
            result_place(input, output, root.is_none_or(|root| root == self.rank()));
        let data = ReduceBuffers::new(input.map(bytes_of), output.bytes());
        let reducer = root.map_or(Ok(()), |root| self.check_root(root)).and(checked).and(reducer);
        let work = reducer.map(|reducer| Collective::Reduce { data, reducer, root });
        self.run(fingerprint.root(root), work).await
    }

    /// With no `input`, the operand is in `output`.
    pub(super) async fn scan<T: Plain>(
        self,
        input: Option<&[T]>,
        output: &mut [T],
        op: &impl Operator<T>,
        is_inclusive: bool,
    ) -> Result<()> {
        let ranks = self.rank() + usize::from(is_inclusive);
        let resolved = op.resolve(self, ranks.max(1));
        let kind = if is_inclusive { Kind::Scan } else { Kind::ExclusiveScan };
        let (fingerprint, reducer) =
            resolved.in_place(kind, input.unwrap_or(output), self.settings.order);
        let (mut output, checked) = result_place(input, output, ranks > 0);
        let data = ReduceBuffers::new(input.map(bytes_of), output.bytes());
        let work =
            checked.and(reducer).map(|reducer| Collective::Scan { data, reducer, is_inclusive });
        self.run(fingerprint, work).await
    }

    pub(super) async fn reduce_scatter<T: Plain>(
        self,
        input: &[T],
        division: Division<'_>,
        output: &mut [T],
        op: &impl Operator<T>,
    ) -> Result<()> {
        let Resolved { op, element, reducer } = op.resolve(self, self.size());
        let [whole, own] = Buffer::input_and_output(input, output, element);
        let kinds = [Kind::ReduceScatter, Kind::ReduceScatterV];
        let fingerprint = fingerprint_of_counts(kinds, own, division).op(op, self.settings.order);
        let parts = self.divide(whole, division, own);
        let (input, mut output) = (Slices::One(bytes_of(input)), Writable::new(output));
        let output = output.bytes();
        let work = parts.and_then(|parts| {
            Ok(Collective::ReduceScatter { input, output, parts, reducer: reducer? })
        });
        self.run(fingerprint, work).await
    }

    pub(super) async fn all_gather<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        division: Division<'_>,
    ) -> Result<()> {
        let [own, whole] = self.buffers(input, output);
        let fingerprint = fingerprint_of_counts([Kind::AllGather, Kind::AllGatherV], own, division);
        self.run_all_gather(fingerprint, input, output, self.divide(whole, division, own)).await
    }

    pub(super) async fn all_gather_in_place<T: Plain>(
        self,
        data: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let whole = Buffer::new("buffer", data, self.settings.element::<T>());
        let division = Division::Counts(counts);
        let fingerprint = fingerprint_of_counts([Kind::AllGatherV; 2], whole, division);
        self.run_all_gather(fingerprint, &[], data, self.parts(whole, division, 0)).await
    }

    /// An all-gather of the library's own data that is part of another call, and goes by that call's name.
    pub(super) async fn all_gather_as<T: Plain>(
        self,
        fingerprint: Fingerprint,
        input: &[T],
        output: &mut [T],
        counts: Option<&[usize]>,
    ) -> Result<()> {
        let [own, whole] = Buffer::input_and_output(input, output, ElementType::of::<T>());
        let parts = self.divide(whole, counts.map_or(Division::Even, Division::Counts), own);
        self.run_all_gather(fingerprint, input, output, parts).await
    }

    async fn run_all_gather<T: Plain>(
        self,
        fingerprint: Fingerprint,
        input: &[T],
        output: &mut [T],
        parts: Checked<Parts>,
    ) -> Result<()> {
        let (input, mut output) = (bytes_of(input), Writable::new(output));
        let output = Slices::One(output.bytes());
        self.run(fingerprint, parts.map(|parts| Collective::AllGather { input, output, parts }))
            .await
    }

    pub(super) async fn gather<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        division: Division<'_>,
        root: usize,
    ) -> Result<()> {
        let [own, whole] = self.buffers(input, output);
        let parts = self.divide_at(root, whole, division, own).map(|(whole, own)| (own, whole));
        let (kinds, even) =
            ([Kind::Gather, Kind::GatherV], division.is_even().then_some(own.count));
        self.run_exchange(kinds, even, Some(root), input, output, parts).await
    }

    pub(super) async fn scatter<T: Plain>(
        self,
        input: &[T],
        division: Division<'_>,
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        let [whole, own] = self.buffers(input, output);
        let parts = self.divide_at(root, whole, division, own);
        let (kinds, even) =
            ([Kind::Scatter, Kind::ScatterV], division.is_even().then_some(own.count));
        self.run_exchange(kinds, even, Some(root), input, output, parts).await
    }

    /// The divisions of the input and of the output are both even, or neither is.
    pub(super) async fn all_to_all<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        [sends, receives]: [Division<'_>; 2],
    ) -> Result<()> {
        let ([from, into], size) = (self.buffers(input, output), self.size());
        let each = from.count / size;
        let parts = from.check_whole().and_then(|()| {
            if sends.is_even() && !from.count.is_multiple_of(size) {
                let count = from.count;
                return Err(format!(
                    "the input has {count} elements, which {size} ranks cannot share evenly"
                ));
            }
            Ok((self.parts(from, sends, each)?, self.parts(into, receives, each)?))
        });
        let (kinds, even) = ([Kind::AllToAll, Kind::AllToAllV], sends.is_even().then_some(each));
        self.run_exchange(kinds, even, None, input, output, parts).await
    }

    /// `even` is the count of every part, if all have the same. `parts` has the sends and the receives.
    async fn run_exchange<T: Plain>(
        self,
        kinds: [Kind; 2],
        even: Option<usize>,
        root: Option<usize>,
        input: &[T],
        output: &mut [T],
        parts: Checked<(Parts, Parts)>,
    ) -> Result<()> {
        let element = self.settings.element::<T>();
        let fingerprint = even.map_or_else(
            || Fingerprint::new(kinds[1]),
            |count| Fingerprint::new(kinds[0]).count(count),
        );
        let (input, mut output, longest) =
            (bytes_of(input), Writable::new(output), even.map(|count| count * element.size));
        let (input, output) = (Slices::One(input), Slices::One(output.bytes()));
        let work = parts.map(|(sends, receives)| Collective::Exchange {
            input,
            sends,
            output,
            receives,
            longest,
        });
        self.run(fingerprint.element(element).root(root), work).await
    }

    fn buffers<T: Plain>(&self, input: &[T], output: &[T]) -> [Buffer; 2] {
        Buffer::input_and_output(input, output, self.settings.element::<T>())
    }
}

/// The fingerprint of a call in which every rank knows every count. Where a rank keeps the parts is no
/// concern of the others.
pub(super) fn fingerprint_of_counts(
    [even, varying]: [Kind; 2],
    own: Buffer,
    division: Division,
) -> Fingerprint {
    let of_counts = |counts: &[usize]| Fingerprint::new(varying).digest(bytes_of(counts));
    let fingerprint = match division {
        Division::Even => Fingerprint::new(even).count(own.count),
        Division::Counts(counts) => of_counts(counts),
        Division::Ranges(ranges) => of_counts(&ranges.iter().map(Range::len).collect::<Vec<_>>()),
    };
    fingerprint.element(own.element)
}

/// What a reduction may write of `output`.
#[inline(always)]
fn result_place<'a, T: Plain>(
    input: Option<&[T]>,
    output: &'a mut [T],
    gets_result: bool,
) -> (Writable<'a, T>, Checked<()>) {
    match input {
        Some(_) if !gets_result => (Writable::new(&mut []), Ok(())),
        _ => {
            let checked = input.map_or(Ok(()), |input| check_same_length(input, output));
            (Writable::new(output), checked)
        }
    }
}
