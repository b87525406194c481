//! Anonymous mappings in huge pages.
//!
//! Page faults are most of the cost of filling fresh memory, and a huge page takes one in place of
//! 512. A batch shares one mapping, so that no block rounds up to a huge page or ends in small
//! ones, and each block unmaps its own pages.

use std::ops::Range;
use std::ptr::{self, NonNull};

use super::{HostBlock, Owner, Result, refused};

pub const HUGE: usize = 2 << 20;

fn size() -> usize {
    // SAFETY: `sysconf` only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether the page that holds `byte` is in memory.
pub fn is_present(byte: &u8) -> bool {
    let page = ptr::from_ref(byte).map_addr(|address| address - address % size());
    let mut state = 0_u8;
    // SAFETY: the call reads no memory, and writes one byte of state for the one page.
    unsafe { libc::mincore(page.cast_mut().cast(), 1, &raw mut state) };
    state & 1 == 1
}

pub fn populate(memory: &mut [u8]) {
    let (start, len) = (memory.as_mut_ptr().cast::<libc::c_void>(), memory.len());
    let lead = start.addr() % size();
    // SAFETY: the advice changes no contents. Before Linux 5.14 it fails, and the writes then
    // fault as usual.
    unsafe { libc::madvise(start.wrapping_byte_sub(lead), lead + len, libc::MADV_POPULATE_WRITE) };
}

pub fn allocate(lens: &[usize]) -> Result<Vec<HostBlock>> {
    let page = size();
    let total = (lens.iter())
        .try_fold(0_usize, |sum, len| sum.checked_add(len.checked_next_multiple_of(page)?));
    let total = total.ok_or_else(refused)?;
    // The end gets a huge page too, where that wastes little.
    let spare = Some(total.wrapping_neg() % HUGE).filter(|&spare| spare <= total / 32);
    let mut left = total.saturating_add(spare.unwrap_or(0));
    let mut next = map(left).ok_or_else(refused)?;
    let carve = |(n, &len): (usize, &usize)| {
        let owned = if n + 1 == lens.len() { left } else { len.next_multiple_of(page) };
        let start = next;
        // SAFETY: the blocks' shares add up to the mapping's length.
        (next, left) = (unsafe { next.add(owned) }, left - owned);
        HostBlock::new(start, len, Owner::Pages(owned))
    };
    Ok(lens.iter().enumerate().map(carve).collect())
}

/// Maps `len` zeroed bytes, a whole number of pages, from a huge page's boundary on.
fn map(len: usize) -> Option<NonNull<u8>> {
    let padded = len.checked_add(HUGE)?;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping overlaps nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), padded, access, flags, -1, 0) };
    if base == libc::MAP_FAILED {
        return None;
    }
    let lead = base.addr().next_multiple_of(HUGE) - base.addr();
    // SAFETY: `lead + len + (HUGE - lead)` is the mapping's length, and nothing else knows of
    // it yet. The advice changes no contents, and may fail.
    unsafe {
        let start = base.cast::<u8>().add(lead);
        unmap(base.cast(), lead);
        unmap(start.add(len), HUGE - lead);
        libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE);
        NonNull::new(start)
    }
}

/// # Safety
///
/// As for [`HostBlock::release`].
pub unsafe fn release(block: &HostBlock, hole: Range<usize>, new: Range<usize>) -> usize {
    let (base, page) = (block.start.as_ptr(), size());
    let up = |offset: usize| (base.addr() + offset).next_multiple_of(page);
    let down = |offset: usize| (base.addr() + offset) / page * page;
    let pages = up(hole.start).max(down(new.start))..down(hole.end).min(up(new.end));
    if pages.is_empty() {
        return 0;
    }
    if let Owner::Pages(len) = block.owner {
        // Or the kernel would in time round each page that stays up to a huge one again.
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(base.cast(), len, libc::MADV_NOHUGEPAGE) };
    }
    let start = base.with_addr(pages.start).cast();
    // SAFETY: these pages are wholly in the hole. They stay mapped, and read as zeros from now on.
    let released = unsafe { libc::madvise(start, pages.len(), libc::MADV_DONTNEED) } == 0;
    if released { pages.len() } else { 0 }
}

/// # Safety
///
/// The caller owns these pages and never touches them again.
pub unsafe fn unmap(start: *mut u8, len: usize) {
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(start.cast(), len) };
    }
}
