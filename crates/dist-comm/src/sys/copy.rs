//! Copying to and from memory that another core has just used.

/// Like `copy_from_slice`. The C library switches to `rep movsb` above about 2 KiB, which is
/// several times slower than a vector loop when the lines sit in another core's cache.
#[inline]
pub(crate) fn copy_shared(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= 2048 && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: AVX2 was just detected.
        return unsafe { copy_avx2(to, from) };
    }
    to.copy_from_slice(from);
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
        let halves: [__m256i; 2] = bytemuck::cast(*bytes);
        for (place, half) in line.iter_mut().zip(halves) {
            // SAFETY: `place` is a valid reference. Volatile keeps the loop from becoming `memcpy`.
            unsafe { std::ptr::write_volatile(place, half) };
        }
    }
    tail.copy_from_slice(from_tail);
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_at_every_alignment() {
        let from: Vec<u8> = (0..5000u32).map(|index| (index % 251) as u8).collect();
        for offset in 0..70 {
            for len in [0, 1, 2047, 2048, 4099] {
                let mut to = vec![0xff; 5000];
                super::copy_shared(&mut to[offset..][..len], &from[3..][..len]);
                assert_eq!(to[offset..][..len], from[3..][..len]);
                assert!(to[..offset].iter().chain(&to[offset + len..]).all(|&byte| byte == 0xff));
            }
        }
    }
}
