//! Getting pages before they are written. One call for many costs half as much as a fault for each.

#[cfg(target_os = "linux")]
use super::pages::{is_present, populate};

#[cfg(not(target_os = "linux"))]
fn is_present(_: &u8) -> bool {
    true
}

#[cfg(not(target_os = "linux"))]
fn populate<T>(_: &mut [T]) {}

/// Fewer bytes are not worth a call.
const LEAST: usize = 64 << 10;

/// Readies a chunk that is about to be written whole.
pub(in crate::memory) fn prefault(chunk: &mut [u8]) {
    if chunk.len() > LEAST {
        // If one write brings a huge page, the others are best zeroed just before their use too.
        *std::hint::black_box(&mut chunk[0]) = 0;
        if !is_present(&chunk[LEAST]) {
            populate(chunk);
        }
    }
}

/// An empty vector for about `len` records, one for each tensor. Where the tensors are small, the
/// page faults for such lists cost as much as the data.
pub(crate) fn list_of<T>(len: usize) -> Vec<T> {
    let mut list = Vec::with_capacity(len);
    if size_of_val(list.spare_capacity_mut()) > LEAST {
        populate(list.spare_capacity_mut());
    }
    list
}

/// Adds to a list whose length is not known ahead, with the gain of [`list_of`].
#[inline]
pub(crate) fn push_record<T>(list: &mut Vec<T>, record: T) {
    const STEP: usize = 1024;
    if list.len().is_multiple_of(STEP) && !list.is_empty() {
        list.reserve(STEP);
        populate(&mut list.spare_capacity_mut()[..STEP]);
    }
    list.push(record);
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
