//! A reducer: a built-in kernel or an operator of the user's, behind one interface.
//!
//! *Raw* elements are as the user has them. *Partial* ones are intermediate results, which for the half
//! types are widened to f32 so that a sum is rounded only once.

use bytemuck::Pod;
use dist_rdzv::guest::{DefaultFloatMode, Origin};

use super::kernel::Operands;
use super::slices::reduce_runs;
use crate::reduce::{Kernel, Operand, Order, Target, left_subtree};
use crate::sys;
use crate::util::notify;

/// The largest element that a user's function takes by value. Every backend can stage at least one of
/// these.
pub(crate) const MAX_USER_ELEMENT: usize = 2048;

/// A built-in operator or a user's, for one element type.
///
/// Moving this through memory adds a tenth to a short all-reduce, since each wide load stalls on the narrow
/// stores before it. So its tag is a whole word. And the rare paths that make one, or an error in its
/// place, return in registers: a function that wrote its result there would keep it in memory on all paths.
#[repr(usize)]
#[derive(Clone, Copy)]
pub(crate) enum Reducer<'a> {
    BuiltIn(Kernel, Order),
    User(UserOp<'a>),
}

/// An operator with its types erased.
#[derive(Clone, Copy)]
pub(crate) struct UserOp<'a> {
    /// No wider than this, so that `is_ascending` makes a [`Reducer`] no larger.
    size: u32,
    is_ascending: bool,
    operator: &'a (dyn Sync + 'a),
    reduce: ReduceFn,
}

/// [`Reducer::reduce`] for one type of operator.
type ReduceFn = unsafe fn(&UserOp<'_>, usize, usize, Operands, Target);

impl<'a> UserOp<'a> {
    pub(crate) fn new<T: Pod, F: Fn(T, T) -> T + Sync>(operator: &'a F) -> Self {
        Self::erased(size_of::<T>(), operator, reduce_user::<T, F>)
    }

    /// An operator that works in place, on elements of `len` values each.
    pub(crate) fn on_slices<T: Pod, F: Fn(&mut [T], &[T]) + Sync>(
        len: usize,
        operator: &'a F,
    ) -> Self {
        Self::erased(len * size_of::<T>(), operator, |op, count, operands, operand, target| {
            let len = op.size as usize / size_of::<T>();
            // SAFETY: this function is paired with an `F`, and its caller makes the promise of
            // `Reducer::reduce`.
            unsafe {
                reduce_runs(
                    op.operator::<F>(),
                    len,
                    op.is_ascending,
                    count,
                    operands,
                    operand,
                    target,
                )
            }
        })
    }

    fn erased(size: usize, operator: &'a (dyn Sync + 'a), reduce: ReduceFn) -> Self {
        let size = u32::try_from(size).expect("the API limits an element's size");
        Self { size, is_ascending: false, operator, reduce }
    }

    /// A user's operator follows the tree unless `order` is the ascending one.
    pub(crate) fn in_order(self, order: Order) -> Self {
        Self { is_ascending: order == Order::Ascending, ..self }
    }

    /// # Safety
    /// As for [`Reducer::reduce`].
    unsafe fn run(&self, count: usize, operands: usize, operand: Operands, target: Target) {
        let origin = Origin::here();
        // SAFETY: the caller's promise, and `new` paired this function with this operator.
        unsafe { (self.reduce)(self, count, operands, operand, target) };
        if origin.is_inherited() {
            // There is no way to return an error from here, and going on would finish the parent's call.
            notify(format_args!(
                "a child that a reduction's operator forked has returned from it; it must call exec or _exit"
            ));
            sys::exit_immediately(1);
        }
    }

    /// # Safety
    /// The operator is an `F`.
    unsafe fn operator<F>(&self) -> &F {
        // SAFETY: the caller's promise.
        unsafe { &*std::ptr::from_ref(self.operator).cast() }
    }
}

impl Reducer<'_> {
    /// The size of an element in the user's buffer.
    #[inline]
    pub(crate) fn raw_size(&self) -> usize {
        match self {
            Self::BuiltIn(kernel, _) => kernel.raw_size(),
            Self::User(op) => op.size as usize,
        }
    }

    /// The size of an element of a partial result.
    pub(crate) fn partial_size(&self) -> usize {
        match self {
            Self::BuiltIn(kernel, _) => kernel.partial_size(),
            Self::User(op) => op.size as usize,
        }
    }

    /// Whether operands may be combined in any order. A user's operator need not commute.
    pub(crate) fn is_order_free(&self) -> bool {
        matches!(self, Self::BuiltIn(kernel, order) if kernel.order_free() || *order == Order::Any)
    }

    /// Whether operands must be folded from left to right, since the tree could give other bits.
    #[inline]
    pub(crate) fn is_ascending(&self) -> bool {
        match self {
            Self::BuiltIn(kernel, order) => *order == Order::Ascending && !kernel.order_free(),
            Self::User(op) => op.is_ascending,
        }
    }

    /// Reduces `count` elements of each operand, by the pairwise tree or in ascending order. It computes
    /// in the default floating-point mode, whichever thread runs it, and so does a user's operator.
    ///
    /// # Safety
    /// As for [`Kernel::reduce`]: every pointer is valid for `count` elements of its width, and a target
    /// overlaps an operand exactly or not at all.
    #[inline]
    pub(crate) unsafe fn reduce(
        &self,
        count: usize,
        operands: usize,
        operand: impl Fn(usize) -> Operand,
        target: Target,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.reduce_in(&DefaultFloatMode::enter(), count, operands, operand, target) }
    }

    /// [`reduce`](Self::reduce) on a thread that has seen to its mode already.
    ///
    /// # Safety
    /// As for `reduce`.
    #[inline]
    pub(crate) unsafe fn reduce_in(
        &self,
        _mode: &DefaultFloatMode,
        count: usize,
        operands: usize,
        operand: impl Fn(usize) -> Operand,
        target: Target,
    ) {
        match self {
            // SAFETY: the caller's promise. On up to three operands the tree is the ascending fold.
            Self::BuiltIn(kernel, _) if operands > 3 && self.is_ascending() => unsafe {
                kernel.reduce_ascending(count, operands, &operand, target)
            },
            // SAFETY: the caller's promise.
            Self::BuiltIn(kernel, _) => unsafe { kernel.reduce(count, operands, operand, target) },
            // SAFETY: the caller's promise.
            Self::User(op) => unsafe { op.run(count, operands, &operand, target) },
        }
    }
}

/// Reductions of whole slices.
impl Reducer<'_> {
    /// Stores `value` as partial results.
    pub(crate) fn widen(&self, value: &[u8], is_partial: bool, into: &mut [u8]) {
        if is_partial || self.raw_size() == self.partial_size() {
            into.copy_from_slice(value);
        } else {
            self.reduce_slices((into, true), false, (value, false));
        }
    }

    /// Replaces the raw elements in `left` with their reduction with those in `right`.
    pub(crate) fn combine(&self, left: &mut [u8], right: &[u8]) {
        self.reduce_slices((left, false), true, (right, false));
    }

    /// Replaces the raw elements in `right` with the reduction of those in `left` with them.
    pub(crate) fn combine_into_right(&self, left: &[u8], right: &mut [u8]) {
        assert_eq!(left.len(), right.len());
        let target = Target { ptr: right.as_mut_ptr(), copy: std::ptr::null_mut(), partial: false };
        let operand = |index| Operand { ptr: [left.as_ptr(), target.ptr][index], partial: false };
        // SAFETY: both slices hold this many elements, and are borrowed apart. The target is the right
        // operand exactly.
        unsafe { self.reduce(left.len() / self.raw_size(), 2, operand, target) };
    }

    /// Replaces the partial results in `left` with their reduction with `right`.
    pub(crate) fn accumulate(&self, left: &mut [u8], right: &[u8], is_right_partial: bool) {
        self.reduce_slices((left, true), true, (right, is_right_partial));
    }

    /// Turns partial results into a user's elements, which scales a mean and rounds a half type.
    pub(crate) fn finish(&self, partial: &[u8], into: &mut [u8]) {
        self.reduce_slices((into, false), false, (partial, true));
    }

    /// Each slice comes with whether it holds partial results.
    fn reduce_slices(&self, into: (&mut [u8], bool), is_into_left: bool, right: (&[u8], bool)) {
        let width = |is_partial| if is_partial { self.partial_size() } else { self.raw_size() };
        let count = right.0.len() / width(right.1);
        assert_eq!(into.0.len(), count * width(into.1));
        let target =
            Target { ptr: into.0.as_mut_ptr(), copy: std::ptr::null_mut(), partial: into.1 };
        let operands = [
            Operand { ptr: target.ptr, partial: target.partial },
            Operand { ptr: right.0.as_ptr(), partial: right.1 },
        ];
        let operands = &operands[usize::from(!is_into_left)..];
        // SAFETY: both slices hold `count` elements of their width, and are borrowed apart. The
        // target is the left operand exactly, or none.
        unsafe { self.reduce(count, operands.len(), |index| operands[index], target) };
    }
}

/// # Safety
/// As for [`Reducer::reduce`], and the operator of `op` is an `F`.
unsafe fn reduce_user<T: Pod, F: Fn(T, T) -> T>(
    op: &UserOp<'_>,
    count: usize,
    operands: usize,
    operand: Operands,
    target: Target,
) {
    // SAFETY: the caller's promise.
    let operator = unsafe { op.operator::<F>() };
    let pair = (operands == 2 && target.copy.is_null()).then(|| [operand(0).ptr, operand(1).ptr]);
    if let Some([_, right]) = pair.filter(|[left, _]| *left == target.ptr) {
        // The usual case over links. One pointer for the left operand and the target lets the compiler
        // vectorize the loop, which it would not do if they only might overlap.
        let (left, right) = (target.ptr.cast::<T>(), right.cast::<T>());
        for (left, right) in (0..count).map(|it| (left.wrapping_add(it), right.wrapping_add(it))) {
            // SAFETY: both elements are in range, and any bytes are a valid `T`.
            unsafe {
                left.write_unaligned(operator(left.read_unaligned(), right.read_unaligned()))
            };
        }
        return;
    }
    for index in 0..count {
        // SAFETY: `index` is in range, and any bytes are a valid `T`.
        let leaf = |which| unsafe { operand(which).ptr.cast::<T>().add(index).read_unaligned() };
        let value = match op.is_ascending {
            true => (1..operands).map(leaf).fold(leaf(0), operator),
            false => tree(0, operands, &leaf, operator),
        };
        for place in [target.ptr, target.copy].into_iter().filter(|place| !place.is_null()) {
            // SAFETY: `index` is in range, and this element of every operand has been read.
            unsafe { place.cast::<T>().add(index).write_unaligned(value) };
        }
    }
}

fn tree<T>(
    first: usize,
    len: usize,
    leaf: &impl Fn(usize) -> T,
    operator: &impl Fn(T, T) -> T,
) -> T {
    if len == 1 {
        return leaf(first);
    }
    let left = left_subtree(len);
    operator(tree(first, left, leaf, operator), tree(first + left, len - left, leaf, operator))
}
