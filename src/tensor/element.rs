//! Element types at compile time, and the one place where bytes become elements.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::slice;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ndarray::ArrayD;

use super::AnyTensor;
use crate::dtype::{DType, normalise_bools};
use crate::error::Result;
use crate::memory::{NoPadding, zeroed_vec};

/// A Rust type that tensors can hold: one for each [`DType`] that is neither complex nor quantised.
/// This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "a tensor cannot hold `{Self}`",
    note = "use f64, f32, f16, bf16, F8E4M3, F8E5M2, an integer of 8 to 64 bits, or bool"
)]
pub trait Element: NoPadding + DeviceRepr + ValidAsZeroBits + Default + Debug + PartialEq {
    /// This type as a run-time value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        // SAFETY: it is a primitive, or a transparent wrapper around one.
        unsafe impl NoPadding for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    f64 => F64, f32 => F32, f16 => F16, bf16 => BF16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2,
    i64 => I64, i32 => I32, i16 => I16, i8 => I8, u64 => U64, u32 => U32, u16 => U16, u8 => U8,
    bool => Bool
}

/// Lets `write` fill `elements` as bytes, and leaves them valid whatever it does.
pub(super) fn write_bytes<T: Element, R>(
    elements: &mut [T],
    write: impl FnOnce(&mut [u8]) -> R,
) -> R {
    struct Mend<'a>(&'a mut [u8], DType);

    impl Drop for Mend<'_> {
        fn drop(&mut self) {
            if self.1 == DType::Bool {
                normalise_bools(self.0);
            }
        }
    }

    let (start, len) = (elements.as_mut_ptr().cast(), size_of_val(elements));
    // SAFETY: any bits are a valid element except a `bool`'s, which `Mend` sees to.
    let bytes = Mend(unsafe { slice::from_raw_parts_mut(start, len) }, T::DTYPE);
    write(bytes.0)
}

/// An array with a copy of `bytes`, which are as many as `shape` takes.
pub(crate) fn array_from_bytes<T: Element>(shape: &[usize], bytes: &[u8]) -> Result<ArrayD<T>> {
    let mut elements = zeroed_vec::<T>(bytes.len() / size_of::<T>())?;
    write_bytes(&mut elements, |out| out.copy_from_slice(bytes));
    Ok(ArrayD::from_shape_vec(shape, elements)?)
}

/// Writes the elements of an array in C order.
pub(crate) fn array_to_bytes<T: Element>(array: ArrayD<T>, out: &mut [u8]) {
    let mut array =
        if array.is_standard_layout() { array } else { array.as_standard_layout().into_owned() };
    write_bytes(array.as_slice_mut().expect("it is in C order"), |bytes| {
        out.copy_from_slice(bytes)
    });
}

impl AnyTensor {
    pub(super) fn elements<T: Element>(&self) -> Result<&[T]> {
        self.expect_dtype(T::DTYPE)?;
        let bytes = self.host_bytes()?;
        let start = bytes.as_ptr().cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: the bytes are aligned and of this dtype. `from_buffer` made `bool`s valid.
        Ok(unsafe { slice::from_raw_parts(start, bytes.len() / size_of::<T>()) })
    }

    pub(super) fn elements_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect_dtype(T::DTYPE)?;
        let bytes = self.host_bytes_mut()?;
        let start = bytes.as_mut_ptr().cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: as in `elements`, and any `T` that is written leaves valid bytes.
        Ok(unsafe { slice::from_raw_parts_mut(start, bytes.len() / size_of::<T>()) })
    }
}
