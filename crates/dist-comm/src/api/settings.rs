//! What a handle carries beside its communicator. Each `with_` method gives the same communicator
//! under other settings.

use super::Communicator;
use crate::reduce::{Dtype, Order};
use crate::types::ElementType;

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub order: Order,
    /// What buffers of `u8` hold, if not bytes.
    pub dtype: Option<Dtype>,
}

impl Settings {
    /// The type of the elements in a user's buffer of `T`.
    #[inline]
    pub(super) fn element<T: 'static>(&self) -> ElementType {
        match self.dtype {
            Some(dtype) if Dtype::of::<T>() == Some(Dtype::U8) => dtype.into(),
            _ => ElementType::of::<T>(),
        }
    }
}

/// Other handles to the same communicator. They share its calls, its messages and its failure.
impl Communicator {
    /// The same communicator, with reductions that combine in `order`. All ranks must use the same.
    #[must_use]
    pub fn with_order(&self, order: Order) -> Self {
        self.with(Settings { order, ..self.settings })
    }

    /// The same communicator, on which every buffer of `u8` holds elements of `dtype`. It is for tensors
    /// whose type is known only at run time. The bytes need not be aligned, counts are in elements, and
    /// a call matches the typed call on another rank.
    ///
    /// ```
    /// # use dist_comm::{Dtype, Op};
    /// # let world = dist_comm::Communicator::alone();
    /// let mut tensor = 1.5f32.to_ne_bytes();
    /// world.with_dtype(Dtype::F32).reduce(&mut tensor, Op::Mean, 0)?;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[must_use]
    pub fn with_dtype(&self, dtype: Dtype) -> Self {
        self.with(Settings { dtype: Some(dtype), ..self.settings })
    }
}
