//! What a handle carries beside its communicator. Each `with_` method gives the same communicator
//! under other settings.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use super::Communicator;
use crate::reduce::{Dtype, Order};
use crate::types::{ElementType, LONGEST_TIMEOUT, Site};

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub order: Order,
    /// What buffers of `u8` hold, if not bytes.
    pub dtype: Option<Dtype>,
    /// Without a `dtype`: the user's name for what they hold.
    signature: Option<NonZeroU32>,
    /// In nanoseconds. Every pending collective holds a copy, so it is kept small.
    timeout: Option<NonZeroU64>,
    /// The line that calls name, if not the one that makes them.
    site: Option<Site>,
    pub(super) are_sends_synchronous: bool,
    pub(super) are_receives_partial: bool,
}

impl Settings {
    #[inline]
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|nanos| Duration::from_nanos(nanos.get()))
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn site(&self) -> Site {
        self.site.unwrap_or(Site::caller())
    }

    /// For a call of the library's own that must be over by a deadline.
    pub(crate) fn with_timeout(self, timeout: Duration) -> Self {
        let nanos = timeout.min(LONGEST_TIMEOUT).as_nanos().max(1) as u64;
        Self { timeout: NonZeroU64::new(nanos), ..self }
    }

    /// The type of the elements in a user's buffer of `T`.
    #[inline]
    pub(super) fn element<T: 'static>(&self) -> ElementType {
        let is_bytes = Dtype::of::<T>() == Some(Dtype::U8);
        match (self.dtype, self.signature) {
            (Some(dtype), _) if is_bytes => dtype.into(),
            (_, Some(signature)) if is_bytes => ElementType::signed(signature.get()),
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

    /// The same communicator, on which each call has this long from when it is made, in place of
    /// `DIST_OP_TIMEOUT`. A call that takes longer fails with [`Timeout`](crate::ErrorKind::Timeout).
    ///
    /// A receive or a probe is then just cancelled: nothing else fails, and a later receive gets its
    /// message. A send or a collective cannot be taken back, so it fails the communicator, on every rank.
    /// Communicators that are made from this handle don't keep the timeout.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let world = dist_comm::Communicator::alone();
    /// let brief = world.with_timeout(Duration::from_millis(10));
    /// assert!(brief.recv_vec::<u8>(0, 0).is_err());
    /// world.health()?;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with(self.settings.with_timeout(timeout))
    }

    /// The same communicator, whose calls name this line in errors and reports, on every rank. It is for
    /// a binding to another language, whose users need their own line and not the binding's.
    ///
    /// A process keeps 65,536 different lines, and the last 256 bytes of a path. Further lines are
    /// reported as unknown.
    #[must_use]
    pub fn with_location(&self, file: &str, line: u32) -> Self {
        self.with(Settings { site: Some(Site::named(file, line)), ..self.settings })
    }

    /// The same communicator, on which a send is over only once a receive has matched it.
    #[doc(alias("ssend", "issend"))]
    #[must_use]
    pub fn with_synchronous_sends(&self) -> Self {
        self.with(Settings { are_sends_synchronous: true, ..self.settings })
    }

    /// The same communicator, on which a receive's buffer may be longer than its message, as in MPI. The
    /// [`Status`](crate::Status) says how many elements came, and the rest of the buffer stays as it was.
    #[must_use]
    pub fn with_partial_receives(&self) -> Self {
        self.with(Settings { are_receives_partial: true, ..self.settings })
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

    /// The same communicator, on which every buffer of `u8` holds data that `signature` stands for, such
    /// as a hash of a layout or a schema's version. Messages and collectives that move data are a
    /// mismatch if the signatures differ. Counts are in bytes, and 0 stands for plain bytes.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// world.with_signature(1).send(b"old format", 0, 0)?;
    /// assert!(world.with_signature(2).recv_vec::<u8>(0, 0).is_err());
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[must_use]
    pub fn with_signature(&self, signature: u32) -> Self {
        self.with(Settings { dtype: None, signature: NonZeroU32::new(signature), ..self.settings })
    }
}
