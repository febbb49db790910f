//! What a reduction can be given: a built-in operator or a function of the user's.

use bytemuck::Pod;
use sealed::{Resolve, Resolved};

use super::caller::Caller;
use crate::reduce::{Dtype, Element, MAX_USER_ELEMENT, Op, Plain, Reducer, UserOp};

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
    use super::{Caller, Op, Reducer};

    pub struct Resolved<'a> {
        /// `None` for a function of the user's.
        pub(crate) op: Option<Op>,
        /// Or why the operator is refused.
        pub(crate) reducer: Result<Reducer<'a>, String>,
    }

    pub trait Resolve<T> {
        /// `ranks` is what a mean divides by.
        fn resolve(&self, caller: Caller<'_>, ranks: usize) -> Resolved<'_>;
    }
}

impl Caller<'_> {
    #[inline(always)]
    pub(super) fn built_in(self, dtype: Dtype, op: Op, ranks: usize) -> Resolved<'static> {
        let reducer = self.comm.process.protocol.reducer(dtype, op, self.settings.order, ranks);
        Resolved {
            op: Some(op),
            reducer: reducer.ok_or_else(|| format!("{op} is not defined for {dtype}")),
        }
    }
}

impl<T: Element> Resolve<T> for Op {
    #[inline(always)]
    fn resolve(&self, caller: Caller<'_>, ranks: usize) -> Resolved<'_> {
        caller.built_in(T::DTYPE, *self, ranks)
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> Resolve<T> for F {
    fn resolve(&self, caller: Caller<'_>, _: usize) -> Resolved<'_> {
        let reducer = match size_of::<T>() {
            1..=MAX_USER_ELEMENT => {
                Ok(Reducer::User(UserOp::new(self).in_order(caller.settings.order)))
            }
            size => Err(format!(
                "an operator's elements have 1 to {MAX_USER_ELEMENT} bytes, but these have {size}"
            )),
        };
        Resolved { op: None, reducer }
    }
}
