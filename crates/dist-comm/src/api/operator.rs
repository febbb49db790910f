//! What a reduction can be given: a built-in operator or a function of the user's.

use bytemuck::Pod;

use crate::reduce::{Dtype, Element, Kernel, MAX_USER_ELEMENT, Op, Order, Plain, Reducer, UserOp};

/// An operator that reduces elements of type `T`.
///
/// It is an [`Op`] for the built-in [`Element`] types, or any `Fn(T, T) -> T` for a [`Pod`] type of
/// up to 2 KiB. A function must be associative and the same on all ranks. It need not commute: the
/// lower ranks' value is always on the left.
///
/// ```
/// # let world = dist_comm::Communicator::alone();
/// // The smallest loss, and the rank that has it.
/// let mut best = [[0.25, world.rank() as f64]];
/// world.all_reduce(&mut best, |left: [f64; 2], right: [f64; 2]| if right[0] < left[0] { right } else { left })?;
/// # Ok::<(), dist_comm::Error>(())
/// ```
pub trait Operator<T: Plain>: sealed::Resolve<T> + Sync {}

impl<T: Element> Operator<T> for Op {}
impl<T: Pod + Plain, F: Fn(T, T) -> T + Sync> Operator<T> for F {}

pub(super) mod sealed {
    use super::{Op, Order, Reducer};

    pub struct Resolved<'a> {
        /// `None` for a function of the user's.
        pub(crate) op: Option<Op>,
        pub(crate) reducer: Result<Reducer<'a>, String>,
    }

    pub trait Resolve<T> {
        /// `ranks` is what a mean divides by.
        fn resolve(&self, order: Order, ranks: usize) -> Resolved<'_>;
    }
}

use sealed::{Resolve, Resolved};

#[inline]
pub(super) fn resolve_built_in(
    dtype: Dtype,
    op: Op,
    order: Order,
    ranks: usize,
) -> Resolved<'static> {
    let kernel =
        Kernel::new(dtype, op, ranks).ok_or_else(|| format!("{op} is not defined for {dtype}"));
    Resolved { op: Some(op), reducer: kernel.map(|kernel| Reducer::BuiltIn(kernel, order)) }
}

impl<T: Element> Resolve<T> for Op {
    #[inline]
    fn resolve(&self, order: Order, ranks: usize) -> Resolved<'_> {
        resolve_built_in(T::DTYPE, *self, order, ranks)
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> Resolve<T> for F {
    fn resolve(&self, _: Order, _: usize) -> Resolved<'_> {
        let reducer = match size_of::<T>() {
            1..=MAX_USER_ELEMENT => Ok(Reducer::User(UserOp::new(self))),
            size => Err(format!(
                "an operator's elements have 1 to {MAX_USER_ELEMENT} bytes, but these have {size}"
            )),
        };
        Resolved { op: None, reducer }
    }
}
