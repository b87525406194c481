//! Casts between integers.

use super::{Kernel, array};
use crate::dtype::DType;

trait Integer {
    const MIN: i128;
    const MAX: i128;

    fn read(element: &[u8]) -> i128;
}

macro_rules! integers {
    ($($dtype:ident: $type:ty),+) => {
        $(impl Integer for $type {
            const MIN: i128 = <$type>::MIN as i128;
            const MAX: i128 = <$type>::MAX as i128;

            #[inline(always)]
            fn read(element: &[u8]) -> i128 {
                Self::from_le_bytes(array(element)).into()
            }
        })+

        /// The kernel for a pair of dtypes, if both are integers.
        pub(super) fn kernel(from: DType, to: DType) -> Option<Kernel> {
            match from {
                $(DType::$dtype => kernel_from::<$type>(to),)+
                _ => None,
            }
        }

        fn kernel_from<S: Integer>(to: DType) -> Option<Kernel> {
            match to {
                $(DType::$dtype => Some(convert::<S, $type>),)+
                _ => None,
            }
        }
    };
}

integers!(I64: i64, I32: i32, I16: i16, I8: i8, U64: u64, U32: u32, U16: u16, U8: u8);

fn convert<S: Integer, D: Integer>(src: &[u8], dst: &mut [u8]) -> bool {
    let mut fits = true;
    let outs = dst.chunks_exact_mut(size_of::<D>());
    for (element, out) in src.chunks_exact(size_of::<S>()).zip(outs) {
        let value = S::read(element);
        fits &= (D::MIN <= value) & (value <= D::MAX);
        out.copy_from_slice(&value.to_le_bytes()[..size_of::<D>()]);
    }
    fits
}
