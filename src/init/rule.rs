//! The initialisers.

use super::Fan;
use super::sampler::Distribution;
use crate::error::{Result, bail};

/// How to choose a leaf's first values.
///
/// Values are drawn as `f64` and rounded once to the leaf's dtype, and never across a bound.
/// Integer and `bool` leaves take only a [`constant`](Self::constant). Numbers that make no sense,
/// such as a negative deviation, are an error when the initialiser is used.
///
/// ```
/// use paramtree::Tensor;
/// use paramtree::init::Init;
/// use paramtree::ndarray::Ix2;
///
/// let noise: Tensor<f32, Ix2> = Init::uniform(-1.0, 1.0).tensor("noise", (2, 3))?;
/// assert!(noise.view()?.iter().all(|x| (-1.0..1.0).contains(x)));
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Init(Rule);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Fixed(Distribution),
    /// Centred on zero, with a deviation of `gain / √fan`. With no `fan`, it is the mean of both.
    Scaled {
        gain: f64,
        fan: Option<Fan>,
        uniform: bool,
    },
}

impl Init {
    /// Every element is `value`. For integers and `bool` it must fit exactly.
    pub const fn constant(value: f64) -> Self {
        Self(Rule::Fixed(Distribution::Constant { value }))
    }

    /// Uniform from `low` up to but not including `high`.
    pub const fn uniform(low: f64, high: f64) -> Self {
        Self(Rule::Fixed(Distribution::Uniform { low, high }))
    }

    /// Normal, with standard deviation `std`.
    pub const fn normal(mean: f64, std: f64) -> Self {
        Self(Rule::Fixed(Distribution::Normal { mean, std }))
    }

    /// The part of [`normal`](Self::normal) from `low` to `high`.
    ///
    /// As in PyTorch, the bounds are values, not multiples of `std`. Either may be infinite.
    pub const fn truncated_normal(mean: f64, std: f64, low: f64, high: f64) -> Self {
        Self(Rule::Fixed(Distribution::TruncatedNormal { mean, std, low, high }))
    }

    /// Xavier (Glorot): uniform within `±gain · √(6 / (fan in + fan out))`.
    pub const fn xavier_uniform(gain: f64) -> Self {
        Self(Rule::Scaled { gain, fan: None, uniform: true })
    }

    /// Xavier (Glorot): normal with a deviation of `gain · √(2 / (fan in + fan out))`.
    pub const fn xavier_normal(gain: f64) -> Self {
        Self(Rule::Scaled { gain, fan: None, uniform: false })
    }

    /// He (Kaiming): uniform within `±gain · √(3 / fan)`.
    ///
    /// [`Nonlinearity::gain`](super::Nonlinearity::gain) gives the usual gains.
    pub const fn he_uniform(gain: f64, fan: Fan) -> Self {
        Self(Rule::Scaled { gain, fan: Some(fan), uniform: true })
    }

    /// He (Kaiming): normal with a deviation of `gain / √fan`.
    pub const fn he_normal(gain: f64, fan: Fan) -> Self {
        Self(Rule::Scaled { gain, fan: Some(fan), uniform: false })
    }

    pub(super) fn is_random(self) -> bool {
        !matches!(self.0, Rule::Fixed(Distribution::Constant { .. }))
    }

    /// What this means for a leaf of `shape`.
    pub(super) fn distribution(self, shape: &[usize]) -> Result<Distribution> {
        let (gain, fan, uniform) = match self.0 {
            Rule::Fixed(distribution) => return Ok(distribution),
            Rule::Scaled { gain, fan, uniform } => (gain, fan, uniform),
        };
        if !(gain.is_finite() && gain >= 0.0) {
            bail!(InvalidInput, "a gain must be finite and not negative, but it is {gain:?}");
        }
        let fan = match fan {
            Some(fan) => fan.of(shape)? as f64,
            None => f64::midpoint(Fan::In.of(shape)? as f64, Fan::Out.of(shape)? as f64),
        };
        // A fan is 0 only where there are no elements to draw.
        let std = gain / libm::sqrt(if fan == 0.0 { 1.0 } else { fan });
        let bound = libm::sqrt(3.0) * std;
        Ok(match uniform {
            true => Distribution::Uniform { low: -bound, high: bound },
            false => Distribution::Normal { mean: 0.0, std },
        })
    }
}
