//! Integers packed into words, with a scale and a zero for each group of inputs: GPTQ and AWQ.
//!
//! Both store the transpose of the weight, so each row of it needs a part of every stored row.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::{Finder, floats};
use crate::catalog::Formula;
use crate::catalog::read::Recipe;
use crate::dtype::{DType, vectorised};
use crate::error::{Quoted, Result, bail};

/// The rows that are made together. Their codes for one input fill a cache line of GPTQ's.
const ROWS: usize = 16;

/// Where in a word each of AWQ's 8 codes is.
const AWQ_SHIFTS: [u32; 8] = [0, 16, 4, 20, 8, 24, 12, 28];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Packing {
    /// A word holds the codes of neighbouring inputs.
    Gptq(Zeros),
    /// A word holds those of 8 neighbouring outputs, the even ones first.
    Awq,
}

/// How a word of GPTQ's zeros is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Zeros {
    AsTheyAre,
    /// Each is 1 less.
    Lowered,
    /// So was the whole word, where a zero of 0 borrows from the next. GPTQModel does that.
    LoweredTogether,
}

pub(super) fn gptq(finder: &mut Finder<'_>, config: &Value) -> Result<()> {
    let format = config["checkpoint_format"].as_str().or(config["format"].as_str());
    let zeros = match format.unwrap_or("gptq") {
        _ if config["is_marlin_format"] == true => bail!(Format, "its format is `marlin`"),
        "gptq" if config["meta"]["quantizer"].to_string().contains("gptqmodel") => {
            Zeros::LoweredTogether
        }
        "gptq" => Zeros::Lowered,
        "gptq_v2" => Zeros::AsTheyAre,
        other => bail!(Format, "its format is {}", Quoted(other)),
    };
    find(finder, config, Packing::Gptq(zeros), &[2, 4, 8])
}

pub(super) fn awq(finder: &mut Finder<'_>, config: &Value) -> Result<()> {
    match config["version"].as_str().or(config["format"].as_str()) {
        Some(other) if !other.eq_ignore_ascii_case("gemm") => {
            bail!(Format, "its format is {}", Quoted(other))
        }
        _ => find(finder, config, Packing::Awq, &[4]),
    }
}

fn find(finder: &mut Finder<'_>, config: &Value, packing: Packing, widths: &[usize]) -> Result<()> {
    let Some(&bits) = widths.iter().find(|&&bits| config["bits"] == bits) else {
        bail!(Format, "it has {} bits", config["bits"]);
    };
    // -1 means one group.
    let group =
        config["group_size"].as_u64().and_then(|it| it.try_into().ok()).filter(|&it| it > 0);
    for stem in finder.stems(".qweight") {
        let mut inputs = vec![
            finder.take(stem, ".qweight", DType::I32)?,
            finder.take(stem, ".qzeros", DType::I32)?,
            finder.take(stem, ".scales", DType::F32)?,
        ];
        if finder.optional(stem, ".g_idx").is_some() {
            inputs.push(finder.take(stem, ".g_idx", DType::I32)?);
        }
        let recipe = Grouped::recipe(packing, bits, group.unwrap_or(usize::MAX), inputs);
        finder.add(format!("{stem}.weight"), recipe)?;
    }
    Ok(())
}

/// Takes the codes, the zeros, the scales, and each input's group if those are not in order.
#[derive(Debug)]
struct Grouped {
    packing: Packing,
    bits: usize,
    group_len: usize,
    inputs: usize,
    outputs: usize,
}

impl Grouped {
    fn recipe(
        packing: Packing,
        bits: usize,
        group_len: usize,
        stored: Vec<(Recipe, DType)>,
    ) -> Result<Recipe> {
        let (shapes, per_word) = (Vec::from_iter(stored.iter().map(|it| it.0.shape())), 32 / bits);
        let sizes = match (packing, &shapes[..3]) {
            (Packing::Gptq(_), &[&[words, outputs], ..]) => {
                Some((words.saturating_mul(per_word), outputs))
            }
            (Packing::Awq, &[&[inputs, words], ..]) => {
                Some((inputs, words.saturating_mul(per_word)))
            }
            _ => None,
        };
        let fits = |&(inputs, outputs): &(usize, usize)| {
            let groups = inputs.div_ceil(group_len);
            outputs.is_multiple_of(per_word)
                && shapes[1] == [groups, outputs / per_word]
                && shapes[2] == [groups, outputs]
                && shapes.get(3).is_none_or(|order| *order == [inputs])
        };
        let Some((inputs, outputs)) = sizes.filter(fits) else {
            bail!(Format, "the shapes {shapes:?} do not fit the config's bits and group size");
        };
        let formula = Self { packing, bits, group_len, inputs, outputs };
        Recipe::computed(DType::F32, &[outputs, inputs], stored, Arc::new(formula))
    }

    /// The zero of one output in a group, with other bits above its own.
    #[inline(always)]
    fn zero(&self, words: &[[u8; 4]], group: usize, output: usize) -> u32 {
        let (per_word, at) = (32 / self.bits, group * self.outputs + output);
        let (word, shift) = (u32::from_le_bytes(words[at / per_word]), at % per_word * self.bits);
        match self.packing {
            Packing::Awq => word >> AWQ_SHIFTS[at % 8],
            Packing::Gptq(Zeros::AsTheyAre) => word >> shift,
            Packing::Gptq(Zeros::Lowered) => (word >> shift).wrapping_add(1),
            Packing::Gptq(Zeros::LoweredTogether) => {
                word.wrapping_add(u32::MAX / ((1 << self.bits) - 1)) >> shift
            }
        }
    }

    /// The codes of one input, for the outputs from `first` on. Each has other bits above its own.
    #[inline(always)]
    fn codes(&self, words: &[[u8; 4]], input: usize, first: usize, codes: &mut [u32]) {
        if self.packing == Packing::Awq {
            let words = &words[(input * self.outputs + first) / 8..];
            for (eight, &word) in codes.as_chunks_mut::<8>().0.iter_mut().zip(words) {
                *eight = AWQ_SHIFTS.map(|shift| u32::from_le_bytes(word) >> shift);
            }
        } else {
            let (row, shift) = (input * self.bits / 32, input * self.bits % 32);
            for (code, &word) in codes.iter_mut().zip(&words[row * self.outputs + first..]) {
                *code = u32::from_le_bytes(word) >> shift;
            }
        }
    }

    /// Makes up to [`ROWS`] rows, from `first` on, given the group of each input.
    #[inline(always)]
    fn make_rows(&self, first: usize, stored: &[&[u8]], groups: &[usize], out: &mut [[u8; 4]]) {
        let [words, zeros, scales] = [0, 1, 2].map(|n| floats(stored[n]));
        let (rows, mask) = (out.len() / self.inputs, (1 << self.bits) - 1);
        let mut levels = vec![([0; ROWS], [0.0; ROWS]); scales.len() / self.outputs];
        for (group, (zero, scale)) in levels.iter_mut().enumerate() {
            for row in 0..rows {
                zero[row] = self.zero(zeros, group, first + row) & mask;
                scale[row] = f32::from_le_bytes(scales[group * self.outputs + first + row]);
            }
        }
        // A square is made column by column, and then written row by row.
        let (mut codes, mut square) = ([0; ROWS], [[0.0; ROWS]; ROWS]);
        for (start, groups) in (0..).step_by(ROWS).zip(groups.chunks(ROWS)) {
            for ((input, &group), column) in (start..).zip(groups).zip(&mut square) {
                self.codes(words, input, first, &mut codes[..rows]);
                let (zero, scale) = &levels[group];
                for row in 0..ROWS {
                    column[row] =
                        scale[row] * ((codes[row] & mask) as i32 - zero[row] as i32) as f32;
                }
            }
            for (row, out) in out.chunks_exact_mut(self.inputs).enumerate() {
                let out = out[start..][..groups.len()].iter_mut();
                out.zip(&square).for_each(|(out, column)| *out = column[row].to_le_bytes());
            }
        }
    }
}

impl Formula for Grouped {
    fn unit(&self) -> usize {
        self.inputs.saturating_mul(ROWS)
    }

    fn needs(&self, _: usize, _: Range<usize>) -> Range<usize> {
        0..usize::MAX
    }

    fn holds_inputs(&self) -> bool {
        true
    }

    fn make(&self, made: Range<usize>, stored: &[&[u8]], out: &mut [u8]) -> Result<()> {
        let groups: Vec<_> = match stored.get(3) {
            Some(order) => {
                floats(order).iter().map(|&it| u32::from_le_bytes(it) as usize).collect()
            }
            None => (0..self.inputs).map(|input| input / self.group_len).collect(),
        };
        let count = self.inputs.div_ceil(self.group_len);
        if let Some(&group) = groups.iter().find(|&&group| group >= count) {
            bail!(Format, "its `g_idx` has {}, and there are {count} groups", group as i32);
        }
        let firsts = (made.start / self.inputs..).step_by(ROWS);
        for (first, rows) in firsts.zip(out.as_chunks_mut().0.chunks_mut(self.unit())) {
            vectorised(
                #[inline(always)]
                || self.make_rows(first, stored, &groups, rows),
            );
        }
        Ok(())
    }
}
