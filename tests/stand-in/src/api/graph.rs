//! Kernels and graphs. But for the casts in `nccl`, a kernel does nothing for as many nanoseconds as its first argument says.

use std::ffi::{CStr, c_char};

use super::{Out, nccl, put, serve};
use crate::driver::{Handle, Work};
use crate::status::Status;

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(out: Out<Handle>, _image: usize) -> Status {
    serve("cuModuleLoadData", |driver| put(out, driver.new_handle()))
}

/// # Safety
/// `name` ends in a zero byte.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    out: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    // SAFETY: the caller promises it.
    let name = unsafe { CStr::from_ptr(name) };
    serve("cuModuleGetFunction", |_| put(out, nccl::cast_named(name).unwrap_or(module)))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(_module: Handle) -> Status {
    serve("cuModuleUnload", |_| Ok(()))
}

/// # Safety
/// `arguments` are those of the kernel.
#[rustfmt::skip]
#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _shared_bytes: u32,
    stream: Handle, arguments: *const *const u64, _extra: usize,
) -> Status {
    // SAFETY: the caller promises it.
    if let Some(status) = unsafe { nccl::launch_cast(function, stream, arguments) } {
        return status;
    }
    // SAFETY: as above.
    let nanoseconds = unsafe { **arguments };
    serve("cuLaunchKernel", |driver| {
        let lane = driver.current_lane(stream)?;
        driver.submit(lane, Work::Spin(nanoseconds / 1_000_000));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    serve("cuThreadExchangeStreamCaptureMode", |driver| {
        *mode = driver.captures.exchange_mode(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    serve("cuStreamBeginCapture", |driver| {
        driver.lane(stream).and_then(|lane| driver.begin_capture(lane, mode))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, out: Out<u32>) -> Status {
    serve("cuStreamIsCapturing", |driver| {
        let lane = driver.lane(stream)?;
        put(out, driver.captures.holds(lane.handle).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) -> Status {
    serve("cuStreamEndCapture", |driver| {
        put(out, driver.lane(stream).and_then(|lane| driver.end_capture(lane))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) -> Status {
    serve("cuGraphInstantiateWithFlags", |_| put(out, graph))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Status {
    serve("cuGraphLaunch", |driver| {
        driver.lane(stream).and_then(|lane| driver.launch_graph(graph, lane))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(_graph: Handle) -> Status {
    serve("cuGraphExecDestroy", |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(_graph: Handle) -> Status {
    serve("cuGraphDestroy", |_| Ok(()))
}
