//! Getting pages before they are written.

/// Readies memory that is about to be written whole. One call for all its pages costs half as much
/// as a fault for each.
pub(in crate::memory) fn prefault<T>(memory: &mut [T]) {
    const WORTH_A_CALL: usize = 64 << 10;
    if size_of_val(memory) >= WORTH_A_CALL {
        #[cfg(target_os = "linux")]
        super::pages::populate(memory);
    }
}

/// An empty vector for about `len` records, one for each tensor. Where the tensors are small, the
/// page faults for such lists cost as much as the data.
pub(crate) fn list_of<T>(len: usize) -> Vec<T> {
    let mut list = Vec::with_capacity(len);
    prefault(list.spare_capacity_mut());
    list
}

/// Adds to a list whose length is not known ahead, with the gain of [`list_of`].
#[inline]
pub(crate) fn push_record<T>(list: &mut Vec<T>, record: T) {
    const STEP: usize = 1024;
    if list.len().is_multiple_of(STEP) && !list.is_empty() {
        list.reserve(STEP);
        prefault(&mut list.spare_capacity_mut()[..STEP]);
    }
    list.push(record);
}
