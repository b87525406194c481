//! The public way to bring a checkpoint's bytes.

use std::io;

use super::{BLOCK, GAP};

/// The bytes of one checkpoint file, wherever they are kept. Pass it to
/// [`Checkpoint::from_reader`](crate::Checkpoint::from_reader).
///
/// Several threads read at once, in any order. The bytes must not change while a checkpoint uses
/// them.
///
/// ```
/// use std::io;
///
/// use paramtree::{Checkpoint, DeviceResident, ReadAt, StateDict, Tensor};
///
/// /// A checkpoint that starts some way into a larger file.
/// struct Embedded {
///     bundle: Vec<u8>,
///     start: usize,
/// }
///
/// impl ReadAt for Embedded {
///     fn size(&self) -> io::Result<u64> {
///         Ok((self.bundle.len() - self.start) as u64)
///     }
///
///     fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
///         out.copy_from_slice(&self.bundle[self.start + offset as usize..][..out.len()]);
///         Ok(())
///     }
/// }
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// # StateDict::from_iter([("embed", Tensor::<f32>::zeros(vec![100, 8])?)]).save(&path)?;
/// let bundle = [b"my header".to_vec(), std::fs::read(&path)?].concat();
/// let checkpoint = Checkpoint::from_reader("bundle", Embedded { bundle, start: 9 })?;
/// assert_eq!(checkpoint.read("embed")?.shape(), [100, 8]);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub trait ReadAt: Send + Sync {
    /// The length in bytes. It is asked for once.
    fn size(&self) -> io::Result<u64>;

    /// Fills `out` with the bytes from `offset` on. They all lie within the [`size`](Self::size).
    ///
    /// `out` may hold old data. It may also be a buffer that moves wait for, so the call must not
    /// move or load a tensor itself.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;

    /// How many bytes of tensors to ask for at once. Raise it where a request is costly.
    ///
    /// It counts from 256 KiB, the default, up to 64 MiB. Each thread may keep a buffer of this size.
    /// No request fills more than one [chunk](crate::Tuning::chunk_bytes) of the tensors, and those
    /// for joined, strided or compressed tensors stay small.
    fn request_bytes(&self) -> usize {
        BLOCK
    }

    /// The most unwanted bytes between two small tensors that are worth reading, to get both in
    /// one request. The default is 512, which covers the header of a zip member.
    fn gap_bytes(&self) -> u64 {
        GAP
    }

    /// How many requests to keep under way at once, from 1 to 256. Each takes a thread and fills a
    /// [chunk](crate::Tuning::chunk_bytes). By default it is the usual [threads](crate::Tuning::threads).
    fn requests_in_flight(&self) -> Option<usize> {
        None
    }
}
