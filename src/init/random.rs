//! Random numbers that are a pure function of seed, call, path and position, so that any thread
//! can compute any part of a tensor.
//!
//! Only IEEE arithmetic and `libm` are used. The system's `log` differs between platforms.

/// The numbers of one leaf.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    key: u64,
    path: u64,
}

impl Stream {
    pub(super) fn new(key: u64, path: &str) -> Self {
        // FNV-1a. The hashers of `std` may change between releases.
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self { key, path: path.bytes().fold(0xcbf2_9ce4_8422_2325, step) }
    }

    /// Writes the numbers from position `2 * first` on. They are uniform, and never 0 or 1.
    pub(super) fn fill(self, first: u64, pairs: &mut [[f64; 2]]) {
        const STEPS: f64 = (1_u64 << 52) as f64;
        for (index, pair) in (first..).zip(pairs) {
            let words = philox(self.key, [index, self.path]);
            *pair = words.map(|word| ((word >> 12) as f64 + 0.5) / STEPS);
        }
    }
}

/// The key of the call that has `earlier` calls between it and the seeding.
///
/// It is a hash and no sum, or the second call of seed 1 would repeat the first of seed 2.
pub(super) fn key_of_call(seed: u64, earlier: u64) -> u64 {
    // No tensor is long enough for its positions to reach this counter.
    if earlier == 0 { seed } else { philox(seed, [u64::MAX, earlier])[0] }
}

/// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
fn philox(key: u64, counter: [u64; 2]) -> [u64; 2] {
    let halves = |word: u64| [word as u32, (word >> 32) as u32];
    let (mut key, [[mut a, mut b], [mut c, mut d]]) = (halves(key), counter.map(halves));
    for _ in 0..10 {
        let [low_a, high_a] = halves(u64::from(a) * 0xd251_1f53);
        let [low_c, high_c] = halves(u64::from(c) * 0xcd9e_8d57);
        (a, b, c, d) = (high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a);
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    [(a, b), (c, d)].map(|(low, high)| u64::from(low) | (u64::from(high) << 32))
}

/// The probability that a standard normal value is below `z`.
pub(super) fn normal_cdf(z: f64) -> f64 {
    libm::erfc(-z / std::f64::consts::SQRT_2) / 2.0
}

/// The inverse of [`normal_cdf`] to 16 digits, by Wichura's algorithm AS 241.
pub(super) fn normal_quantile(p: f64) -> f64 {
    let q = p - 0.5;
    if q.abs() <= 0.425 {
        return q * ratio(&CENTRE, 0.180625 - q * q);
    }
    let r = libm::sqrt(-libm::log(p.min(1.0 - p)));
    let z = if r <= 5.0 { ratio(&TAIL, r - 1.6) } else { ratio(&FAR_TAIL, r - 5.0) };
    z.copysign(q)
}

/// The coefficients of a numerator and a denominator, highest power first.
type Rational = [[f64; 2]; 8];

fn ratio(terms: &Rational, x: f64) -> f64 {
    let [above, below] =
        terms.iter().fold([0.0; 2], |[above, below], [a, b]| [above * x + a, below * x + b]);
    above / below
}

const CENTRE: Rational = [
    [2509.0809287301227, 5226.495278852854],
    [33430.57558358813, 28729.085735721943],
    [67265.7709270087, 39307.89580009271],
    [45921.95393154987, 21213.794301586597],
    [13731.69376550946, 5394.196021424751],
    [1971.5909503065513, 687.1870074920579],
    [133.14166789178438, 42.31333070160091],
    [3.3871328727963665, 1.0],
];

const TAIL: Rational = [
    [0.0007745450142783414, 1.0507500716444169e-9],
    [0.022723844989269184, 0.0005475938084995345],
    [0.2417807251774506, 0.015198666563616457],
    [1.2704582524523684, 0.14810397642748008],
    [3.6478483247632045, 0.6897673349851],
    [5.769497221460691, 1.6763848301838038],
    [4.630337846156546, 2.053191626637759],
    [1.4234371107496835, 1.0],
];

const FAR_TAIL: Rational = [
    [2.0103343992922881e-7, 2.0442631033899397e-15],
    [2.7115555687434876e-5, 1.421511758316446e-7],
    [0.0012426609473880784, 1.8463183175100548e-5],
    [0.026532189526576124, 0.0007868691311456133],
    [0.29656057182850487, 0.014875361290850615],
    [1.7848265399172913, 0.1369298809227358],
    [5.463784911164114, 0.599832206555888],
    [6.657904643501103, 1.0],
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox(0, [0, 0]), [0xe169_c58d_6627_e8d5, 0x9b00_dbd8_bc57_ac4c]);
        assert_eq!(philox(!0, [!0, !0]), [0x41c8_3b0e_408f_276d, 0x6d54_51fd_a20b_c7c6]);
    }

    #[test]
    fn the_quantile_inverts_the_cdf_from_the_far_tail_to_the_centre() {
        for z in (-3700..200).map(|n| f64::from(n) / 100.0) {
            let back = normal_quantile(normal_cdf(z));
            assert!((back - z).abs() <= 4e-15 * z.abs().max(1.0), "{z} came back as {back}");
        }
    }
}
