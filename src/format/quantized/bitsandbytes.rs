//! bitsandbytes' NF4 and FP4: a code of four bits picks a level, which its block's largest
//! magnitude scales. Those magnitudes may be quantised in the same way, with codes of a byte.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{Finder, element_count, floats, reinterpreted};
use crate::catalog::Formula;
use crate::catalog::read::{Job, Recipe, read_all};
use crate::device::Device;
use crate::dtype::{DType, Shape, byte_len, vectorised};
use crate::engine::Observer;
use crate::error::{Result, bail, err};

/// A real one has under 200 bytes.
const STATE_BYTES: usize = 4096;

/// The JSON that a tensor of bytes beside each weight holds.
#[derive(Deserialize)]
struct State {
    shape: Shape,
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

pub(super) fn four_bit(finder: &mut Finder<'_>, config: &Value) -> Result<()> {
    if config["load_in_8bit"] == true {
        bail!(Format, "it has 8 bits");
    }
    for ending in [".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"] {
        for key in finder.stems(ending) {
            let recipe =
                read_state(finder, key, ending).and_then(|state| weight(finder, key, state));
            finder.add(key.into(), recipe)?;
        }
    }
    Ok(())
}

fn read_state(finder: &mut Finder<'_>, key: &str, ending: &str) -> Result<State> {
    let (recipe, dtype) = &finder.take(key, ending, DType::U8)?;
    if element_count(recipe) > STATE_BYTES {
        bail!(Limit, "its `quant_state` is longer than {STATE_BYTES} bytes");
    }
    let job = Job { key, recipe, dtype: *dtype, device: Device::CPU };
    let text = read_all(finder.catalog, &[job], &Observer::default())?[0].to_bytes()?;
    serde_json::from_slice(&text)
        .map_err(|error| err!(Format, "its `quant_state` is damaged: {error}"))
}

fn weight(finder: &mut Finder<'_>, key: &str, state: State) -> Result<Recipe> {
    let blocks = (byte_len(DType::U8, &state.shape)?).div_ceil(state.blocksize.max(1));
    let magnitudes = match state.nested_blocksize {
        None => finder.take(key, ".absmax", DType::F32)?,
        Some(block_len) => {
            let inputs = vec![
                finder.take(key, ".absmax", DType::U8)?,
                finder.take(key, ".nested_absmax", DType::F32)?,
                finder.take(key, ".nested_quant_map", DType::F32)?,
            ];
            let formula = Levels { per_byte: 1, block_len, offset: state.nested_offset };
            (formula.recipe(&[blocks], inputs)?, DType::F32)
        }
    };
    // The codes may pose as floats, for the sake of tools that shard only those.
    let stored = finder.optional(key, "").ok_or_else(|| err!(Format, "its codes are missing"))?;
    let codes =
        reinterpreted(stored, DType::U8, [byte_len(stored.dtype(), stored.shape())?][..].into())?;
    let inputs = vec![(codes, DType::U8), magnitudes, finder.take(key, ".quant_map", DType::F32)?];
    Levels { per_byte: 2, block_len: state.blocksize, offset: None }.recipe(&state.shape, inputs)
}

/// Takes the codes, the magnitude of each block, and the levels.
#[derive(Debug)]
struct Levels {
    /// Of two codes in a byte, the first is in the high bits.
    per_byte: usize,
    block_len: usize,
    /// Is added to each value.
    offset: Option<f32>,
}

impl Levels {
    fn recipe(self, shape: &[usize], inputs: Vec<(Recipe, DType)>) -> Result<Recipe> {
        let (len, counts) =
            (byte_len(DType::U8, shape)?, [0, 1, 2].map(|n| element_count(&inputs[n].0)));
        if !(1..=1 << 20).contains(&self.block_len)
            || !self.block_len.is_multiple_of(self.per_byte)
            || counts[0] < len.div_ceil(self.per_byte)
            || counts[1..] != [len.div_ceil(self.block_len), 1 << (8 / self.per_byte)]
        {
            let ([codes, magnitudes, levels], block) = (counts, self.block_len);
            bail!(
                Format,
                "{codes} bytes, {magnitudes} blocks of {block} and {levels} levels do not make shape {shape:?}"
            );
        }
        Recipe::computed(DType::F32, shape, inputs, Arc::new(self))
    }
}

impl Formula for Levels {
    fn unit(&self) -> usize {
        self.block_len
    }

    fn needs(&self, input: usize, made: Range<usize>) -> Range<usize> {
        let step = match input {
            0 => self.per_byte,
            1 => self.block_len,
            _ => return 0..usize::MAX,
        };
        made.start / step..made.end.div_ceil(step)
    }

    fn make(&self, _: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        let (codes, levels) = (inputs[0].chunks(self.block_len / self.per_byte), floats(inputs[2]));
        let blocks = out.as_chunks_mut().0.chunks_mut(self.block_len).zip(codes);
        vectorised(
            #[inline(always)]
            || {
                for ((out, codes), &magnitude) in blocks.zip(floats(inputs[1])) {
                    let value = |&level: &[u8; 4]| {
                        let scaled = f32::from_le_bytes(level) * f32::from_le_bytes(magnitude);
                        self.offset.map_or(scaled, |offset| scaled + offset).to_le_bytes()
                    };
                    let Ok(levels) = <&[_; 16]>::try_from(levels) else {
                        out.iter_mut()
                            .zip(codes)
                            .for_each(|(out, &code)| *out = value(&levels[usize::from(code)]));
                        continue;
                    };
                    let (values, (pairs, odd)) =
                        (levels.each_ref().map(value), out.as_chunks_mut::<2>());
                    let pair =
                        |byte: u8| [byte >> 4, byte & 15].map(|code| values[usize::from(code)]);
                    odd.iter_mut().for_each(|out| *out = pair(codes[pairs.len()])[0]);
                    pairs.iter_mut().zip(codes).for_each(|(out, &byte)| *out = pair(byte));
                }
            },
        );
        Ok(())
    }
}
