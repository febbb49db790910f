//! Every collective, once: checks its arguments, says what peers must agree on, and runs it.

use std::sync::atomic::AtomicBool;

use super::operator::sealed::Resolved;
use super::{Operator, Plain, Writable, bytes_of};
use crate::call::{ElementType, Fingerprint, Kind, Site};
use crate::engine::{Collective, Parts};
use crate::error::Result;
use crate::group::Group;
use crate::mlx_ring::stand_in;
use crate::options::Order;

/// One call by the user.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub group: &'a Group,
    pub order: Order,
    pub site: Site,
    /// Set for a nonblocking call: whether its request has been cancelled.
    pub background: Option<&'a AtomicBool>,
}

/// Why a call is refused.
type Checked<T> = Result<T, String>;

pub(super) fn print<T: Plain>(kind: Kind) -> Fingerprint {
    Fingerprint::new(kind).element(ElementType::of::<T>())
}

impl Caller<'_> {
    pub(super) fn rank(&self) -> usize {
        self.group.roster.rank
    }

    pub(super) fn size(&self) -> usize {
        self.group.roster.size()
    }

    #[inline]
    pub(super) fn perform(
        self,
        fingerprint: Fingerprint,
        work: Checked<Collective<'_>>,
    ) -> impl Future<Output = Result<()>> {
        self.group.perform(fingerprint, self.site, work, self.background.is_some())
    }

    pub(super) fn barrier(self) -> impl Future<Output = Result<()>> {
        self.perform(Fingerprint::new(Kind::Barrier), Ok(Collective::Barrier))
    }

    pub(super) async fn broadcast<T: Plain>(
        self,
        kind: Kind,
        data: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.broadcast_as(print::<T>(kind).count(data.len()).root(root), data, root).await
    }

    /// A broadcast that is part of another call, and goes by that call's name.
    pub(super) async fn broadcast_as<T: Plain>(
        self,
        fingerprint: Fingerprint,
        data: &mut [T],
        root: usize,
    ) -> Result<()> {
        let mut data = Writable::new(data);
        let data = data.bytes();
        self.perform(
            fingerprint,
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
        let (fingerprint, mut data) = (print::<T>(kind).count(data.len()), Writable::new(data));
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
        self.group.perform_here(fingerprint, self.site, work)
    }

    #[inline(always)]
    fn reduction<'w>(
        self,
        fingerprint: Fingerprint,
        data: &'w mut [u8],
        Resolved { op, reducer }: Resolved<'w>,
        root: Option<usize>,
    ) -> (Fingerprint, Checked<Collective<'w>>) {
        let fingerprint = root
            .iter()
            .fold(fingerprint.op(op, self.order), |fingerprint, &root| fingerprint.root(root));
        let reducer = reducer.or_else(|why| {
            self.group.mlx_ring().and_then(|_| stand_in(fingerprint, data.len())).ok_or(why)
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
            (print::<T>(kind).count(data.len()).op(op, self.order), Writable::new(data));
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
        let fingerprint =
            even.map_or_else(|| print::<T>(kinds[1]), |count| print::<T>(kinds[0]).count(count));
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
        || print::<T>(even).count(own),
        |counts| print::<T>(varying).digest(bytes_of(counts)),
    )
}

/// A buffer's name and its number of elements.
type Buffer = (&'static str, usize);

/// Checks of arguments.
impl Caller<'_> {
    #[inline]
    pub(super) fn check_root(&self, root: usize) -> Checked<()> {
        if root < self.size() {
            Ok(())
        } else {
            Err(format!("root {root} is no rank of a communicator of {}", self.size()))
        }
    }

    /// Divides `whole` among the ranks, given this rank's `own` part.
    fn divide<T>(
        &self,
        whole: Buffer,
        counts: Option<&[usize]>,
        (own_name, own): Buffer,
    ) -> Checked<Parts> {
        let Some(counts) = counts else { return self.even::<T>(whole, own) };
        let parts = self.varying::<T>(whole, counts)?;
        match counts[self.rank()] {
            count if count == own => Ok(parts),
            count => {
                Err(format!("the {own_name} has {own} elements, but this rank's count is {count}"))
            }
        }
    }

    /// The parts of a buffer that only the root has, and those of the buffer that each rank has.
    fn divide_at<T>(
        &self,
        root: usize,
        whole: Buffer,
        counts: Option<&[usize]>,
        own: Buffer,
    ) -> Checked<(Parts, Parts)> {
        self.check_root(root)?;
        let whole =
            if self.rank() == root { self.divide::<T>(whole, counts, own)? } else { Parts::NONE };
        Ok((whole, Parts::Only { rank: root, len: own.1 * size_of::<T>() }))
    }

    fn even<T>(&self, (name, len): Buffer, each: usize) -> Checked<Parts> {
        if each.checked_mul(self.size()) == Some(len) {
            Ok(Parts::Even(each * size_of::<T>()))
        } else {
            Err(format!(
                "the {name} has {len} elements, but needs {each} for each of {} ranks",
                self.size()
            ))
        }
    }

    fn varying<T>(&self, (name, len): Buffer, counts: &[usize]) -> Checked<Parts> {
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if counts.len() != self.size() {
            return Err(format!(
                "there are {} counts for the {name}, but {} ranks",
                counts.len(),
                self.size()
            ));
        }
        if total != len as u128 {
            return Err(format!("the {name} has {len} elements, but its counts add up to {total}"));
        }
        Ok(Parts::of_lengths(counts.iter().map(|count| count * size_of::<T>())))
    }
}
