//! Every set of instructions against a reference that shares no step with them: it lists a
//! format's values from their definition, and rounds by searching that list.

use super::float::{self, Portable};
use super::{Kernel, can_cast, cast};
use crate::DType::{self, *};
use crate::ErrorKind;

const NARROW: [DType; 4] = [F16, BF16, F8E4M3, F8E5M2];

fn floats() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_float())
}

fn kernels(from: DType, to: DType) -> impl Iterator<Item = (&'static str, Kernel)> {
    [
        ("portable", float::kernel::<Portable>(from, to)),
        #[cfg(target_arch = "x86_64")]
        ("AVX2", float::kernel::<super::x86::Avx2>(from, to)),
        #[cfg(target_arch = "x86_64")]
        ("AVX-512", float::kernel::<super::x86::Avx512>(from, to)),
    ]
    .into_iter()
    .map(|(name, kernel)| (name, kernel.unwrap()))
}

#[derive(Clone, Copy)]
enum Magnitude {
    Finite(f64),
    Infinite,
    /// The payload, at the top of the word.
    Nan(u64),
}

struct Format {
    dtype: DType,
    digits: u32,
    sign: u64,
    /// The first magnitude that is not finite.
    special: u64,
    /// For narrow formats, the points halfway between each finite magnitude and the next.
    ties: Vec<f64>,
}

impl Format {
    fn of(dtype: DType) -> Self {
        let (digits, special) = match dtype {
            F64 => (52, 0x7ff << 52),
            F32 => (23, 0x7f80_0000),
            F16 => (10, 0x7c00),
            BF16 => (7, 0x7f80),
            F8E4M3 => (3, 0x7f),
            _ => (2, 0x7c),
        };
        let sign = 1 << (8 * dtype.size() - 1);
        let mut format = Self { dtype, digits, sign, special, ties: Vec::new() };
        if dtype.size() <= 2 {
            let tie = |below| (format.value(below) + format.value(below + 1)) / 2.0;
            format.ties = (0..special).map(tie).collect();
        }
        format
    }

    fn value(&self, magnitude: u64) -> f64 {
        let bias = (self.sign >> self.digits) as i32 / 2 - 1;
        let (exponent, fraction) = (magnitude >> self.digits, magnitude % (1 << self.digits));
        let whole = fraction + (exponent.min(1) << self.digits);
        libm::ldexp(whole as f64, exponent.max(1) as i32 - bias - self.digits as i32)
    }

    fn decode(&self, magnitude: u64) -> Magnitude {
        match magnitude << (64 - self.digits) {
            _ if magnitude < self.special => Magnitude::Finite(self.value(magnitude)),
            0 => Magnitude::Infinite,
            payload => Magnitude::Nan(payload),
        }
    }

    fn encode(&self, magnitude: Magnitude) -> Option<u64> {
        let value = match magnitude {
            Magnitude::Finite(value) => value,
            Magnitude::Infinite => return (self.dtype != F8E4M3).then_some(self.special),
            Magnitude::Nan(payload) => {
                return Some(self.special | ((payload | (1 << 63)) >> (64 - self.digits)));
            }
        };
        let nearest = match self.dtype {
            F64 => value.to_bits(),
            F32 => (value as f32).to_bits().into(),
            _ => {
                let below = self.ties.partition_point(|&tie| tie < value);
                (below + usize::from(self.ties.get(below) == Some(&value) && below % 2 == 1)) as u64
            }
        };
        (nearest < self.special).then_some(nearest)
    }
}

fn bytes(dtype: DType, elements: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for element in elements {
        bytes.extend_from_slice(&element.to_le_bytes()[..dtype.size()]);
    }
    bytes
}

/// Checks each of `magnitudes`, with both signs.
fn check(from: DType, to: DType, magnitudes: impl IntoIterator<Item = u64>) {
    let (source, target) = (Format::of(from), Format::of(to));
    let (mut inputs, mut outputs, mut misfits) = (Vec::new(), Vec::new(), Vec::new());
    for input in magnitudes {
        match target.encode(source.decode(input)) {
            Some(output) => {
                inputs.extend([input, input | source.sign]);
                outputs.extend([output, output | target.sign]);
            }
            None => misfits.extend([input, input | source.sign]),
        }
    }
    let (src, expected) = (bytes(from, &inputs), bytes(to, &outputs));
    for (name, kernel) in kernels(from, to) {
        let mut dst = vec![0xaa; expected.len()];
        assert!(kernel(&src, &mut dst), "{name}: {from} to {to} refused a value that fits");
        if dst != expected {
            let at = dst.iter().zip(&expected).position(|(a, b)| a != b).unwrap() / to.size();
            panic!("{name}: {from} {:#x} to {to} is not {:#x}", inputs[at], outputs[at]);
        }

        // Only the hand-written loops need a whole vector around the value.
        let lanes = if from == F64 || to.size() == 1 { 1 } else { 16 };
        for (n, misfit) in misfits.iter().enumerate() {
            let mut src = [0; 64];
            src[n % lanes * from.size()..][..from.size()]
                .copy_from_slice(&misfit.to_le_bytes()[..from.size()]);
            let fits = kernel(&src[..lanes * from.size()], &mut [0; 64][..lanes * to.size()]);
            assert!(!fits, "{name}: {from} {misfit:#x} overflowed {to} unnoticed");
        }
    }
}

#[test]
fn every_narrow_value_converts_to_every_float() {
    for from in NARROW {
        for to in floats().filter(|&to| to != from) {
            check(from, to, 0..Format::of(from).sign);
        }
    }
}

/// Just beside a tie, an `f64` that went through the nearest `f32` would round the wrong way.
#[test]
fn values_at_and_beside_every_tie_round_once_to_even() {
    for to in NARROW {
        let ties = Format::of(to).ties;
        let beside = |bits: u64| bits - 1..=bits + 1;
        check(F32, to, ties.iter().flat_map(|&tie| beside((tie as f32).to_bits().into())));
        check(F64, to, ties.iter().flat_map(|&tie| beside(tie.to_bits())));
    }
    let ties = [f64::from(f32::from_bits(1)) / 2.0, 16_777_217.0, 16_777_219.0];
    let last = f64::from(f32::MAX) + libm::ldexp(1.0, 103);
    let ties = ties.into_iter().chain([last]).map(f64::to_bits);
    check(F64, F32, ties.flat_map(|bits| bits - 1..=bits + 1));
}

#[test]
fn wide_values_of_every_exponent_convert_with_subnormals_infinities_and_nans() {
    for from in [F32, F64] {
        let Format { digits, sign, .. } = Format::of(from);
        let one = 1_u64 << digits;
        let fractions = [0, 1, one / 4, one / 3, one / 2, one / 2 + 1, one - 1];
        for to in floats().filter(|&to| to != from) {
            let powers = (0..sign >> digits).map(|exponent| exponent << digits);
            check(from, to, powers.flat_map(|power| fractions.map(|fraction| power + fraction)));
        }
    }
}

#[test]
fn any_length_and_alignment_converts_and_an_overflow_is_seen_anywhere() {
    let values: Vec<u64> = (0..40).map(|n| (n as f32).to_bits().into()).collect();
    let expected: Vec<u64> = (0..40).map(|n| half::f16::from(n as u8).to_bits().into()).collect();
    for (name, kernel) in kernels(F32, F16) {
        for len in 0..values.len() {
            let mut src = [vec![0], bytes(F32, &values[..len])].concat();
            let mut dst = vec![0; 1 + 2 * len];
            assert!(kernel(&src[1..], &mut dst[1..]));
            assert_eq!(dst[1..], bytes(F16, &expected[..len]), "{name}");
            for at in 0..len {
                let kept = std::mem::replace(&mut src[4 * at + 4], 0x7e);
                assert!(!kernel(&src[1..], &mut dst[1..]), "{name}: {at} of {len}");
                src[4 * at + 4] = kept;
            }
        }
    }
}

#[test]
fn integers_convert_exactly_where_they_fit() {
    let range = |dtype: DType| {
        let count = 1_i128 << (8 * dtype.size());
        if dtype.to_string().starts_with('i') { -count / 2..count / 2 } else { 0..count }
    };
    let integers = || DType::ALL.iter().copied().filter(|dtype| dtype.is_integer());
    let ends = integers().flat_map(|dtype| [range(dtype).start, range(dtype).end]);
    let edges: Vec<_> = ends.flat_map(|end| end - 1..=end + 1).collect();
    for (from, to) in integers().flat_map(|from| integers().map(move |to| (from, to))) {
        for &value in edges.iter().filter(|value| range(from).contains(value)) {
            let elements = [1, value as u64, 2];
            let mut dst = vec![0; 3 * to.size()];
            let result = cast(from, &bytes(from, &elements), to, &mut dst);
            if range(to).contains(&value) {
                result.unwrap();
                assert_eq!(dst, bytes(to, &elements), "{from} {value} to {to}");
            } else {
                let message = format!("the {from} value {value} does not fit in {to}");
                assert_eq!(result.unwrap_err().to_string(), message);
            }
        }
    }
}

#[test]
fn an_overflow_names_the_first_value_that_does_not_fit() {
    for (from, elements, to, value) in [
        (F32, [1.0, -7e4, 8e4].map(|x: f32| x.to_bits().into()), F16, "-70000.0"),
        (F64, [1.0, 1e300, 0.0].map(f64::to_bits), F32, "1e300"),
        (BF16, [0, 0, 0x7f80], F8E4M3, "inf"),
    ] {
        let dst = &mut vec![0; 3 * to.size()];
        let error = cast(from, &bytes(from, &elements), to, dst).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_eq!(error.to_string(), format!("the {from} value {value} does not fit in {to}"));
    }
}

#[test]
fn one_dtype_keeps_every_bit_but_bools_become_0_or_1() {
    let signalling_nan = 0x7f80_0001_u32.to_le_bytes();
    let mut dst = [0; 4];
    cast(F32, &signalling_nan, F32, &mut dst).unwrap();
    assert_eq!(dst, signalling_nan);
    cast(Bool, &[0, 1, 2, 255], Bool, &mut dst).unwrap();
    assert_eq!(dst, [0, 1, 1, 1]);
}

#[test]
fn can_cast_tells_which_pairs_cast() {
    let mut count = 0;
    for &from in DType::ALL {
        for &to in DType::ALL {
            let [stored, wanted] = [from, to].map(|dtype| dtype.block().bytes_of(256));
            let result = cast(from, &vec![0; stored], to, &mut vec![0; wanted]);
            assert_eq!(result.is_ok(), can_cast(from, to), "{from} to {to}");
            count += usize::from(result.is_ok());
        }
    }
    assert_eq!(count, (6 + 29) * 6 + 8 * 8 + 1 + 2 + 29);
}
