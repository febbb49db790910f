//! Switches a thread to the default floating-point mode for a while: round to nearest, keep
//! subnormals, and trap on nothing.
//!
//! The mode belongs to a thread, and a program or any library that it loads may change it. A thread
//! that has the default mode already pays for one read of a register, which on AMD's processors takes
//! about 20 cycles.

use std::hint::black_box;
use std::marker::PhantomData;

/// While this lives, its thread has the default mode.
///
/// The compiler knows nothing of modes. It keeps loads and stores inside the guard's life, and so
/// also arithmetic that begins and ends in memory. For any other, use [`in_default_float_mode`].
pub struct DefaultFloatMode {
    /// The mode to go back to, unless that is the default.
    callers: Option<registers::Saved>,
    not_send: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    /// Switches, if the thread has another mode.
    #[inline(always)]
    pub fn enter() -> Self {
        let callers = (!registers::is_default()).then(registers::reset);
        Self { callers, not_send: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(callers) = self.callers {
            registers::restore(callers);
        }
    }
}

/// Computes in the default mode.
#[inline]
pub fn in_default_float_mode<T>(compute: impl FnOnce() -> T) -> T {
    let _mode = DefaultFloatMode::enter();
    black_box(black_box(compute)())
}

#[cfg(target_arch = "x86_64")]
mod registers {
    use std::arch::asm;
    use std::mem::MaybeUninit;

    const DEFAULT_MXCSR: u32 = 0x1f80;
    /// The bits that record past exceptions, and are no part of the mode.
    const FLAGS: u32 = 0x3f;
    const DEFAULT_X87: u16 = 0x37f;

    /// MXCSR, and the x87 control word. Rust uses only the first, but `fesetround` sets both, and a
    /// user's operator may call C that reads the second.
    pub type Saved = (u32, u16);

    #[inline(always)]
    fn mxcsr() -> u32 {
        let mut value = MaybeUninit::uninit();
        // SAFETY: the instruction writes all four bytes, and nothing else.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) value.as_mut_ptr(), options(nostack, preserves_flags));
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn is_default() -> bool {
        mxcsr() & !FLAGS == DEFAULT_MXCSR
    }

    #[cold]
    pub fn reset() -> Saved {
        let mut x87 = 0u16;
        // SAFETY: the instruction writes these two bytes, and nothing else.
        unsafe { asm!("fnstcw [{}]", in(reg) &raw mut x87, options(nostack, preserves_flags)) };
        let saved = (mxcsr(), x87);
        // SAFETY: this is the mode that Rust assumes.
        unsafe {
            asm!("ldmxcsr [{}]", in(reg) &DEFAULT_MXCSR, options(nostack));
            if x87 != DEFAULT_X87 {
                asm!("fldcw [{}]", in(reg) &DEFAULT_X87, options(nostack));
            }
        }
        saved
    }

    #[cold]
    pub fn restore((mxcsr, x87): Saved) {
        // SAFETY: the thread had these very values. The x87 flags are cleared first, because unmasking
        // an exception whose flag is set would trap.
        unsafe {
            asm!("ldmxcsr [{}]", in(reg) &mxcsr, options(nostack));
            if x87 != DEFAULT_X87 {
                asm!("fnclex", "fldcw [{}]", in(reg) &x87, options(nostack));
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod registers {
    use std::arch::asm;

    /// FPCR, which is all mode, and zero by default.
    pub type Saved = u64;

    #[inline(always)]
    fn fpcr() -> u64 {
        let value;
        // SAFETY: reading the register has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    #[inline(always)]
    pub fn is_default() -> bool {
        fpcr() == 0
    }

    #[cold]
    pub fn reset() -> Saved {
        let saved = fpcr();
        restore(0);
        saved
    }

    #[cold]
    pub fn restore(fpcr: Saved) {
        // SAFETY: this is the mode that Rust assumes, or the very one that the thread had.
        unsafe { asm!("msr fpcr, {}", in(reg) fpcr, options(nostack)) };
    }
}

/// Other processors are taken to have the default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod registers {
    pub type Saved = ();

    pub fn is_default() -> bool {
        true
    }

    pub fn reset() -> Saved {}

    pub fn restore((): Saved) {}
}
