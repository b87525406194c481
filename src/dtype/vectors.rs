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
