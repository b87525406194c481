//! Memory that the CPU can address.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod pages;
mod prefault;

use std::alloc::{self, Layout};
use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Mutex, Weak};

pub(crate) use self::prefault::prefault;
use super::{ALIGNMENT, lock};
use crate::error::{Bytes, Error, Result, err};

/// A type that can be read as bytes.
///
/// # Safety
///
/// Every byte of every value is initialised.
pub unsafe trait NoPadding: Copy + Send + Sync + 'static {}

/// Initialised bytes, and whatever keeps them alive.
pub(crate) struct HostBlock {
    start: NonNull<u8>,
    len: usize,
    owner: Owner,
    /// While this lives, dropping the block puts it there and frees nothing.
    home: Weak<Returned>,
}

/// Blocks that were dropped, and wait to be used again.
pub(crate) type Returned = Mutex<Vec<HostBlock>>;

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

    /// Gives the system each page that lies within `hole` and holds some of `new`, the part of the
    /// hole that was in use until now. Returns how many bytes that was.
    ///
    /// # Safety
    ///
    /// The block is one that [`allocate`](Self::allocate) made, and nothing uses `hole`.
    #[cfg(target_os = "linux")]
    pub unsafe fn release(&self, hole: Range<usize>, new: Range<usize>) -> usize {
        // SAFETY: the caller's promise.
        unsafe { pages::release(self, hole, new) }
    }

    /// # Safety
    ///
    /// As on Linux.
    #[cfg(not(target_os = "linux"))]
    pub unsafe fn release(&self, _hole: Range<usize>, _new: Range<usize>) -> usize {
        0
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

/// The first `len` bytes of `buffer`, which grows if it must. A file chooses `len`, so running out
/// of memory is an error.
pub(crate) fn grow_to(buffer: &mut Vec<u8>, len: usize) -> Result<&mut [u8]> {
    if let Some(more) = len.checked_sub(buffer.len()) {
        buffer.try_reserve_exact(more).map_err(|_| {
            err!(OutOfMemory, "the host has no room for a buffer of {}", Bytes(len as u64))
        })?;
        buffer.resize(len, 0);
    }
    Ok(&mut buffer[..len])
}
