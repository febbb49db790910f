//! Describes each collective: its fingerprint, which all ranks must agree on, and its work in bytes.

use super::Operator;
use super::arguments::Checked;
use super::caller::Caller;
use super::operator::sealed::Resolved;
use crate::backend::{Collective, Parts};
use crate::reduce::{Plain, Writable, bytes_of};
use crate::types::{Fingerprint, Kind, Result};

impl Caller<'_> {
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
            Fingerprint::of::<T>(kind).count(data.len()).op(op, self.settings.order).root(root);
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
        let fingerprint = Fingerprint::of::<T>(kind).count(data.len()).op(op, self.settings.order);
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
        .op(op, self.settings.order);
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
