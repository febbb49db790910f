//! Describes each collective: its fingerprint, which all ranks must agree on, and its work in bytes.

use std::sync::atomic::AtomicBool;

use super::arguments::Checked;
use super::operator::sealed::Resolved;
use super::{Operator, SourceFilter, TagFilter};
use crate::backend::{Collective, Parts};
use crate::reduce::{Order, Plain, Writable, bytes_of};
use crate::runtime::CommState;
use crate::types::{Call, Error, ErrorKind, Fingerprint, Kind, RecvSpec, Result, Site, zeroed_vec};

/// The context of one call by the user. It is `pub` only because the sealed part of [`Operator`] names it.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub(super) comm: &'a CommState,
    pub(super) order: Order,
    pub(super) site: Site,
    /// Set for a nonblocking call: the flag that cancels its request.
    pub(super) cancel: Option<&'a AtomicBool>,
}

impl<'a> Caller<'a> {
    pub(super) fn rank(&self) -> usize {
        self.comm.group.rank
    }

    pub(super) fn size(&self) -> usize {
        self.comm.group.size()
    }

    /// A call that is no collective, or that is made of several.
    #[inline]
    pub(super) fn call(&self, kind: Kind) -> Call {
        Call::unnumbered(kind, self.site)
    }

    #[inline]
    pub(super) fn recv_spec(&self, source: SourceFilter, tag: TagFilter) -> RecvSpec<'a> {
        RecvSpec { source: source.0, tag: tag.0, cancel: self.cancel }
    }

    #[inline]
    pub(super) fn run(
        self,
        fingerprint: Fingerprint,
        work: Checked<Collective<'_>>,
    ) -> impl Future<Output = Result<()>> {
        let limit = self.comm.process.options.op_timeout;
        self.comm.run(limit, fingerprint, self.site, work, self.cancel.is_some())
    }

    pub(super) fn refuse(&self, fingerprint: Fingerprint, reason: String) -> Error {
        self.comm.refuse(fingerprint, self.site, reason)
    }

    /// Allocates for a length that a peer chose.
    pub(super) fn allocate_vec<T: Plain>(&self, kind: Kind, len: usize) -> Result<Vec<T>> {
        zeroed_vec(len).map_err(|cause| self.fail(kind, cause))
    }

    /// Fails the communicator between two steps of one call. The other ranks go on to the next step, and
    /// would otherwise wait there for this one.
    pub(super) fn fail(&self, kind: Kind, cause: ErrorKind) -> Error {
        self.comm.error(self.comm.fail_with(cause), Some(self.call(kind)))
    }

    pub(super) fn barrier(self) -> impl Future<Output = Result<()>> {
        self.run(Fingerprint::new(Kind::Barrier), Ok(Collective::Barrier))
    }

    pub(super) async fn broadcast<T: Plain>(self, data: &mut [T], root: usize) -> Result<()> {
        self.broadcast_as(Fingerprint::of::<T>(Kind::Broadcast).count(data.len()), data, root).await
    }

    /// The length, and then the elements.
    pub(super) async fn broadcast_vec<T: Plain>(
        self,
        kind: Kind,
        data: &mut Vec<T>,
        root: usize,
    ) -> Result<()> {
        let (fingerprint, mut len) = (Fingerprint::of::<T>(kind), [data.len()]);
        self.broadcast_as(fingerprint, &mut len, root).await?;
        if data.len() != len[0] {
            *data = self.allocate_vec(kind, len[0])?;
        }
        self.broadcast_as(fingerprint.count(data.len()), data, root).await
    }

    async fn broadcast_as<T: Plain>(
        self,
        fingerprint: Fingerprint,
        data: &mut [T],
        root: usize,
    ) -> Result<()> {
        let mut data = Writable::new(data);
        let work =
            self.check_root(root).map(|()| Collective::Broadcast { data: data.bytes(), root });
        self.run(fingerprint.root(root), work).await
    }

    #[inline]
    pub(super) async fn reduce<T: Plain>(
        self,
        kind: Kind,
        data: &mut [T],
        op: &impl Operator<T>,
        root: Option<usize>,
    ) -> Result<()> {
        let Resolved { op, reducer } = op.resolve(self, self.size());
        let fingerprint =
            Fingerprint::of::<T>(kind).count(data.len()).op(op, self.order).root(root);
        let mut data = Writable::new(data);
        let (data, reducer) =
            (data.bytes(), root.map_or(Ok(()), |root| self.check_root(root)).and(reducer));
        self.run(fingerprint, reducer.map(|reducer| Collective::Reduce { data, reducer, root }))
            .await
    }

    pub(super) async fn scan<T: Plain>(
        self,
        data: &mut [T],
        op: &impl Operator<T>,
        is_inclusive: bool,
    ) -> Result<()> {
        let Resolved { op, reducer } =
            op.resolve(self, (self.rank() + usize::from(is_inclusive)).max(1));
        let kind = if is_inclusive { Kind::Scan } else { Kind::ExclusiveScan };
        let fingerprint = Fingerprint::of::<T>(kind).count(data.len()).op(op, self.order);
        let mut data = Writable::new(data);
        let work =
            reducer.map(|reducer| Collective::Scan { data: data.bytes(), reducer, is_inclusive });
        self.run(fingerprint, work).await
    }

    /// With no `counts`, every rank gets an equal part.
    pub(super) async fn reduce_scatter<T: Plain>(
        self,
        input: &[T],
        counts: Option<&[usize]>,
        output: &mut [T],
        op: &impl Operator<T>,
    ) -> Result<()> {
        let Resolved { op, reducer } = op.resolve(self, self.size());
        let fingerprint = fingerprint_of_counts::<T>(
            [Kind::ReduceScatter, Kind::ReduceScatterV],
            output.len(),
            counts,
        )
        .op(op, self.order);
        let parts = self.divide::<T>(("input", input.len()), counts, ("output", output.len()));
        let (input, mut output) = (bytes_of(input), Writable::new(output));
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
        counts: Option<&[usize]>,
    ) -> Result<()> {
        let fingerprint =
            fingerprint_of_counts::<T>([Kind::AllGather, Kind::AllGatherV], input.len(), counts);
        self.all_gather_as(fingerprint, input, output, counts).await
    }

    /// An all-gather that is part of another call, and goes by that call's name.
    pub(super) async fn all_gather_as<T: Plain>(
        self,
        fingerprint: Fingerprint,
        input: &[T],
        output: &mut [T],
        counts: Option<&[usize]>,
    ) -> Result<()> {
        let parts = self.divide::<T>(("output", output.len()), counts, ("input", input.len()));
        let (input, mut output) = (bytes_of(input), Writable::new(output));
        let output = output.bytes();
        self.run(fingerprint, parts.map(|parts| Collective::AllGather { input, output, parts }))
            .await
    }

    pub(super) async fn gather<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        counts: Option<&[usize]>,
        root: usize,
    ) -> Result<()> {
        let parts =
            self.divide_at::<T>(root, ("output", output.len()), counts, ("input", input.len()));
        let (even, parts) =
            (counts.is_none().then_some(input.len()), parts.map(|(whole, own)| (own, whole)));
        self.exchange([Kind::Gather, Kind::GatherV], even, Some(root), input, output, parts).await
    }

    pub(super) async fn scatter<T: Plain>(
        self,
        input: &[T],
        counts: Option<&[usize]>,
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        let parts =
            self.divide_at::<T>(root, ("input", input.len()), counts, ("output", output.len()));
        let even = counts.is_none().then_some(output.len());
        self.exchange([Kind::Scatter, Kind::ScatterV], even, Some(root), input, output, parts).await
    }

    /// `counts` has those of the input and those of the output.
    pub(super) async fn all_to_all<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        counts: Option<[&[usize]; 2]>,
    ) -> Result<()> {
        let each = input.len() / self.size();
        let parts = |name, len, side: usize| match counts {
            Some(counts) => self.varying::<T>((name, len), counts[side]),
            None if !input.len().is_multiple_of(self.size()) => Err(format!(
                "the input has {} elements, which {} ranks cannot share evenly",
                input.len(),
                self.size()
            )),
            None => self.even::<T>((name, len), each),
        };
        let parts = parts("input", input.len(), 0)
            .and_then(|sends| Ok((sends, parts("output", output.len(), 1)?)));
        let even = counts.is_none().then_some(each);
        self.exchange([Kind::AllToAll, Kind::AllToAllV], even, None, input, output, parts).await
    }

    /// `even` is the count of every part, if all have the same. `parts` has the sends and the receives.
    async fn exchange<T: Plain>(
        self,
        kinds: [Kind; 2],
        even: Option<usize>,
        root: Option<usize>,
        input: &[T],
        output: &mut [T],
        parts: Checked<(Parts, Parts)>,
    ) -> Result<()> {
        let fingerprint = even.map_or_else(
            || Fingerprint::of::<T>(kinds[1]),
            |count| Fingerprint::of::<T>(kinds[0]).count(count),
        );
        let (input, mut output, longest) =
            (bytes_of(input), Writable::new(output), even.map(|count| count * size_of::<T>()));
        let output = output.bytes();
        let work = parts.map(|(sends, receives)| Collective::Exchange {
            input,
            sends,
            output,
            receives,
            longest,
        });
        self.run(fingerprint.root(root), work).await
    }
}

/// The fingerprint of a call in which every rank knows every count.
fn fingerprint_of_counts<T: Plain>(
    [even, varying]: [Kind; 2],
    own: usize,
    counts: Option<&[usize]>,
) -> Fingerprint {
    counts.map_or_else(
        || Fingerprint::of::<T>(even).count(own),
        |counts| Fingerprint::of::<T>(varying).digest(bytes_of(counts)),
    )
}
