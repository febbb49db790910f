//! Copies to and from shared memory that another core has just used. A *line* is a cache line.

/// Like `copy_from_slice`, but chooses for itself how to make a long copy. The C library's choice is
/// several times slower when the lines are in another core's cache: on Intel's processors it is `rep
/// movsb`, and on AMD's a vector loop.
#[inline]
pub(crate) fn copy_shared(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= 2048 && std::arch::is_x86_feature_detected!("avx2") {
        if prefers_string_copy() {
            return copy_string(to, from);
        }
        // SAFETY: AVX2 was just detected.
        return unsafe { copy_avx2(to, from) };
    }
    to.copy_from_slice(from);
}

/// Whether this is AMD's Zen 5 or later, where `rep movsb` overwrites a line without fetching it from the
/// other core first. On Zen 3 and 4 it is very slow for some pairs of addresses.
#[cfg(target_arch = "x86_64")]
#[inline]
fn prefers_string_copy() -> bool {
    use std::arch::x86_64::__cpuid;

    static PREFERS: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *dist_rdzv::guest::get_or_race(&PREFERS, || {
        let (vendor, version) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
        vendor == *b"Auth" && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= 0x1a
    })
}

#[cfg(target_arch = "x86_64")]
fn copy_string(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: it copies exactly the one slice to the other, upwards, since Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rdi") to.as_mut_ptr() => _,
            inout("rsi") from.as_ptr() => _,
            inout("rcx") to.len() => _,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_avx2(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::__m256i;

    assert_eq!(to.len(), from.len());
    let (head, lines, tail) = bytemuck::pod_align_to_mut::<u8, [__m256i; 2]>(to);
    let (from_head, from) = from.split_at(head.len());
    let (from_lines, from_tail) = from.as_chunks::<64>();
    head.copy_from_slice(from_head);
    for (line, bytes) in lines.iter_mut().zip(from_lines) {
        prefetch_line(line.as_ptr().cast::<u8>().wrapping_add(AHEAD));
        let halves: [__m256i; 2] = bytemuck::cast(*bytes);
        for (slot, half) in line.iter_mut().zip(halves) {
            // SAFETY: `slot` is a valid reference. The write is volatile only to keep the compiler
            // from turning the loop back into `memcpy`.
            unsafe { std::ptr::write_volatile(slot, half) };
        }
    }
    tail.copy_from_slice(from_tail);
}

/// Copies with non-temporal stores. They bypass the caches, so `to` is not read from memory first.
pub(crate) fn copy_non_temporal(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: AVX2 was just detected.
        return unsafe { stream_avx2(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn stream_avx2(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    assert_eq!(to.len(), from.len());
    let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(to);
    let (from_head, from) = from.split_at(head.len());
    let (from_vectors, from_tail) = from.as_chunks::<32>();
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    for (slot, bytes) in vectors.iter_mut().zip(from_vectors) {
        // SAFETY: `slot` is a valid reference, and nothing touches it before the fence below.
        unsafe { _mm256_stream_si256(slot, bytemuck::cast(*bytes)) };
    }
    _mm_sfence();
}

/// Copies `shared` to `taken` and then `given` to `shared`, visiting each line of `shared` once.
pub(crate) fn swap_shared(taken: &mut [u8], shared: &mut [u8], given: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if shared.len().is_multiple_of(64) && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: AVX2 was just detected.
        return unsafe { swap_avx2(taken, shared, given) };
    }
    copy_shared(taken, shared);
    copy_shared(shared, given);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn swap_avx2(taken: &mut [u8], shared: &mut [u8], given: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

    assert!(taken.len() == shared.len() && given.len() == shared.len());
    let lines = taken.as_chunks_mut::<64>().0.iter_mut().zip(shared.as_chunks_mut::<64>().0);
    for ((taken, shared), given) in lines.zip(given.as_chunks::<64>().0) {
        prefetch_line(shared.as_ptr().wrapping_add(AHEAD));
        // The processor's own prefetcher stops at the end of each page.
        _mm_prefetch::<_MM_HINT_T1>(given.as_ptr().wrapping_add(4096).cast());
        *taken = std::mem::replace(shared, *given);
    }
}

/// How far ahead of a copy its lines are prefetched.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 512;

/// Starts to fetch the lines of `len` bytes that will soon be read.
#[inline]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch changes nothing and cannot fault, and every x86-64 has this one.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}

/// Starts to fetch the lines of `len` bytes that will soon be written.
#[inline]
pub(crate) fn prefetch_for_write(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        (0..len).step_by(64).for_each(|offset| prefetch_line(start.wrapping_add(offset)));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}

/// Prefetches a line with ownership. One that was fetched only for reading would need a second exchange
/// between the cores before it could be written.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_line(line: *const u8) {
    // SAFETY: a prefetch changes nothing and cannot fault, and every processor with AVX2 accepts it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn swaps_whole_lines_and_parts() {
        for len in [0, 64, 100, 4096] {
            let fill = |step: usize| (0..len).map(|index| (index * step) as u8).collect::<Vec<_>>();
            let (mut taken, mut shared) = (fill(1), fill(3));
            super::swap_shared(&mut taken, &mut shared, &fill(5));
            assert_eq!((taken, shared), (fill(3), fill(5)));
        }
    }

    #[test]
    fn copies_at_every_alignment() {
        let from: Vec<u8> = (0..5000u32).map(|index| (index % 251) as u8).collect();
        for offset in 0..70 {
            type Copier = fn(&mut [u8], &[u8]);
            #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
            let mut copies: Vec<Copier> = vec![super::copy_shared, super::copy_non_temporal];
            // `copy_shared` takes only one of these on any processor.
            #[cfg(target_arch = "x86_64")]
            if std::arch::is_x86_feature_detected!("avx2") {
                copies.push(super::copy_string);
                // SAFETY: AVX2 was just detected.
                copies.push(|to, from| unsafe { super::copy_avx2(to, from) });
            }
            for (len, copy) in [0, 1, 2047, 2048, 4099]
                .into_iter()
                .flat_map(|len| copies.iter().map(move |copy| (len, copy)))
            {
                let mut to = vec![0xff; 5000];
                copy(&mut to[offset..][..len], &from[3..][..len]);
                assert_eq!(to[offset..][..len], from[3..][..len]);
                assert!(to[..offset].iter().chain(&to[offset + len..]).all(|&byte| byte == 0xff));
            }
        }
    }
}
