//! Compiling plain loops for the widest vectors that the processor has.
#![allow(unsafe_code)]

/// Runs `work`, which must be `#[inline(always)]`, as must all that it calls in its loops.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,popcnt")]
    fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        // SAFETY: the processor has the features.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Other processors have their vectors in every build.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(crate) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Starts to fetch the memory that a loop which is at `place` will write a little later.
#[inline(always)]
pub(super) fn fetch_ahead<T>(place: &T) {
    let ahead = std::ptr::from_ref(place).cast::<i8>().wrapping_add(2048);
    // SAFETY: every x86-64 processor has the instruction, and it faults at no address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(ahead);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = ahead;
}
