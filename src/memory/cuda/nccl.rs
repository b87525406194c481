//! Collectives on GPU memory. NCCL is opened at run time, as the driver is.

use std::ffi::c_void;
use std::ptr;

use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t::ncclAvg};

use super::driver::Gpu;
use super::widen::Widener;
use crate::dtype::DType;
use crate::error::{Error, Result, bail, err};
use crate::memory::buffer::{Buffer, Place};

/// The GPU that a buffer is on, if it is one of CUDA's.
pub(crate) fn gpu_of(buffer: &Buffer) -> Option<usize> {
    if let Place::Cuda(span) = buffer.place() { Some(span.block.ordinal()) } else { None }
}

/// Checks that NCCL is there, where cudarc would panic. One rank makes the id that all join with.
pub(crate) fn new_id(makes_it: bool) -> Result<Vec<u8>> {
    // SAFETY: opening the library runs only its initialisers.
    if !unsafe { sys::is_culib_present() } {
        bail!(
            DeviceUnavailable,
            "libnccl.so was not found; put it on the library path, or build without the feature `nccl`"
        );
    }
    let id = makes_it.then(result::get_uniqueid).transpose().map_err(failed)?;
    Ok(id.iter().flat_map(|id| id.internal).map(|byte| byte.to_ne_bytes()[0]).collect())
}

fn failed(error: NcclError) -> Error {
    err!(
        Driver,
        "NCCL reported {:?}; NCCL_DEBUG=WARN says more. Each rank needs a GPU of its own",
        error.0
    )
}

/// One rank's communicator. Its calls return once the GPU is done.
pub(crate) struct Nccl {
    comm: sys::ncclComm_t,
    gpu: &'static Gpu,
    widener: Option<Widener>,
}

impl Nccl {
    pub fn join(gpu: usize, id: &[u8], rank: usize, ranks: usize) -> Result<Self> {
        let (gpu, mut comm) = (Gpu::open(gpu)?, ptr::null_mut());
        let _current = gpu.stream.context.enter()?;
        let id = sys::ncclUniqueId {
            internal: std::array::from_fn(|n| std::ffi::c_char::from_ne_bytes([id[n]])),
        };
        // SAFETY: the call writes one handle, and the GPU's context is current.
        unsafe { result::comm_init_rank(&raw mut comm, ranks as _, id, rank as _) }
            .map_err(failed)?;
        Ok(Self { comm, gpu, widener: None })
    }

    pub fn gpu(&self) -> usize {
        self.gpu.ordinal
    }

    /// Does what may fail before a collective, in which the other ranks would wait for this one.
    pub fn prepare(&mut self, averaged: Option<DType>) -> Result<()> {
        if self.widener.is_none() && averaged.is_some_and(|dtype| dtype.size() == 2) {
            self.widener = Some(Widener::new(self.gpu)?);
        }
        Ok(())
    }

    /// The buffers are on this GPU, and nothing else uses those that are written.
    pub fn broadcast(&self, buffers: &[Buffer], root: usize) -> Result<()> {
        let stream = self.gpu.stream.raw.cast();
        self.run(|| {
            grouped(extents(buffers), |at, len| {
                // SAFETY: these bytes are a buffer's, which is borrowed until the stream is done.
                unsafe {
                    result::broadcast(at, at, len, Type::ncclUint8, root as _, self.comm, stream)
                }
            })
        })
    }

    /// As for [`broadcast`](Self::broadcast). NCCL would sum 16-bit floats in their own type.
    pub fn average(&self, buffers: &[Buffer], dtype: DType) -> Result<()> {
        let (of, size) =
            if dtype == DType::F64 { (Type::ncclFloat64, 8) } else { (Type::ncclFloat32, 4) };
        let stream = self.gpu.stream.raw.cast();
        // SAFETY: as above, or the bytes are the widener's own.
        let reduce = |at: *mut c_void, len| unsafe {
            result::all_reduce(at, at, len / size, of, ncclAvg, self.comm, stream)
        };
        self.run(|| match self.widener.as_ref().filter(|_| dtype.size() == 2) {
            Some(widener) => {
                widener.in_f32(dtype, extents(buffers), |wide| grouped([wide].into_iter(), reduce))
            }
            None => grouped(extents(buffers), reduce),
        })
    }

    fn run(&self, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        let _current = self.gpu.stream.context.enter()?;
        let queued = queue();
        queued.and(self.gpu.stream.synchronize().map_err(Into::into))
    }
}

/// The address and the length of each buffer that has any bytes.
fn extents(buffers: &[Buffer]) -> impl Iterator<Item = (u64, usize)> {
    buffers.iter().filter_map(|buffer| match (buffer.place(), buffer.len()) {
        (Place::Cuda(span), len @ 1..) => Some((span.block.address(span.offset, len), len)),
        _ => None,
    })
}

/// NCCL fuses the calls of a group into few kernels.
fn grouped<T>(
    mut extents: impl Iterator<Item = (u64, usize)>,
    call: impl Fn(*mut c_void, usize) -> Result<T, NcclError>,
) -> Result<()> {
    result::group_start().map_err(failed)?;
    let called = extents
        .try_for_each(|(at, len)| call(ptr::without_provenance_mut(at as usize), len).map(drop));
    called.and(result::group_end()).map(drop).map_err(failed)
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no call is under way. Unlike a destroy, this waits for no rank.
        let _ = unsafe { result::comm_abort(self.comm) };
    }
}
