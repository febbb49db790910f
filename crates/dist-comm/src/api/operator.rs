//! What a reduction can be given: a built-in operator or a function of the user's.

use std::fmt;

use bytemuck::Pod;
use sealed::{Resolve, Resolved};

use super::arguments::{Buffer, Checked};
use super::caller::Caller;
use crate::reduce::{Dtype, Element, Located, MAX_USER_ELEMENT, Op, Order, Plain, Reducer, UserOp};
use crate::types::{ElementType, Fingerprint, Kind};

/// The largest element of a [`SliceOp`], in bytes. A fingerprint has 32 bits for an element's size.
const MAX_SLICE_ELEMENT: usize = 1 << 30;

/// An operator that reduces elements of type `T`.
///
/// It is an [`Op`] for the built-in [`Element`] types and for [`Located`] values, any `Fn(T, T) -> T`
/// for a [`Pod`] type of up to 2 KiB, or a [`SliceOp`] for larger elements. A function must be
/// associative and the same on all ranks. It need not commute: the lower ranks' value is always on the
/// left. It may run on any thread that makes progress, and always in the default floating-point mode.
///
/// ```
/// # let world = dist_comm::Communicator::alone();
/// // The interval that covers every rank's.
/// let mut span = [[0.25, 0.5]];
/// world.all_reduce(&mut span, |a: [f64; 2], b: [f64; 2]| [a[0].min(b[0]), a[1].max(b[1])])?;
/// # Ok::<(), dist_comm::Error>(())
/// ```
pub trait Operator<T: Plain>: sealed::Resolve<T> + Sync {}

impl<T: Element> Operator<T> for Op {}
impl<T: Element + Pod + PartialOrd> Operator<Located<T>> for Op {}
impl<T: Pod + Plain, F: Fn(T, T) -> T + Sync> Operator<T> for F {}
impl<T: Pod + Plain, F: Fn(&mut [T], &[T]) + Sync> Operator<T> for SliceOp<F> {}

/// An operator of the user's on elements that are large, or whose size is known only at run time.
///
/// One element is a run of a buffer's values, and counts are in such elements. The function works in
/// place, so no element passes through the stack.
///
/// ```
/// # use dist_comm::SliceOp;
/// # let world = dist_comm::Communicator::alone();
/// // The 1000 best scores of all ranks, in falling order.
/// let keep_best = SliceOp::new(1000, |left: &mut [u32], right: &[u32]| {
///     let mut both = [left, right].concat();
///     both.sort_by(|a, b| b.cmp(a));
///     left.copy_from_slice(&both[..1000]);
/// });
/// let mut scores: Vec<u32> = (0..1000).rev().collect();
/// world.all_reduce(&mut scores, keep_best)?;
/// # Ok::<(), dist_comm::Error>(())
/// ```
#[derive(Clone, Copy)]
#[doc(alias = "MPI_Op_create")]
pub struct SliceOp<F> {
    len: usize,
    function: F,
}

impl<F> SliceOp<F> {
    /// An operator on elements of `len` values each. `function(left, right)` gets one element on each
    /// side, and replaces `left`, which is the lower ranks', with the result.
    ///
    /// A call refuses it unless an element has from 1 byte to 1 GiB.
    pub fn new<T>(len: usize, function: F) -> Self
    where
        F: Fn(&mut [T], &[T]),
    {
        Self { len, function }
    }
}

impl<F> fmt::Debug for SliceOp<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SliceOp").field("len", &self.len).finish_non_exhaustive()
    }
}

pub(super) mod sealed {
    use super::{Caller, ElementType, Op, Reducer};

    pub struct Resolved<'a> {
        /// `None` for a function of the user's.
        pub(crate) op: Option<Op>,
        /// What the operator takes for one element.
        pub(crate) element: ElementType,
        /// Or why the operator is refused.
        pub(crate) reducer: Result<Reducer<'a>, String>,
    }

    pub trait Resolve<T> {
        /// `ranks` is what a mean divides by.
        fn resolve(&self, caller: Caller<'_>, ranks: usize) -> Resolved<'_>;
    }
}

impl<'a> Resolved<'a> {
    /// The fingerprint and the reducer of a call whose only buffer is `data`.
    #[inline(always)]
    pub(super) fn in_place<T>(
        self,
        kind: Kind,
        data: &[T],
        order: Order,
    ) -> (Fingerprint, Checked<Reducer<'a>>) {
        let Self { op, element, mut reducer } = self;
        let buffer = Buffer::new("buffer", data, element);
        if let Err(reason) = buffer.check_whole() {
            reducer = Err(reason);
        }
        (Fingerprint::new(kind).element(element).count(buffer.count).op(op, order), reducer)
    }
}

impl Caller<'_> {
    #[inline(always)]
    pub(super) fn built_in(self, dtype: Dtype, op: Op, ranks: usize) -> Resolved<'static> {
        /// Boxed so that it [returns in registers](Reducer).
        #[cold]
        #[inline(never)]
        fn undefined(dtype: Dtype, op: Op) -> Box<str> {
            format!("{op} is not defined for {dtype}").into()
        }
        let reducer = self.comm.process.protocol.reducer(dtype, op, self.settings.order, ranks);
        Resolved {
            op: Some(op),
            element: dtype.into(),
            reducer: reducer.ok_or_else(|| undefined(dtype, op).into()),
        }
    }

    /// A function of the user's on buffers of `T`, whose elements have `size` bytes.
    #[inline]
    fn user_op<'a, T: 'static>(self, size: usize, op: Checked<UserOp<'a>>) -> Resolved<'a> {
        let held = self.settings.element::<T>();
        let op = op.and_then(|op| match size.is_multiple_of(held.size) {
            true => Ok(op.in_order(self.settings.order)),
            false => Err(format!(
                "the operator's {size}-byte elements hold no whole number of this handle's {held}"
            )),
        });
        let element = if op.is_ok() && size != held.size { held.in_arrays_of(size) } else { held };
        Resolved { op: None, element, reducer: op.map(Reducer::User) }
    }
}

impl<T: Element> Resolve<T> for Op {
    #[inline(always)]
    fn resolve(&self, caller: Caller<'_>, ranks: usize) -> Resolved<'_> {
        // The first test is of constants, so a call on any type but bytes pays nothing for the setting.
        let dtype = match T::DTYPE {
            Dtype::U8 => caller.settings.dtype.unwrap_or(Dtype::U8),
            dtype => dtype,
        };
        caller.built_in(dtype, *self, ranks)
    }
}

impl<T: Element + Pod + PartialOrd> Resolve<Located<T>> for Op {
    fn resolve(&self, _: Caller<'_>, _: usize) -> Resolved<'_> {
        // Both give the same result in every order, so the handle's needs no attention.
        let op = match self {
            Op::Min => Ok(UserOp::new(&Located::<T>::least)),
            Op::Max => Ok(UserOp::new(&Located::<T>::greatest)),
            op => Err(format!("{op} is not defined for values with a location; min and max are")),
        };
        let element = ElementType::located(T::DTYPE, size_of::<Located<T>>());
        Resolved { op: Some(*self), element, reducer: op.map(Reducer::User) }
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> Resolve<T> for F {
    fn resolve(&self, caller: Caller<'_>, _: usize) -> Resolved<'_> {
        let op = match size_of::<T>() {
            1..=MAX_USER_ELEMENT => Ok(UserOp::new(self)),
            size => Err(format!(
                "an operator's elements have 1 to {MAX_USER_ELEMENT} bytes, but these have {size}; \
                 a `SliceOp` takes larger ones"
            )),
        };
        caller.user_op::<T>(size_of::<T>(), op)
    }
}

impl<T: Pod, F: Fn(&mut [T], &[T]) + Sync> Resolve<T> for SliceOp<F> {
    fn resolve(&self, caller: Caller<'_>, _: usize) -> Resolved<'_> {
        let (len, size) = (self.len, self.len.saturating_mul(size_of::<T>()));
        let op = match size {
            1..=MAX_SLICE_ELEMENT => Ok(UserOp::on_slices(len, &self.function)),
            _ => Err(format!(
                "a `SliceOp`'s elements have 1 byte to 1 GiB, but these have {len} values of {} bytes",
                size_of::<T>()
            )),
        };
        caller.user_op::<T>(size, op)
    }
}
