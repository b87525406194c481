//! An open wgpu device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use wgpu::ErrorFilter;

use crate::device::Device;
use crate::error::{Error, Result, bail, err};
use crate::memory::ALIGNMENT;

/// wgpu keeps a copy of each upload until it is polled. Past this many bytes of them, an upload
/// first waits for the others, so that a model is never whole on the host.
const STAGED_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub(crate) struct Gpu {
    pub name: Device,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: wgpu::Limits,
    staged: AtomicUsize,
}

impl Gpu {
    pub(super) fn new(name: Device, device: wgpu::Device, queue: wgpu::Queue) -> Result<Arc<Self>> {
        let limits = device.limits();
        let alignment = limits.min_storage_buffer_offset_alignment;
        if alignment as usize > ALIGNMENT {
            bail!(
                Limit,
                "the device binds at multiples of {alignment}, and tensors lie at {ALIGNMENT}"
            );
        }
        Ok(Arc::new(Self { name, device, queue, limits, staged: AtomicUsize::new(0) }))
    }

    /// Runs `work`, and returns what wgpu objects to. Outside a scope, wgpu would panic instead.
    /// Scopes belong to a thread, so the user's own errors never end up here.
    pub(super) fn checked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let outcome = work();
        let caught = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        caught.into_iter().flatten().next().map_or(outcome, |error| Err(translate(&error)))
    }

    /// Starts the commands that `record` adds, and the writes that are waiting in the queue.
    pub(super) fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder);
            // A lost device raises no errors. This is where it shows.
            let started = self.queue.submit([encoder.finish()]);
            started.map(drop).ok_or_else(|| err!(Driver, "the wgpu device is lost"))
        })
    }

    pub(super) fn is_lost(&self) -> bool {
        let mut is_lost = false;
        let _ = self.checked(|| {
            is_lost = self.queue.submit([]).is_none();
            Ok(())
        });
        is_lost
    }

    /// Waits for everything that was submitted.
    pub(super) fn wait(&self) -> Result<()> {
        let waited = self.device.poll(wgpu::PollType::wait_indefinitely());
        waited.map(drop).map_err(|error| err!(Driver, "wgpu reported: {error}"))
    }

    /// Waits for everything that was submitted, and checks that the device lived through it.
    pub(super) fn finish(&self) -> Result<()> {
        self.wait()?;
        self.staged.store(0, Relaxed);
        self.submit(|_| {})
    }

    pub(super) fn make_room_to_stage(&self, len: usize) -> Result<()> {
        if self.staged.fetch_add(len, Relaxed) >= STAGED_BYTES {
            self.wait()?;
            self.staged.store(len, Relaxed);
        }
        Ok(())
    }
}

fn translate(error: &wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => err!(OutOfMemory, "wgpu is out of memory"),
        _ => {
            let text = error.to_string();
            err!(Driver, "wgpu reported: {}", text.split_whitespace().collect::<Vec<_>>().join(" "))
        }
    }
}
