//! Waiting for a save in the background.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::background::{Background, report};
use crate::error::Result;

/// A save that runs on a thread of its own, from [`save_in_background`](crate::DeviceResident::save_in_background).
///
/// It can be awaited, on any executor.
///
/// Dropping it waits too. A failure then goes to the log, or to standard error if no logger takes
/// it. On Unix, a program that ends without dropping it, as through [`std::process::exit`], also
/// waits and prints a failure.
///
/// ```
/// use paramtree::ndarray::Array1;
/// use paramtree::{DeviceResident, Tensor};
///
/// let mut layers = vec![Tensor::from(Array1::<f32>::ones(500))];
/// let folder = tempfile::tempdir()?;
///
/// let saving = layers.save_in_background(&folder)?;
/// layers[0].view_mut()?.fill(2.0); // the file still gets ones
/// saving.wait()?;
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it waits for the save, and can only print its error"]
pub struct SaveHandle(Option<Background>);

impl SaveHandle {
    pub(super) fn new(save: Background) -> Self {
        Self(Some(save))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_none_or(Background::is_finished)
    }

    /// Waits for the save, and gives its result. A panic in its progress callback goes on here.
    pub fn wait(mut self) -> Result<()> {
        let Some(thread) = self.0.take() else { return Ok(()) };
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Future for SaveHandle {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        match self.0.as_ref().is_none_or(|save| save.has_ended_or_wakes(context.waker())) {
            true => Poll::Ready(Self(self.0.take()).wait()),
            false => Poll::Pending,
        }
    }
}

impl Drop for SaveHandle {
    fn drop(&mut self) {
        if let Some(Ok(Err(error))) = self.0.take().map(Background::join) {
            report(&error);
        }
    }
}
