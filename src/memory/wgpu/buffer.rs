//! Allocations on a wgpu device.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use wgpu::BufferUsages;

use super::Gpu;
use crate::error::{Result, bail, err};
use crate::memory::backend::DeviceMemory;

#[derive(Debug)]
pub(crate) struct WgpuMemory {
    pub gpu: Arc<Gpu>,
    pub buffer: wgpu::Buffer,
}

impl WgpuMemory {
    pub(super) fn new(gpu: Arc<Gpu>, len: usize) -> Result<Self> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        Ok(Self { buffer: create(&gpu, "paramtree tensors", len, usage)?, gpu })
    }

    fn map(&self, readback: &wgpu::Buffer) -> Result<()> {
        let (sender, receiver) = mpsc::channel();
        self.gpu.checked(|| {
            readback.map_async(wgpu::MapMode::Read, .., move |mapped| drop(sender.send(mapped)));
            Ok(())
        })?;
        loop {
            self.gpu.wait()?;
            // Whichever thread polls the device may be the one that runs the callback.
            match receiver.recv_timeout(Duration::from_millis(1)) {
                Ok(Ok(())) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {}
                _ => bail!(Driver, "wgpu cannot map a buffer; the device may be lost"),
            }
        }
    }
}

impl DeviceMemory for WgpuMemory {
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.gpu.make_room_to_stage(bytes.len())?;
        self.gpu.submit(|_| self.gpu.queue.write_buffer(&self.buffer, offset as u64, bytes))
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let readback = create(&self.gpu, "paramtree readback", out.len(), usage)?;
        self.gpu.submit(|encoder| {
            encoder.copy_buffer_to_buffer(
                &self.buffer,
                offset as u64,
                &readback,
                0,
                readback.size(),
            );
        })?;
        self.map(&readback)?;
        let mapped = readback.get_mapped_range(..);
        out.copy_from_slice(&mapped.map_err(|error| err!(Driver, "wgpu reported: {error}"))?);
        Ok(())
    }

    fn copy_from(
        &self,
        offset: usize,
        source: &dyn DeviceMemory,
        source_offset: usize,
        len: usize,
    ) -> Result<bool> {
        let source = (source as &dyn Any).downcast_ref::<Self>();
        let Some(source) = source.filter(|source| Arc::ptr_eq(&source.gpu, &self.gpu)) else {
            return Ok(false);
        };
        self.gpu.submit(|encoder| {
            let (from, to) = (source_offset as u64, offset as u64);
            encoder.copy_buffer_to_buffer(&source.buffer, from, &self.buffer, to, len as u64);
        })?;
        Ok(true)
    }

    /// wgpu refuses a dispatch that binds one buffer both for reading and for writing.
    fn is_written_whole(&self) -> bool {
        true
    }
}

fn create(gpu: &Gpu, label: &str, len: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
    let (label, size) = (Some(label), len as u64);
    let descriptor = wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false };
    gpu.checked(|| Ok(gpu.device.create_buffer(&descriptor)))
}
