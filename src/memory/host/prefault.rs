//! Getting pages before they are written. One call for many costs half as much as a fault for each.

#[cfg(target_os = "linux")]
use super::pages::{is_present, populate};

#[cfg(not(target_os = "linux"))]
fn is_present(_: &u8) -> bool {
    true
}

#[cfg(not(target_os = "linux"))]
fn populate(_: &mut [u8]) {}

/// Fewer bytes are not worth a call.
const LEAST: usize = 64 << 10;

/// Readies a chunk that is about to be written whole.
pub(crate) fn prefault(chunk: &mut [u8]) {
    if chunk.len() > LEAST {
        // If one write brings a huge page, the others are best zeroed just before their use too.
        *std::hint::black_box(&mut chunk[0]) = 0;
        if !is_present(&chunk[LEAST]) {
            populate(chunk);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::super::HostBlock;
    use super::*;

    #[test]
    fn small_pages_are_present_once_they_are_readied() {
        let mut blocks = HostBlock::allocate(&[8 << 20]).unwrap();
        let bytes = blocks[0].bytes_mut();
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(bytes.as_mut_ptr().cast(), bytes.len(), libc::MADV_NOHUGEPAGE) };
        // SAFETY: nor does this. An empty range tells whether the kernel knows the advice.
        let is_known =
            unsafe { libc::madvise(bytes.as_mut_ptr().cast(), 0, libc::MADV_POPULATE_WRITE) } == 0;
        prefault(&mut bytes[..4 << 20]);
        assert_eq!(
            [is_present(&bytes[(4 << 20) - 1]), is_present(&bytes[4 << 20])],
            [is_known, false]
        );
    }
}
