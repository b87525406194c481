//! Memory that the CPU can address.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Mutex, Weak};

use super::{ALIGNMENT, lock};
use crate::error::{Bytes, Error, Result, err};

/// A type that can be read as bytes.
///
/// # Safety
///
/// Every byte of every value is initialised.
pub unsafe trait NoPadding: Copy + Send + Sync + 'static {}

/// Initialised bytes, and whatever keeps them alive.
pub(super) struct HostBlock {
    start: NonNull<u8>,
    len: usize,
    owner: Owner,
    /// While this lives, dropping the block puts it there and frees nothing.
    home: Weak<Returned>,
}

/// Blocks that were dropped, and wait to be used again.
pub(super) type Returned = Mutex<Vec<HostBlock>>;

enum Owner {
    Heap(Layout),
    /// Whole pages of an anonymous mapping, this many bytes of them.
    #[cfg(target_os = "linux")]
    Pages(usize),
    /// A `Vec`, pinned memory or the like, which frees itself.
    Value(Box<dyn Any + Send + Sync>),
}

// SAFETY: the block owns its bytes as a `Vec<u8>` does, and its owner is `Send` and `Sync`.
unsafe impl Send for HostBlock {}
// SAFETY: as above. Writing through `&self` takes `unsafe`.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    fn new(start: NonNull<u8>, len: usize, owner: Owner) -> Self {
        Self { start, len, owner, home: Weak::new() }
    }

    pub fn returning_to(mut self, home: Weak<Returned>) -> Self {
        self.home = home;
        self
    }

    /// Allocates zeroed blocks, none of them empty, that are freed one by one.
    pub fn allocate(lens: &[usize]) -> Result<Vec<Self>> {
        #[cfg(target_os = "linux")]
        if lens.iter().fold(0, |sum: usize, &len| sum.saturating_add(len)) >= pages::HUGE {
            return pages::allocate(lens);
        }
        lens.iter().map(|&len| Self::on_heap(len)).collect()
    }

    fn on_heap(len: usize) -> Result<Self> {
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).map_err(|_| refused())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refused)?;
        Ok(Self::new(start, len, Owner::Heap(layout)))
    }

    /// No bytes, at an address that is aligned like any other block's.
    pub fn empty() -> Self {
        let start =
            NonNull::without_provenance(const { std::num::NonZero::new(ALIGNMENT).unwrap() });
        Self::new(start, 0, Owner::Value(Box::new(())))
    }

    pub fn from_vec<T: NoPadding>(mut vec: Vec<T>) -> Self {
        let (start, len) = (vec.as_mut_ptr().cast(), size_of_val(vec.as_slice()));
        // SAFETY: a vector's pointer is never null and stays put when the vector moves, and
        // `NoPadding` says that the bytes are initialised.
        unsafe { Self::from_owner(NonNull::new_unchecked(start), len, vec) }
    }

    /// # Safety
    ///
    /// While `owner` lives, `start` points at `len` initialised bytes that nothing else uses.
    pub unsafe fn from_owner(
        start: NonNull<u8>,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::new(start, len, Owner::Value(Box::new(owner)))
    }

    /// Hands back the vector that the block was made from, and leaves the block empty.
    pub fn take_vec<T: NoPadding>(&mut self) -> Option<Vec<T>> {
        let Owner::Value(owner) = &mut self.owner else { return None };
        let vec = std::mem::take(owner.downcast_mut::<Vec<T>>()?);
        *self = Self::empty();
        Some(vec)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `&mut self` excludes every other use of the block.
        unsafe { self.range(0..self.len).as_mut() }
    }

    /// The address of part of the block. Tensors in one slab borrow their parts separately, so no
    /// reference to the whole is ever made through `&self`.
    pub fn range(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the block.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(range.start) }, range.len())
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if let Some(home) = std::mem::take(&mut self.home).upgrade() {
            return lock(&home).push(std::mem::replace(self, Self::empty()));
        }
        match self.owner {
            // SAFETY: `on_heap` got this pointer with this layout.
            Owner::Heap(layout) => unsafe { alloc::dealloc(self.start.as_ptr(), layout) },
            #[cfg(target_os = "linux")]
            // SAFETY: these pages are this block's alone.
            Owner::Pages(len) => unsafe { pages::unmap(self.start.as_ptr(), len) },
            Owner::Value(_) => {}
        }
    }
}

/// Readies memory that is about to be written whole. Where there are no huge pages, one call for
/// all its pages is cheaper than a fault for each.
pub(super) fn prefault(bytes: &mut [u8]) {
    const WORTH_A_CALL: usize = 64 << 10;
    if bytes.len() >= WORTH_A_CALL {
        #[cfg(target_os = "linux")]
        // SAFETY: the advice changes no contents. It fails off a page's boundary, and before
        // Linux 5.14, and then the writes fault as usual.
        let _ = unsafe {
            libc::madvise(bytes.as_mut_ptr().cast(), bytes.len(), libc::MADV_POPULATE_WRITE)
        };
    }
}

fn refused() -> Error {
    err!(OutOfMemory, "the system refused the allocation")
}

/// `vec![T::default(); len]`, with an error in place of an abort.
pub(crate) fn zeroed_vec<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut vec = Vec::new();
    vec.try_reserve_exact(len).map_err(|_| {
        let bytes = Bytes((len as u64).saturating_mul(size_of::<T>() as u64));
        err!(OutOfMemory, "cpu has no room for {bytes}")
    })?;
    vec.resize(len, T::default());
    Ok(vec)
}

/// Page faults are most of the cost of filling fresh memory, and a huge page takes one in place of
/// 512. A batch shares one mapping, so that no block rounds up to a huge page or ends in small
/// ones, and each block unmaps its own pages.
#[cfg(target_os = "linux")]
mod pages {
    use std::ptr::{self, NonNull};

    use super::{HostBlock, Owner, Result, refused};

    pub const HUGE: usize = 2 << 20;

    pub fn allocate(lens: &[usize]) -> Result<Vec<HostBlock>> {
        // SAFETY: `sysconf` only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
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
    /// The caller owns these pages and never touches them again.
    pub unsafe fn unmap(start: *mut u8, len: usize) {
        if len > 0 {
            // SAFETY: the caller's promise.
            unsafe { libc::munmap(start.cast(), len) };
        }
    }
}
