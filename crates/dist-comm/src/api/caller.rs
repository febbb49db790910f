//! Every collective, once: says what peers must agree on, and runs it.

use std::sync::atomic::AtomicBool;

use super::Operator;
use super::arguments::Checked;
use super::operator::sealed::Resolved;
use crate::backend::mlx_ring::stand_in;
use crate::backend::{Collective, Parts};
use crate::reduce::{Order, Plain, Writable, bytes_of};
use crate::runtime::CommState;
use crate::types::{
    Call, ElementType, Error, ErrorKind, Fingerprint, Kind, Result, Site, zeroed_vec,
};

/// One call by the user.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub comm: &'a CommState,
    pub order: Order,
    pub site: Site,
    /// Set for a nonblocking call: whether its request has been cancelled.
    pub background: Option<&'a AtomicBool>,
}

pub(super) fn fingerprint_of<T: Plain>(kind: Kind) -> Fingerprint {
    Fingerprint::new(kind).element(ElementType::of::<T>())
}

impl Caller<'_> {
    pub(super) fn rank(&self) -> usize {
        self.comm.group.rank
    }

    pub(super) fn size(&self) -> usize {
        self.comm.group.size()
    }

    #[inline]
    pub(super) fn perform(
        self,
        fingerprint: Fingerprint,
        work: Checked<Collective<'_>>,
    ) -> impl Future<Output = Result<()>> {
        self.comm.perform(fingerprint, self.site, work, self.background.is_some())
    }

    /// For a length that a peer chose.
    pub(super) fn make_room<T: Plain>(&self, kind: Kind, len: usize) -> Result<Vec<T>> {
        zeroed_vec(len).map_err(|cause| self.fail(kind, cause))
    }

    /// Fails the communicator between two steps of one call, since the other ranks go on to the next.
    pub(super) fn fail(&self, kind: Kind, cause: ErrorKind) -> Error {
        self.comm.error(self.comm.fail_with(cause), Some(Call::unnumbered(kind, self.site)))
    }

    pub(super) fn barrier(self) -> impl Future<Output = Result<()>> {
        self.perform(Fingerprint::new(Kind::Barrier), Ok(Collective::Barrier))
    }

    pub(super) async fn broadcast<T: Plain>(self, data: &mut [T], root: usize) -> Result<()> {
        self.broadcast_as(fingerprint_of::<T>(Kind::Broadcast).count(data.len()), data, root).await
    }

    /// The length, and then the elements.
    pub(super) async fn broadcast_vec<T: Plain>(
        self,
        kind: Kind,
        data: &mut Vec<T>,
        root: usize,
    ) -> Result<()> {
        let (fingerprint, mut len) = (fingerprint_of::<T>(kind), [data.len()]);
        self.broadcast_as(fingerprint, &mut len, root).await?;
        if data.len() != len[0] {
            *data = self.make_room(kind, len[0])?;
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
        let data = data.bytes();
        self.perform(
            fingerprint.root(root),
            self.check_root(root).map(|()| Collective::Broadcast { data, root }),
        )
        .await
    }

    #[inline]
    pub(super) async fn reduce<T: Plain>(
        self,
        kind: Kind,
        data: &mut [T],
        op: &impl Operator<T>,
        root: Option<usize>,
    ) -> Result<()> {
        let (fingerprint, mut data) =
            (fingerprint_of::<T>(kind).count(data.len()), Writable::new(data));
        let (fingerprint, work) =
            self.reduction(fingerprint, data.bytes(), op.resolve(self.order, self.size()), root);
        self.perform(fingerprint, work).await
    }

    /// A blocking all-reduce.
    #[inline]
    pub(super) fn all_reduce_here(
        self,
        fingerprint: Fingerprint,
        data: &mut [u8],
        op: Resolved<'_>,
    ) -> Result<()> {
        let (fingerprint, work) = self.reduction(fingerprint, data, op, None);
        self.comm.perform_here(fingerprint, self.site, work)
    }

    #[inline(always)]
    fn reduction<'w>(
        self,
        fingerprint: Fingerprint,
        data: &'w mut [u8],
        Resolved { op, reducer }: Resolved<'w>,
        root: Option<usize>,
    ) -> (Fingerprint, Checked<Collective<'w>>) {
        let fingerprint = fingerprint.op(op, self.order);
        let fingerprint = root.map_or(fingerprint, |root| fingerprint.root(root));
        let reducer = reducer.or_else(|why| {
            self.comm.mlx_ring().and_then(|_| stand_in(fingerprint, data.len())).ok_or(why)
        });
        let reducer = root.map_or(Ok(()), |root| self.check_root(root)).and(reducer);
        (fingerprint, reducer.map(|reducer| Collective::Reduce { data, reducer, root }))
    }

    pub(super) async fn scan<T: Plain>(
        self,
        data: &mut [T],
        op: &impl Operator<T>,
        is_inclusive: bool,
    ) -> Result<()> {
        let Resolved { op, reducer } =
            op.resolve(self.order, (self.rank() + usize::from(is_inclusive)).max(1));
        let kind = if is_inclusive { Kind::Scan } else { Kind::ExclusiveScan };
        let (fingerprint, mut data) =
            (fingerprint_of::<T>(kind).count(data.len()).op(op, self.order), Writable::new(data));
        let data = data.bytes();
        self.perform(
            fingerprint,
            reducer.map(|reducer| Collective::Scan { data, reducer, is_inclusive }),
        )
        .await
    }

    /// With no `counts`, every rank gets an equal part.
    pub(super) async fn reduce_scatter<T: Plain>(
        self,
        input: &[T],
        counts: Option<&[usize]>,
        output: &mut [T],
        op: &impl Operator<T>,
    ) -> Result<()> {
        let Resolved { op, reducer } = op.resolve(self.order, self.size());
        let fingerprint =
            shape::<T>([Kind::ReduceScatter, Kind::ReduceScatterV], output.len(), counts)
                .op(op, self.order);
        let parts = self.divide::<T>(("input", input.len()), counts, ("output", output.len()));
        let (input, mut output) = (bytes_of(input), Writable::new(output));
        let output = output.bytes();
        let work = parts.and_then(|parts| {
            Ok(Collective::ReduceScatter { input, output, parts, reducer: reducer? })
        });
        self.perform(fingerprint, work).await
    }

    pub(super) async fn all_gather<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        counts: Option<&[usize]>,
    ) -> Result<()> {
        let fingerprint = shape::<T>([Kind::AllGather, Kind::AllGatherV], input.len(), counts);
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
        self.perform(fingerprint, parts.map(|parts| Collective::AllGather { input, output, parts }))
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
        let kinds = [Kind::Gather, Kind::GatherV];
        let even = counts.is_none().then_some(input.len());
        self.exchange(
            kinds,
            even,
            Some(root),
            input,
            output,
            parts.map(|(whole, own)| (own, whole)),
        )
        .await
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
        self.exchange(
            [Kind::AllToAll, Kind::AllToAllV],
            counts.is_none().then_some(each),
            None,
            input,
            output,
            parts,
        )
        .await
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
            || fingerprint_of::<T>(kinds[1]),
            |count| fingerprint_of::<T>(kinds[0]).count(count),
        );
        let fingerprint = root.map_or(fingerprint, |root| fingerprint.root(root));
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
        self.perform(fingerprint, work).await
    }
}

/// For the calls in which every rank knows every count.
fn shape<T: Plain>(
    [even, varying]: [Kind; 2],
    own: usize,
    counts: Option<&[usize]>,
) -> Fingerprint {
    counts.map_or_else(
        || fingerprint_of::<T>(even).count(own),
        |counts| fingerprint_of::<T>(varying).digest(bytes_of(counts)),
    )
}
