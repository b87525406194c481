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

/// A register's worth of bytes, at any address.
#[cfg(target_arch = "x86_64")]
pub(super) trait Vector {
    fn load(bytes: &[u8]) -> Self;
    fn store(self, out: &mut [u8]);
}

macro_rules! vectors {
    ($($vector:ident: $size:literal),+) => {$(
        #[cfg(target_arch = "x86_64")]
        impl Vector for std::arch::x86_64::$vector {
            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                let bytes = bytes.try_into().expect("the caller cuts one register's worth");
                // SAFETY: both types are plain bytes.
                unsafe { std::mem::transmute::<[u8; $size], Self>(bytes) }
            }

            #[inline(always)]
            fn store(self, out: &mut [u8]) {
                // SAFETY: both types are plain bytes.
                out.copy_from_slice(&unsafe { std::mem::transmute::<Self, [u8; $size]>(self) });
            }
        }
    )+};
}

vectors!(__m128i: 16, __m256i: 32, __m512i: 64);
