//! Whether one GPU can copy straight from another.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cudarc::driver::sys;

use super::block::{DeviceBlock, Span};
use super::driver::Gpu;
use super::ring::RingBuffer;
use super::users::Users;
use crate::error::{ErrorKind, Result};
use crate::memory::{LARGE, Tuning, lock};

static TESTED: Mutex<BTreeMap<(usize, usize), bool>> = Mutex::new(BTreeMap::new());

/// Some boards claim direct copies and silently corrupt them, so each pair is tested once.
pub(crate) fn can_copy_directly(from: usize, to: usize) -> Result<bool> {
    if from == to {
        return Ok(true);
    }
    let mut tested = lock(&TESTED);
    if let Some(&works) = tested.get(&(from, to)) {
        return Ok(works);
    }
    let (source, target) = (Gpu::open(from)?, Gpu::open(to)?);
    match test_link(source, target) {
        Ok(works) => Ok(*tested.entry((from, to)).or_insert(works)),
        // A full GPU has no room for the test, and must still be able to give its tensors away.
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
        Err(error) => Err(error.context(format_args!("cannot copy from cuda:{from} to cuda:{to}"))),
    }
}

fn test_link(source: &Gpu, target: &Gpu) -> Result<bool> {
    let mut possible = 0;
    // SAFETY: both devices came from the driver.
    unsafe { sys::cuDeviceCanAccessPeer(&mut possible, target.device, source.device) }.result()?;
    if possible == 0 {
        return Ok(false);
    }
    let _current = target.stream.context.enter()?;
    // This may fail, as when access is on already. The driver then picks a path of its own.
    // The pool gets no `cuMemPoolSetAccess`: a copy does not need it, and after it copies into that
    // pool have been seen to write nothing, which would break a link that has passed its test.
    // SAFETY: both contexts are alive.
    let opened = unsafe { sys::cuCtxEnablePeerAccess(source.stream.context.0, 0) }.result().is_ok();

    let verdict = pattern_survives(source.ordinal, target.ordinal);
    // Left open, a bad link would carry the user's own copies too.
    if opened && !matches!(verdict, Ok(true)) {
        // SAFETY: both contexts are alive.
        let _ = unsafe { sys::cuCtxDisablePeerAccess(source.stream.context.0) };
    }
    source.trim(0).and(target.trim(0)).and(verdict)
}

fn pattern_survives(from: usize, to: usize) -> Result<bool> {
    let pattern = |n: usize| (n.wrapping_mul(0x9E37_79B1) >> 13) as u8;
    let (source, target) =
        (DeviceBlock::new(from, LARGE, true)?, DeviceBlock::new(to, LARGE, true)?);
    source.allocate().and_then(|()| target.allocate())?;
    let users = &Users::default();
    let mut staging = RingBuffer::take(Tuning::current())?;
    let bytes = &mut staging.bytes_mut()[..LARGE];
    bytes.iter_mut().enumerate().for_each(|(n, byte)| *byte = pattern(n));
    source.queue(|queue| queue.upload([&*bytes].into_iter(), &source, 0))?;
    // A pool hands out old bytes, which may be an earlier test's pattern. So the target starts with
    // every bit wrong, and a copy that writes nothing cannot pass.
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
    target.queue(|queue| queue.upload([&*bytes].into_iter(), &target, 0))?;
    target
        .queue(|queue| queue.copy(Span { block: &source, offset: 0, users }, LARGE, &target, 0))?;
    target.downloads(|queue| queue.download(Span { block: &target, offset: 0, users }, bytes))?;
    let survived = bytes.iter().enumerate().all(|(n, &byte)| byte == pattern(n));
    if !survived {
        log::warn!("direct copies from cuda:{from} to cuda:{to} corrupt data; using host memory");
    }
    Ok(survived)
}
