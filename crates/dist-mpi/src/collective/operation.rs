//! The operations of reductions: MPI's own, and functions of the program's.

use std::ffi::{c_int, c_void};
use std::fmt;

use distworld::{Dtype, Op};

use crate::datatype::signature::Element;
use crate::datatype::typemap::Typemap;
use crate::datatype::{DatatypeRef, DynBuffer, DynBufferMut};
use crate::ffi::MPI_Datatype;

/// A function is given about so many bytes of each operand at a time. distworld reduces larger elements in a
/// slower way.
const BATCH: usize = 2048;

type Function<'a> = dyn Fn(DynBuffer<'_>, DynBufferMut<'_>) + Sync + 'a;
type SendFunction = dyn Fn(DynBuffer<'_>, DynBufferMut<'_>) + Send + Sync;

/// What an operation is.
#[derive(Clone, Copy)]
pub enum Kind<'a> {
    /// An operator of distworld's.
    BuiltIn(Op),
    /// A bitwise operator, on whether each operand is other than zero.
    Logical(Op),
    /// A function of the program's, and whether it commutes.
    Function(&'a Function<'a>, bool),
}

/// Says what an operation is. Other crates cannot name this trait, and so cannot make operations.
pub trait AsKind {
    /// What it gives lives as long as any reference that `Self` is.
    #[doc(hidden)]
    fn kind<'a>(&self) -> Kind<'a>
    where
        Self: 'a;
}

/// How a reduction combines two operands. It must be associative. The ranks are combined in their order,
/// as a pairwise tree, so a result depends on nothing but the inputs.
pub trait Operation: AsKind {
    /// Whether its operands may be swapped.
    fn is_commutative(&self) -> bool {
        !matches!(self.kind(), Kind::Function(_, false))
    }
}

impl<T: AsKind> AsKind for &T {
    #[inline]
    fn kind<'a>(&self) -> Kind<'a>
    where
        Self: 'a,
    {
        (**self).kind()
    }
}

impl<T: Operation> Operation for &T {}

/// One of MPI's operations. A single operand is its own result, even of a logical one.
#[derive(Clone, Copy, Debug)]
pub struct SystemOperation {
    op: Op,
    is_logical: bool,
}

macro_rules! system_operations {
    ($($name:ident: $op:ident, $is_logical:literal, $doc:literal;)*) => {
        impl SystemOperation {$(
            #[doc = $doc]
            #[inline]
            pub fn $name() -> Self {
                Self { op: Op::$op, is_logical: $is_logical }
            }
        )*}
    };
}

system_operations! {
    max: Max, false, "The greatest. Any NaN gives NaN.";
    min: Min, false, "The least. Any NaN gives NaN.";
    sum: Sum, false, "The sum. Integers wrap.";
    product: Product, false, "The product. Integers wrap.";
    logical_and: BitAnd, true, "1 if all are other than zero, and otherwise 0.";
    logical_or: BitOr, true, "1 if any is other than zero, and otherwise 0.";
    logical_xor: BitXor, true, "1 if an odd number are other than zero, and otherwise 0.";
    bitwise_and: BitAnd, false, "The bits that all have.";
    bitwise_or: BitOr, false, "The bits that any has.";
    bitwise_xor: BitXor, false, "The bits that an odd number have.";
}

impl AsKind for SystemOperation {
    #[inline]
    fn kind<'a>(&self) -> Kind<'a> {
        if self.is_logical { Kind::Logical(self.op) } else { Kind::BuiltIn(self.op) }
    }
}

impl Operation for SystemOperation {}

/// A closure as an operation. `function(left, right)` replaces each element of `right`, which is the higher
/// ranks', with the result. It may be called on parts of the buffers, and on any thread.
#[cfg(feature = "user-operations")]
pub struct UserOperation<'a> {
    function: Box<Function<'a>>,
    commutes: bool,
}

#[cfg(feature = "user-operations")]
impl<'a> UserOperation<'a> {
    /// One whose operands may not be swapped.
    pub fn associative<F: Fn(DynBuffer, DynBufferMut) + Sync + 'a>(function: F) -> Self {
        Self::new(false, function)
    }

    /// One whose operands may be swapped.
    pub fn commutative<F: Fn(DynBuffer, DynBufferMut) + Sync + 'a>(function: F) -> Self {
        Self::new(true, function)
    }

    /// Either of those.
    pub fn new<F: Fn(DynBuffer, DynBufferMut) + Sync + 'a>(commute: bool, function: F) -> Self {
        Self { function: Box::new(function), commutes: commute }
    }
}

/// An operation as a C function, which gets the left operands, the right ones to replace, and their number.
pub type UnsafeUserFunction =
    unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int, *mut MPI_Datatype);

/// An [`UnsafeUserFunction`] as an operation.
pub struct UnsafeUserOperation {
    function: Box<SendFunction>,
    commutes: bool,
}

impl UnsafeUserOperation {
    /// One whose operands may not be swapped.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn associative(function: UnsafeUserFunction) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::new(false, function) }
    }

    /// One whose operands may be swapped.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn commutative(function: UnsafeUserFunction) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::new(true, function) }
    }

    /// Either of those.
    ///
    /// # Safety
    /// `function` may be called on any thread, with elements of each datatype that it is used with.
    pub unsafe fn new(commute: bool, function: UnsafeUserFunction) -> Self {
        let call = move |left: DynBuffer<'_>, mut right: DynBufferMut<'_>| {
            let (mut len, mut datatype) = (left.len() as c_int, MPI_Datatype(0));
            // SAFETY: the caller's promise. Both operands are copies, so it may even write the left.
            unsafe {
                function(left.as_ptr().cast_mut(), right.as_mut_ptr(), &mut len, &mut datatype)
            }
        };
        Self { function: Box::new(call), commutes: commute }
    }
}

macro_rules! function_operation {
    ($name:ident $(<$lifetime:lifetime>)?) => {
        impl AsKind for &$name$(<$lifetime>)? {
            fn kind<'a>(&self) -> Kind<'a>
            where
                Self: 'a,
            {
                Kind::Function(&*self.function, self.commutes)
            }
        }

        impl Operation for &$name$(<$lifetime>)? {}

        impl fmt::Debug for $name$(<$lifetime>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("commutes", &self.commutes).finish_non_exhaustive()
            }
        }
    };
}

#[cfg(feature = "user-operations")]
function_operation!(UserOperation<'_>);
function_operation!(UnsafeUserOperation);

type OnBytes<'a> = Box<dyn Fn(&mut [u8], &[u8]) + Send + Sync + 'a>;

/// An operation on the bytes that travel.
pub(super) enum Reducer<'a> {
    BuiltIn(Op),
    /// It replaces its first operand, which is the lower ranks', and takes so many bytes at a time.
    /// The ranks compare the [`Element`], which for a logical operation stands for that operation too.
    OnBytes(usize, OnBytes<'a>, Element),
}

impl<'a> Reducer<'a> {
    /// For reductions of `count` elements of `typemap`.
    #[inline]
    #[track_caller]
    pub(super) fn new(kind: Kind<'a>, typemap: &Typemap, count: usize) -> Self {
        match (kind, typemap.element.dtype()) {
            (Kind::BuiltIn(op), Some(_)) | (Kind::Logical(op), Some(Dtype::Bool)) => {
                Self::BuiltIn(op)
            }
            _ => Self::on_bytes(kind, typemap, count),
        }
    }

    #[track_caller]
    fn on_bytes(kind: Kind<'a>, typemap: &Typemap, count: usize) -> Self {
        // All batches are equally long, so their length divides the count.
        let most = (BATCH / typemap.size.max(1)).min(count);
        let batch = (1..=most).rfind(|batch| count.is_multiple_of(*batch)).unwrap_or(1);
        let is_integer =
            |it| !matches!(it, Dtype::F32 | Dtype::F64 | Dtype::ComplexF32 | Dtype::ComplexF64);
        let (function, element) = match (kind, typemap.element.dtype()) {
            (Kind::Function(function, _), _) => {
                (unpacking(function, typemap.clone(), batch), typemap.element)
            }
            (Kind::Logical(op), Some(dtype)) if is_integer(dtype) => {
                (logical(op, dtype.size()), Element::Mixed((1 + op as u32) << 8 | dtype as u32))
            }
            _ => {
                panic!("this operation is not defined for {}; use a UserOperation", typemap.element)
            }
        };
        Self::OnBytes((batch * typemap.size).max(1), function, element)
    }
}

/// Gives `$body` the reducer as `$op`, an operator of distworld's. The two kinds are of different types.
macro_rules! with_operator {
    ($reducer:expr, |$op:ident| $body:expr) => {
        match $reducer {
            $crate::collective::operation::Reducer::BuiltIn($op) => $body,
            $crate::collective::operation::Reducer::OnBytes(len, function, _) => {
                let $op = distworld::SliceOp::new(len, function);
                $body
            }
        }
    };
}
pub(super) use with_operator;

fn logical(op: Op, width: usize) -> OnBytes<'static> {
    let least_significant = if cfg!(target_endian = "little") { 0 } else { width - 1 };
    Box::new(move |left, right| {
        for (left, right) in left.chunks_mut(width).zip(right.chunks(width)) {
            let [a, b] = [&*left, right].map(|value| value.iter().any(|&byte| byte != 0));
            left.fill(0);
            left[least_significant] = u8::from(match op {
                Op::BitAnd => a & b,
                Op::BitOr => a | b,
                _ => a ^ b,
            });
        }
    })
}

/// The program's function needs its operands aligned and laid out as its own values are, and writes the
/// right one. So it gets copies.
fn unpacking<'a>(function: &'a Function<'a>, typemap: Typemap, count: usize) -> OnBytes<'a> {
    #[derive(Clone, Copy)]
    #[repr(C, align(128))]
    struct Line([u8; 128]);

    let lines = |bytes: usize| bytes.div_ceil(size_of::<Line>());
    let (before, after) = typemap.reach(count);
    let (before, each) = (lines(before), lines(before) + lines(after).max(1));
    Box::new(move |left, right| {
        let mut scratch = vec![Line([0; 128]); 2 * each];
        let (start, datatype) = (scratch.as_mut_ptr(), DatatypeRef(&typemap));
        let [first, second] = [0, each].map(|line| start.wrapping_add(line + before).cast::<u8>());
        // SAFETY: each half of the scratch has room for all that `count` elements reach, and the operands
        // are `count` packed elements of that datatype.
        unsafe {
            typemap.unpack(left, first, count);
            typemap.unpack(right, second, count);
            let count = count as c_int;
            function(
                DynBuffer::from_raw(first, count, datatype),
                DynBufferMut::from_raw(second, count, datatype),
            );
            typemap.pack(second, count as usize, left);
        }
    })
}
