//! Turning 16-bit floats on a GPU into `f32` and back. These are the library's only kernels.

use std::ffi::{CString, c_void};

use cudarc::driver::{result, sys};

use super::block::DeviceBlock;
use super::driver::Gpu;
use crate::dtype::DType;
use crate::error::Result;

/// Elements that are wide at one time.
const CAPACITY: usize = 16 << 20;
const THREADS: u32 = 256;

/// Each kernel's name, and its steps between `%half` at `%narrow` and `%bits` at `%wide`.
const KERNELS: [(&str, &str); 4] = [
    (
        "widen_f16",
        "ld.global.b16 %half, [%narrow]; cvt.f32.f16 %bits, %half; st.global.b32 [%wide], %bits;",
    ),
    (
        "narrow_f16",
        "ld.global.b32 %bits, [%wide]; cvt.rn.f16.f32 %half, %bits; st.global.b16 [%narrow], %half;",
    ),
    (
        "widen_bf16",
        "ld.global.u16 %bits, [%narrow]; shl.b32 %bits, %bits, 16; st.global.b32 [%wide], %bits;",
    ),
    // Only newer GPUs have an instruction for this: round to the nearest even, and keep a NaN one.
    (
        "narrow_bf16",
        "ld.global.b32 %bits, [%wide]; testp.notanumber.f32 %is, %bits; bfe.u32 %n, %bits, 16, 1;
         add.u32 %bits, %bits, %n; add.u32 %bits, %bits, 0x7fff; shr.u32 %bits, %bits, 16;
         selp.b32 %bits, 0x7fc0, %bits, %is; st.global.u16 [%narrow], %bits;",
    ),
];

fn ptx() -> CString {
    let kernels = KERNELS.map(|(name, steps)| {
        format!(
            ".visible .entry {name}(.param .u64 narrow, .param .u64 wide, .param .u32 len) {{
                .reg .pred %is; .reg .b16 %half; .reg .b32 %bits, %n, %len, %thread; .reg .b64 %narrow, %wide;
                ld.param.u64 %narrow, [narrow]; ld.param.u64 %wide, [wide]; ld.param.u32 %len, [len];
                mov.u32 %n, %ctaid.x; mov.u32 %thread, %tid.x; mad.lo.u32 %n, %n, {THREADS}, %thread;
                setp.ge.u32 %is, %n, %len; @%is ret;
                mad.wide.u32 %narrow, %n, 2, %narrow; mad.wide.u32 %wide, %n, 4, %wide;
                {steps}
                ret;
            }}\n"
        )
    });
    CString::new(format!(".version 6.3\n.target sm_50\n.address_size 64\n{}", kernels.concat()))
        .unwrap_or_default()
}

pub(super) struct Widener {
    gpu: &'static Gpu,
    module: sys::CUmodule,
    kernels: Vec<sys::CUfunction>,
    wide: DeviceBlock,
}

impl Widener {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let wide = DeviceBlock::new(gpu.ordinal, 4 * CAPACITY, false)?;
        wide.allocate()?;
        let _current = gpu.stream.context.enter()?;
        // SAFETY: the text ends in a zero byte.
        let module = unsafe { result::module::load_data(ptx().as_ptr().cast()) }?;
        let mut widener = Self { gpu, module, kernels: Vec::new(), wide };
        for (name, _) in KERNELS {
            // SAFETY: the module is loaded.
            widener.kernels.push(unsafe {
                result::module::get_function(module, CString::new(name).unwrap_or_default())
            }?);
        }
        Ok(widener)
    }

    /// Queues, for one bucket after another: widening, `work` on the wide address and length, and
    /// narrowing. The GPU's context is current, and `extents` may be written until its stream is done.
    pub fn in_f32(
        &self,
        dtype: DType,
        extents: impl Iterator<Item = (u64, usize)>,
        work: impl Fn((u64, usize)) -> Result<()>,
    ) -> Result<()> {
        let (start, first) =
            (self.wide.address(0, 4 * CAPACITY), if dtype == DType::F16 { 0 } else { 2 });
        let pieces = extents.flat_map(|(at, len)| {
            (0..len / 2)
                .step_by(CAPACITY)
                .map(move |n| (at + 2 * n as u64, CAPACITY.min(len / 2 - n)))
        });
        // The other ranks wait in `work`, so that goes on after a kernel has failed.
        let (mut pieces, mut outcome) = (pieces.peekable(), Ok(()));
        while pieces.peek().is_some() {
            let (mut bucket, mut filled) = (Vec::new(), 0);
            while let Some((narrow, len)) = pieces.next_if(|&(_, len)| filled + len <= CAPACITY) {
                bucket.push((narrow, start + 4 * filled as u64, len as u32));
                filled += len;
            }
            let launch = |kernel| bucket.iter().try_for_each(|&piece| self.launch(kernel, piece));
            outcome = outcome.and_then(|()| launch(first));
            work((start, 4 * filled))?;
            outcome = outcome.and_then(|()| launch(first + 1));
        }
        outcome
    }

    fn launch(
        &self,
        kernel: usize,
        (mut narrow, mut wide, mut len): (u64, u64, u32),
    ) -> Result<()> {
        let (grid, block) = ((len.div_ceil(THREADS), 1, 1), (THREADS, 1, 1));
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut narrow).cast(), (&raw mut wide).cast(), (&raw mut len).cast()];
        // SAFETY: each kernel takes these three, and touches `len` elements at both addresses.
        Ok(unsafe {
            result::launch_kernel(
                self.kernels[kernel],
                grid,
                block,
                0,
                self.gpu.stream.raw,
                &mut arguments,
            )
        }?)
    }
}

impl Drop for Widener {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.stream.context.enter() {
            // SAFETY: each use of its kernels has been waited for.
            let _ = unsafe { result::module::unload(self.module) };
        }
    }
}
