//! A kernel that only takes time, so that a missing wait shows on a real GPU too.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};

use crate::gpu::{Gpu, Outcome};

/// Spins until so many nanoseconds have passed.
const SPIN: &str = "
.version 6.3
.target sm_50
.address_size 64

.visible .entry spin(.param .u64 time)
{
    .reg .pred %early;
    .reg .u64 %now, %end;

    ld.param.u64 %end, [time];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}
";

/// Keeps a stream of GPU 0's primary context busy, where the driver launches kernels.
pub fn spin(stream: &CudaStream, milliseconds: u64) -> Outcome {
    // Loading a module may wait for the GPU, so that is done once.
    static KERNEL: OnceLock<(Arc<CudaContext>, CudaFunction)> = OnceLock::new();
    if !Gpu::open().has_kernels() || stream.context().ordinal() != 0 {
        return Ok(());
    }
    let (primary, kernel) = KERNEL.get_or_init(|| {
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module(SPIN.into()).unwrap();
        (context, module.load_function("spin").unwrap())
    });
    if stream.context().cu_ctx() == primary.cu_ctx() {
        let time = milliseconds * 1_000_000;
        // SAFETY: the kernel takes that one number, and touches no memory.
        unsafe { stream.launch_builder(kernel).arg(&time).launch(LaunchConfig::for_num_elems(1)) }?;
    }
    Ok(())
}
