//! Allocations, pools, copies and fills.

use std::slice;

use super::{Out, put, serve};
use crate::driver::{Driver, Handle, Pool};
use crate::status::{Outcome, Status, require};

/// A pool's handle is this plus its number, which for a default pool is its GPU's ordinal.
const POOLS: Handle = 0x8000;

fn needs_pools(driver: &Driver) -> Outcome {
    if driver.config.pools { Ok(()) } else { Err(Status::NotSupported) }
}

fn number_of(driver: &mut Driver, pool: Handle) -> Outcome<usize> {
    let number = pool.checked_sub(POOLS).filter(|&number| number < driver.pools.len());
    number.ok_or_else(|| driver.ledger.refuse(Status::InvalidValue, "not a pool"))
}

/// `properties` starts with the kinds of memory, of handle and of location, and the ordinal.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(out: Out<Handle>, properties: &[i32; 4]) -> Status {
    serve("cuMemPoolCreate", |driver| {
        needs_pools(driver).and(require(properties[..3] == [1, 0, 1]))?;
        driver.pools.push(Pool::new(driver.gpu(properties[3])?));
        put(out, POOLS + driver.pools.len() - 1)
    })
}

/// # Safety
/// `value` points to the attribute's type.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAttribute(pool: Handle, which: u32, value: *const u64) -> Status {
    const RELEASE_THRESHOLD: u32 = 4;
    serve("cuMemPoolSetAttribute", |driver| {
        let number = number_of(driver, pool)?;
        if which == RELEASE_THRESHOLD {
            // SAFETY: the caller promises it.
            driver.pools[number].threshold = unsafe { *value };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    out: Out<u64>,
    len: usize,
    pool: Handle,
    stream: Handle,
) -> Status {
    serve("cuMemAllocFromPoolAsync", |driver| {
        let pooled = (number_of(driver, pool)?, driver.current_lane(stream)?);
        put(out, driver.allocate(len, Some(pooled))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(out: Out<[u8; 64]>, address: u64) -> Status {
    serve("cuIpcGetMemHandle", |driver| require(driver.is_unpooled(address)).and(put(out, [0; 64])))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<u64>, len: usize) -> Status {
    serve("cuMemAlloc", |driver| {
        require(len > 0)?;
        put(out, driver.allocate(len, None)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<u64>, len: usize, stream: Handle) -> Status {
    serve("cuMemAllocAsync", |driver| {
        needs_pools(driver)?;
        let lane = driver.current_lane(stream)?;
        put(out, if len == 0 { 0 } else { driver.allocate(len, Some((lane.gpu, lane)))? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(out: Out<u64>, len: usize, flags: u32) -> Status {
    serve("cuMemHostAlloc", |driver| {
        require(flags < 8)?;
        put(out, if len == 0 { 0 } else { driver.allocate_pinned(len)? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    serve("cuMemFree", |driver| {
        driver.current()?;
        if address == 0 { Ok(()) } else { driver.free_now(address, true) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    serve("cuMemFreeAsync", |driver| {
        needs_pools(driver)?;
        if address == 0 {
            return Ok(());
        }
        driver.lane(stream).and_then(|lane| driver.free_on(address, lane))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    serve("cuMemFreeHost", |driver| {
        driver.current()?;
        if address == 0 { Ok(()) } else { driver.free_now(address, false) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    serve("cuMemGetInfo", |driver| {
        let gpu = driver.current_gpu()?;
        put(free, driver.free_bytes(gpu) as usize)?;
        put(total, driver.config.capacity as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(out: Out<Handle>, ordinal: i32) -> Status {
    serve("cuDeviceGetMemPool", |driver| {
        needs_pools(driver)?;
        put(out, POOLS + driver.gpu(ordinal)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(out: Out<Handle>, ordinal: i32) -> Status {
    cuDeviceGetMemPool(out, ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: Handle, keep: usize) -> Status {
    serve("cuMemPoolTrimTo", |driver| {
        number_of(driver, pool).map(|number| driver.pools[number].trim(keep as u64))
    })
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    location_kind: u32,
    ordinal: i32,
    flags: u32,
}

/// # Safety
/// `grants` points to `len` values.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAccess(pool: Handle, grants: *const Grant, len: usize) -> Status {
    serve("cuMemPoolSetAccess", |driver| {
        let owner = number_of(driver, pool).map(|number| driver.pools[number].gpu)?;
        require(!grants.is_null())?;
        driver.ledger.count.pool_grants += 1;
        // SAFETY: the caller promises it.
        for grant in unsafe { slice::from_raw_parts(grants, len) } {
            require(grant.location_kind == 1)?;
            let guest = driver.gpu(grant.ordinal)?;
            if grant.flags != 0 && guest != owner && !driver.can_reach(guest, owner) {
                return Err(Status::InvalidDevice);
            }
        }
        Ok(())
    })
}

/// Serves a copy or a fill, which does nothing if it is empty.
fn serve_bytes(
    call: &'static str,
    len: usize,
    body: impl FnOnce(&mut Driver) -> Outcome,
) -> Status {
    serve(call, |driver| if len == 0 { driver.current().map(drop) } else { body(driver) })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: Handle) -> Status {
    serve_bytes("cuMemsetD8Async", len, |driver| {
        let (lane, to) = (driver.current_lane(stream)?, driver.endpoint(to, len)?);
        driver.fill(to, value, lane)
    })
}

/// # Safety
/// `from` points to `len` bytes.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    len: usize,
    stream: Handle,
) -> Status {
    serve_bytes("cuMemcpyHtoDAsync", len, |driver| {
        let (lane, to) = (driver.current_lane(stream)?, driver.endpoint(to, len)?);
        match driver.pinned(from.addr() as u64, len)? {
            Some(from) => driver.upload_pinned(to, from, lane),
            // SAFETY: the caller promises it.
            None => driver.upload_pageable(to, unsafe { slice::from_raw_parts(from, len) }, lane),
        }
    })
}

/// # Safety
/// `to` has room for `len` bytes.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    len: usize,
    stream: Handle,
) -> Status {
    serve_bytes("cuMemcpyDtoHAsync", len, |driver| {
        let (lane, from) = (driver.current_lane(stream)?, driver.endpoint(from, len)?);
        if let Some(to) = driver.pinned(to.addr() as u64, len)? {
            return driver.download_pinned(to, from, lane);
        }
        // SAFETY: the caller promises the room, and it is initialised before it is borrowed.
        let to = unsafe {
            to.write_bytes(crate::storage::GARBAGE, len);
            slice::from_raw_parts_mut(to, len)
        };
        driver.download_pageable(to, from, lane)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Status {
    serve_bytes("cuMemcpyDtoDAsync", len, |driver| {
        let (to, from) = (driver.endpoint(to, len)?, driver.endpoint(from, len)?);
        driver.current_lane(stream).and_then(|lane| driver.copy_on_devices(to, from, lane))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Handle,
    from: u64,
    from_context: Handle,
    len: usize,
    stream: Handle,
) -> Status {
    serve_bytes("cuMemcpyPeerAsync", len, |driver| {
        let (to, from) = (driver.endpoint(to, len)?, driver.endpoint(from, len)?);
        if (to.gpu, from.gpu) != (driver.gpu_of(to_context)?, driver.gpu_of(from_context)?) {
            let what = "wrong context: the memory is on another GPU than the context given for it";
            return Err(driver.ledger.refuse(Status::InvalidValue, what));
        }
        driver.lane(stream).and_then(|lane| driver.copy_on_devices(to, from, lane))
    })
}
