//! Tensors whose values PyTorch computes from the stored ones.

use std::ops::Range;
use std::sync::Arc;

use crate::catalog::Formula;
use crate::catalog::read::Recipe;
use crate::dtype::{DType, bits_of};
use crate::error::Result;

/// The values of a view that has its negative or conjugate bit set, if its dtype has a sign.
pub(super) fn with_signs(
    stored: Recipe,
    negative: bool,
    conjugate: bool,
) -> Result<Option<Recipe>> {
    let (dtype, shape) = (stored.dtype(), stored.shape().to_vec());
    let formula: Arc<dyn Formula> = match dtype {
        DType::C64 | DType::C128 => {
            Arc::new(FlipSigns { size: dtype.size() / 2, flips: [negative, negative != conjugate] })
        }
        _ if dtype.is_float() => Arc::new(FlipSigns { size: dtype.size(), flips: [negative; 2] }),
        _ if !negative => return Ok(Some(stored)),
        _ if dtype.is_integer() => Arc::new(NegateIntegers { size: dtype.size() }),
        _ => return Ok(None),
    };
    Recipe::computed(dtype, &shape, vec![(stored, dtype)], formula).map(Some)
}

#[derive(Debug)]
struct FlipSigns {
    /// Bytes of one float.
    size: usize,
    /// For the even floats and the odd ones, which are a complex number's two parts.
    flips: [bool; 2],
}

impl Formula for FlipSigns {
    fn make(&self, _: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(inputs[0]);
        for (n, float) in out.chunks_exact_mut(self.size).enumerate() {
            float[self.size - 1] ^= u8::from(self.flips[n % 2]) << 7;
        }
        Ok(())
    }
}

#[derive(Debug)]
struct NegateIntegers {
    size: usize,
}

impl Formula for NegateIntegers {
    fn make(&self, _: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        for (to, from) in out.chunks_exact_mut(self.size).zip(inputs[0].chunks_exact(self.size)) {
            to.copy_from_slice(&bits_of(from).wrapping_neg().to_le_bytes()[..self.size]);
        }
        Ok(())
    }
}

/// What `dequantize()` gives for integers that have one scale and one zero point.
pub(super) fn per_tensor(integers: Recipe, scale: f64, zero_point: i64) -> Result<Recipe> {
    let (shape, formula) =
        (integers.shape().to_vec(), PerTensor { scale: scale as f32, zero_point });
    Recipe::computed(DType::F32, &shape, vec![(integers, DType::I32)], Arc::new(formula))
}

#[derive(Debug)]
struct PerTensor {
    scale: f32,
    zero_point: i64,
}

impl Formula for PerTensor {
    fn make(&self, _: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        for (to, &from) in out.as_chunks_mut().0.iter_mut().zip(inputs[0].as_chunks().0) {
            let steps = i64::from(i32::from_le_bytes(from)).wrapping_sub(self.zero_point);
            *to = (steps as f32 * self.scale).to_le_bytes();
        }
        Ok(())
    }
}

/// The same for a scale and a zero point at each index of `axis`, if there is one for each.
pub(super) fn per_channel(
    integers: Recipe,
    [scales, zero_points]: [Recipe; 2],
    axis: usize,
) -> Result<Option<Recipe>> {
    let shape = integers.shape().to_vec();
    let Some(&channels) = shape.get(axis) else { return Ok(None) };
    let zero_dtype = if zero_points.dtype().is_integer() { DType::I64 } else { DType::F32 };
    let fits = [scales.shape(), zero_points.shape()] == [[channels]; 2]
        && scales.dtype().is_float()
        && (zero_points.dtype().is_integer() || zero_points.dtype().is_float());
    if !fits {
        return Ok(None);
    }
    let run = shape[axis + 1..].iter().fold(1, |run: usize, &len| run.saturating_mul(len.max(1)));
    let formula = Arc::new(PerChannel { channels, run, zero_dtype });
    let inputs = vec![(integers, DType::I32), (scales, DType::F64), (zero_points, zero_dtype)];
    Recipe::computed(DType::F32, &shape, inputs, formula).map(Some)
}

#[derive(Debug)]
struct PerChannel {
    channels: usize,
    /// Elements in a row that are of one channel.
    run: usize,
    zero_dtype: DType,
}

impl PerChannel {
    /// The channels of the elements in `made`: all of them, if it passes from the last to the first.
    fn channels_of(&self, made: &Range<usize>) -> Range<usize> {
        let first = made.start / self.run;
        let (start, len) = (first % self.channels, made.end.div_ceil(self.run) - first);
        if start + len <= self.channels { start..start + len } else { 0..self.channels }
    }
}

impl Formula for PerChannel {
    fn needs(&self, input: usize, made: Range<usize>) -> Range<usize> {
        if input == 0 { made } else { self.channels_of(&made) }
    }

    fn make(&self, made: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        let first = self.channels_of(&made).start;
        let elements = out.as_chunks_mut().0.iter_mut().zip(inputs[0].as_chunks().0);
        for (index, (to, &from)) in made.zip(elements) {
            let channel = index / self.run % self.channels - first;
            let scale = f64::from_le_bytes(inputs[1].as_chunks().0[channel]);
            let zero_point = match self.zero_dtype {
                DType::I64 => i64::from_le_bytes(inputs[2].as_chunks().0[channel]) as f32,
                _ => f32::from_le_bytes(inputs[2].as_chunks().0[channel]),
            };
            // PyTorch subtracts in single precision, and multiplies in double.
            let steps = i32::from_le_bytes(from) as f32 - zero_point;
            *to = ((f64::from(steps) * scale) as f32).to_le_bytes();
        }
        Ok(())
    }
}
