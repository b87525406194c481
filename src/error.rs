//! The one error type.

use std::any::Any;
use std::error::Error as StdError;
use std::{fmt, io};

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use serde::{Deserialize, Serialize};

pub(crate) use bytesize::ByteSize as Bytes;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn StdError + Send + Sync>;

/// Any failure of this library.
///
/// The message names the path, file and device at fault. `Debug` prints it too, so `?` in `main`
/// reads well. Match on [`kind`](Self::kind), not on the text.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    message: String,
    cause: Option<Cause>,
    /// The argument that the failed call had taken by value.
    input: Option<Box<dyn Any + Send + Sync>>,
    /// The message already names a place in the tree.
    located: bool,
    left: CheckpointLeft,
}

/// What went wrong, for code that reacts to an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A spec names no device.
    InvalidDevice,
    /// The device has a valid name, but this machine or build lacks it.
    DeviceUnavailable,
    /// A device, or the limit set on it, has no room.
    OutOfMemory,
    /// The data is on another device than the call needs.
    WrongDevice,
    /// A lazy tensor was read.
    Unfilled,
    /// Keys, shapes, dtypes or values do not fit.
    Mismatch,
    /// A file is damaged, or in a format that cannot be read or written.
    Format,
    /// An input is past one of the library's or a device's limits.
    Limit,
    /// The operating system refused a read or a write.
    Io,
    /// A GPU driver reported a failure.
    Driver,
    /// The tree cannot be walked as asked: a path is taken twice, or a node is locked or read-only.
    InvalidTree,
    /// An argument or option makes no sense.
    InvalidInput,
    /// A progress callback asked to stop.
    Cancelled,
    /// An error from outside the library, wrapped by [`Error::other`].
    Other,
}

/// What a save that failed has left at its path. See [`Error::checkpoint_left`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[non_exhaustive]
pub enum CheckpointLeft {
    /// Whatever was there before, unchanged.
    Earlier,
    /// The new checkpoint, whole. It may not survive a power cut, or may lack the files beside it.
    New,
    /// No checkpoint. Only a save with [`atomic(false)`](crate::Save::atomic) can end so.
    Neither,
    /// One of the two, whole. A bucket did not answer the commit, and may yet act on it.
    Either,
}

impl Error {
    /// Makes an error of a given kind, for visitors and backends.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            kind,
            message: message.into(),
            cause: None,
            input: None,
            located: false,
            left: CheckpointLeft::Earlier,
        }))
    }

    /// Wraps any other error, or a message.
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        match error.into().downcast::<Self>() {
            Ok(ours) => *ours,
            Err(cause) => Self::caused(ErrorKind::Other, cause),
        }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What is at the path, if this is the error of a save or a conversion.
    pub fn checkpoint_left(&self) -> CheckpointLeft {
        self.0.left
    }

    /// Notes what a save has left, and says so in the message in place of what that said before.
    pub(crate) fn leaving(mut self, left: CheckpointLeft) -> Self {
        let words = |left| match left {
            CheckpointLeft::Earlier => "",
            CheckpointLeft::New => "the new checkpoint is in place, but its save did not finish: ",
            CheckpointLeft::Neither => "with `atomic(false)`, no checkpoint is left: ",
            CheckpointLeft::Either => "it is not known whether the store has the new checkpoint: ",
        };
        let cause = self.0.message.replacen(words(self.0.left), "", 1);
        (self.0.left, self.0.message) = (left, [words(left), &cause].concat());
        self
    }

    /// The error that this one wraps, if it is an `E`: an [`io::Error`], say.
    ///
    /// Its text is part of this error's message, so `source` does not report it again.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.0.cause.as_ref()?.downcast_ref()
    }

    /// Takes back the data that a conversion was given and refused, if it is a `T`.
    ///
    /// [`into_array`](crate::Tensor::into_array) and `Tensor::try_from(any)` leave an
    /// [`AnyTensor`](crate::AnyTensor) here, and [`from_cuda`](crate::Tensor::from_cuda) its
    /// `CudaSlice`. Its memory is held until it is taken, or the error is dropped.
    ///
    /// ```
    /// use paramtree::{AnyTensor, Tensor, ndarray::array};
    ///
    /// let any = AnyTensor::from(array![1_u8, 2]);
    /// let mut error = Tensor::<f32>::try_from(any).unwrap_err();
    /// let any: AnyTensor = error.take_input().expect("it is handed back");
    /// assert_eq!(any.to_bytes()?, [1, 2]);
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    pub fn take_input<T: Any>(&mut self) -> Option<T> {
        self.0.input.take_if(|input| input.is::<T>())?.downcast().ok().map(|input| *input)
    }

    /// Keeps a refused argument for [`take_input`](Self::take_input).
    pub(crate) fn returning(mut self, input: impl Any + Send + Sync) -> Self {
        self.0.input = Some(Box::new(input));
        self
    }

    pub(crate) fn caused(kind: ErrorKind, cause: Cause) -> Self {
        let mut error = Self::new(kind, cause.to_string());
        error.0.cause = Some(cause);
        error
    }

    /// Its kind, what it left and its message, for another process.
    #[cfg(feature = "mpi")]
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&(self.0.kind, self.0.left, &self.0.message)).unwrap_or_default()
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let unknown = |_| (ErrorKind::Other, CheckpointLeft::Earlier, "it has failed".to_owned());
        let (kind, left, message) = serde_json::from_slice(bytes).unwrap_or_else(unknown);
        let mut error = Self::new(kind, message);
        error.0.left = left;
        error
    }

    /// Makes this a cancellation, whatever it has been wrapped as.
    pub(crate) fn cancelled(mut self) -> Self {
        self.0.kind = ErrorKind::Cancelled;
        self
    }

    /// Puts a semicolon and `advice` after the message.
    pub(crate) fn advising(mut self, advice: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    /// Puts `context` and a colon before the message.
    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Names the place in the tree, unless the message has one or it is the root.
    pub(crate) fn at(mut self, path: &str) -> Self {
        if std::mem::replace(&mut self.0.located, true) || path.is_empty() {
            return self;
        }
        self.context(Quoted(path))
    }
}

/// Makes an [`Error`] from the name of a kind and a format string.
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with [`err!`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::err!($($error)+))
    };
}

pub(crate) use {bail, err};

/// Prints a key in backticks. Keys come from strangers' files, so control characters are escaped
/// and a very long key is cut.
pub(crate) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 200;
        let cut = self.0.char_indices().nth(LONGEST);
        let (shown, rest) = cut.map_or((self.0, ""), |(end, _)| (&self.0[..end], "…"));
        write!(f, "`{}{rest}`", escaped(shown))
    }
}

/// `text` with nothing that a terminal would act on.
pub(crate) fn escaped(text: &str) -> String {
    let escape = |c: char| c.escape_debug().skip(usize::from(matches!(c, '"' | '\'' | '\\')));
    text.chars().flat_map(escape).collect()
}

/// The first `most` of some names in backticks, and how many more there are.
pub(crate) fn first_few(mut names: impl Iterator<Item = impl AsRef<str>>, most: usize) -> String {
    let few: Vec<_> = names.by_ref().take(most).map(|it| Quoted(it.as_ref()).to_string()).collect();
    match names.count() {
        0 => few.join(", "),
        more => format!("{} and {more} more", few.join(", ")),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.cause.as_ref()?.source()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        // One of ours comes back unchanged from a trip through `Read` or `Write`.
        error.downcast::<Self>().unwrap_or_else(|error| Self::caused(ErrorKind::Io, error.into()))
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let kind = match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::Driver,
        };
        // Printing a `DriverError` calls the driver, which may be absent. Its code does not.
        let mut ours = Self::new(kind, format!("the CUDA driver reported {:?}", error.0));
        ours.0.cause = Some(error.into());
        ours
    }
}

impl From<ndarray::ShapeError> for Error {
    fn from(error: ndarray::ShapeError) -> Self {
        Self::caused(ErrorKind::Mismatch, error.into())
    }
}

impl From<std::convert::Infallible> for Error {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}
