//! The values that each initialiser gives.

use std::f64::consts::PI;

use paramtree::float8::F8E4M3;
use paramtree::half::{bf16, f16};
use paramtree::init::{Fan, Init, Nonlinearity};
use paramtree::ndarray::{Array1, Ix1, Ix2, s};
use paramtree::{Element, ErrorKind, Result, manual_seed_all};

use crate::{Outcome, seeded};

const COUNT: usize = 100_000;

fn draw<T: Element>(init: Init) -> Result<Array1<T>> {
    init.tensor("x", COUNT)?.into_array()
}

/// Checks that the mean of `samples` is within five standard errors of `expected`.
#[track_caller]
fn assert_mean(samples: Array1<f64>, expected: f64) {
    let (mean, error) = (samples.mean().unwrap(), samples.std(1.0) / (samples.len() as f64).sqrt());
    assert!((mean - expected).abs() < 5.0 * error, "{mean} ± {error}, not {expected}");
}

#[track_caller]
fn assert_moments(values: &Array1<f64>, mean: f64, std: f64, kurtosis: f64) {
    for (power, moment) in (1..).zip([0.0, 1.0, 0.0, kurtosis]) {
        assert_mean(values.mapv(|x| ((x - mean) / std).powi(power)), moment);
    }
}

fn range(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    values.into_iter().fold((f64::MAX, f64::MIN), |(low, high), x| (low.min(x), high.max(x)))
}

#[test]
fn uniform_and_normal_have_their_first_four_moments() -> Outcome {
    let _turn = seeded(1);
    assert_moments(&draw(Init::uniform(-1.0, 5.0))?, 2.0, 3_f64.sqrt(), 1.8);
    assert_moments(&draw(Init::normal(3.0, 0.5))?, 3.0, 0.5, 3.0);
    Ok(())
}

#[test]
fn truncated_normal_has_its_mean_and_variance_in_the_centre_and_in_both_far_tails() -> Outcome {
    let _turn = seeded(2);
    let (mean, std) = (1.0, 0.02);
    for (a, b) in [(-2.0, 2.0), (-0.5, 3.0), (0.1, 0.2), (20.0, 21.0), (-21.0, -20.0)] {
        let (low, high) = (mean + a * std, mean + b * std);
        let values = draw::<f64>(Init::truncated_normal(mean, std, low, high))?;
        assert!(values.iter().all(|x| (low..=high).contains(x)));

        let z = Array1::linspace(a, b, 50_001);
        let density = z.mapv(|z: f64| (-z * z / 2.0).exp());
        for power in [1, 2] {
            let moment = (z.powi(power) * &density).sum() / density.sum();
            assert_mean(values.mapv(|x| ((x - mean) / std).powi(power)), moment);
        }
    }
    let half_normal = draw(Init::truncated_normal(0.0, 1.0, 0.0, f64::INFINITY))?;
    assert_mean(half_normal, (2.0 / PI).sqrt());
    Ok(())
}

#[test]
fn neighbours_paths_and_seeds_are_uncorrelated() -> Outcome {
    let _turn = seeded(3);
    let at = |path| Init::normal(0.0, 1.0).tensor::<f64, _>(path, COUNT)?.into_array();
    let first = at("h.0.weight")?;
    for lag in [1, 2, 512] {
        assert_mean(&first.slice(s![lag..]) * &first.slice(s![..-lag]), 0.0);
    }
    assert_mean(&first * at("h.1.weight")?, 0.0);
    paramtree::manual_seed_all(4);
    assert_mean(&first * at("h.0.weight")?, 0.0);
    Ok(())
}

#[test]
fn rounding_to_a_narrow_dtype_never_crosses_a_bound() -> Outcome {
    let _turn = seeded(5);
    let unit = draw::<bf16>(Init::uniform(0.0, 1.0))?;
    assert_eq!(range(unit.mapv(f64::from)).1, 1.0 - 1.0 / 256.0);
    let negative = draw::<F8E4M3>(Init::uniform(-0.31, 0.0))?;
    assert_eq!(range(negative.mapv(|x| x.to_f64())), (-0.28125, -1.0 / 512.0));
    let truncated = draw::<F8E4M3>(Init::truncated_normal(0.0, 1.0, 1.01, 1.99))?;
    assert_eq!(range(truncated.mapv(|x| x.to_f64())), (1.125, 1.875));
    Ok(())
}

#[test]
fn every_float_dtype_gets_the_same_values_rounded() -> Outcome {
    let _turn = seeded(6);
    let wide = draw::<f64>(Init::normal(0.0, 1.0))?;
    manual_seed_all(6);
    assert_eq!(draw::<f32>(Init::normal(0.0, 1.0))?, wide.mapv(|x| x as f32));
    manual_seed_all(6);
    assert_eq!(draw::<F8E4M3>(Init::normal(0.0, 1.0))?, wide.mapv(F8E4M3::from_f64));
    Ok(())
}

#[test]
fn xavier_and_he_scale_by_the_fans_of_a_convolution() -> Outcome {
    let _turn = seeded(7);
    let (shape, fan_in, fan_out) = ((128, 32, 5, 5), 800.0_f64, 3200.0_f64);
    let xavier = 1.5 * (2.0 / (fan_in + fan_out)).sqrt();
    for (uniform, normal, std) in [
        (Init::xavier_uniform(1.5), Init::xavier_normal(1.5), xavier),
        (Init::he_uniform(1.5, Fan::In), Init::he_normal(1.5, Fan::In), 1.5 / fan_in.sqrt()),
        (Init::he_uniform(1.5, Fan::Out), Init::he_normal(1.5, Fan::Out), 1.5 / fan_out.sqrt()),
    ] {
        let values = |init: Init| init.tensor::<f64, _>("weight", shape)?.into_array();
        assert_moments(&values(normal)?.into_flat(), 0.0, std, 3.0);
        let uniform = values(uniform)?.into_flat();
        assert_moments(&uniform, 0.0, std, 1.8);
        let reach = range(uniform.abs()).1 / (3_f64.sqrt() * std);
        assert!(0.999 < reach && reach <= 1.0, "{reach}");
    }
    Ok(())
}

#[test]
fn fans_and_gains_are_pytorchs() -> Outcome {
    for (shape, fans) in
        [(&[10, 4][..], [4, 10]), (&[8, 3, 5], [15, 40]), (&[2, 3, 4, 5, 6], [360, 240])]
    {
        assert_eq!([Fan::In.of(shape)?, Fan::Out.of(shape)?], fans);
    }
    assert_eq!(Fan::In.of(&[10]).unwrap_err().kind(), ErrorKind::Mismatch);

    for (nonlinearity, gain) in [
        (Nonlinearity::Linear, 1.0),
        (Nonlinearity::Sigmoid, 1.0),
        (Nonlinearity::Tanh, 1.6666666666666667),
        (Nonlinearity::Relu, 2_f64.sqrt()),
        (Nonlinearity::LeakyRelu(0.01), 1.4141428569978354),
        (Nonlinearity::LeakyRelu(0.2), 1.3867504905630728),
        (Nonlinearity::Selu, 0.75),
    ] {
        assert_eq!(nonlinearity.gain(), gain, "{nonlinearity:?}");
    }
    Ok(())
}

#[test]
fn constants_fill_every_kind_of_dtype_where_they_fit() -> Outcome {
    fn filled<T: Element>(value: f64) -> Option<T> {
        let values = Init::constant(value).tensor::<T, _>("x", 11).ok()?.into_array().unwrap();
        assert!(values.iter().all(|x| *x == values[0]));
        Some(values[0])
    }
    assert_eq!(filled(0.1), Some(0.1_f32));
    assert_eq!(filled(f64::NEG_INFINITY), Some(f16::NEG_INFINITY));
    assert_eq!(filled(-300.0), Some(-300_i16));
    assert_eq!(filled(1e19), Some(10_000_000_000_000_000_000_u64));
    assert_eq!([0.0, 1.0, 2.0].map(filled), [Some(false), Some(true), None]);
    assert_eq!([-1.0, 256.0, 0.5, f64::NAN, f64::INFINITY].map(filled::<u8>), [None; 5]);
    assert_eq!([2_f64.powi(64), -1e19].map(filled::<i64>), [None; 2]);
    assert_eq!(filled::<f16>(1e5), None);
    Ok(())
}

#[test]
fn no_spread_gives_a_constant_and_no_elements_give_an_empty_tensor() -> Outcome {
    let _turn = seeded(8);
    for init in [
        Init::uniform(0.1, 0.1),
        Init::normal(0.1, 0.0),
        Init::truncated_normal(0.1, 0.0, -2.0, 2.0),
    ] {
        assert_eq!(init.tensor::<f32, _>("x", 3)?.view()?, Array1::from_elem(3, 0.1), "{init:?}");
    }
    assert!(Init::he_uniform(1.0, Fan::In).tensor::<f32, _>("x", (3, 0))?.is_empty());
    Ok(())
}

#[test]
fn numbers_that_make_no_sense_are_errors() {
    let _turn = seeded(9);
    for init in [
        Init::uniform(1.0, 0.0),
        Init::uniform(0.0, f64::INFINITY),
        Init::uniform(f64::NAN, 1.0),
        Init::normal(0.0, -1.0),
        Init::normal(f64::NAN, 1.0),
        Init::truncated_normal(0.0, 1.0, 2.0, -2.0),
        Init::truncated_normal(0.0, 1.0, f64::NAN, 2.0),
        Init::truncated_normal(0.0, 1.0, 100.0, 101.0),
        Init::truncated_normal(0.0, 0.0, 1.0, 2.0),
        Init::xavier_normal(-1.0),
        Init::he_uniform(f64::NAN, Fan::In),
    ] {
        let error = init.tensor::<f32, Ix2>("x", (2, 2)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{init:?}");
    }
    let error = Init::uniform(0.0, 9.0).tensor::<i32, Ix1>("x", 2).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
}
