//! The driver's result codes.

use std::ffi::CStr;

pub type Outcome<T = ()> = Result<T, Status>;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(i32)]
        pub enum Status {
            $($variant = $code,)*
        }

        pub fn name_of(code: i32) -> Option<&'static CStr> {
            match code {
                $($code => Some($name),)*
                _ => None,
            }
        }
    };
}

statuses! {
    Success = 0, c"CUDA_SUCCESS";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT";
    PeerAccessUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE";
    NotReady = 600, c"CUDA_ERROR_NOT_READY";
    PeerAccessAlreadyEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED";
    PeerAccessNotEnabled = 705, c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN";
}

/// Refuses an argument.
pub fn require(valid: bool) -> Outcome {
    if valid { Ok(()) } else { Err(Status::InvalidValue) }
}
