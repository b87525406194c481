//! Which seed a device has, and that a seed, the calls since and a path fix every bit.

use std::collections::HashSet;
use std::process::Command;

use paramtree::init::{self, Init};
use paramtree::ndarray::Ix1;
use paramtree::{Device, DeviceResident, Tensor, Tuning, manual_seed, manual_seed_all};
use sha2::{Digest, Sha256};

use crate::{Outcome, gpu, seeded};

const NORMAL: Init = Init::normal(0.0, 1.0);

fn seed_on(spec: &str, seed: u64) -> Outcome {
    let _ambient = spec.parse::<Device>()?.make_ambient();
    manual_seed(seed);
    Ok(())
}

fn first_drawn_on(spec: &str, len: usize) -> Outcome<Vec<u8>> {
    manual_seed_all(9);
    drawn_on(spec, len)
}

fn drawn_on(spec: &str, len: usize) -> Outcome<Vec<u8>> {
    let _ambient = spec.parse::<Device>()?.make_ambient();
    let tensor = NORMAL.tensor::<f64, _>("weight", len)?;
    assert_eq!(tensor.device(), spec.parse()?);
    Ok(tensor.to_bytes()?)
}

#[test]
fn each_device_has_the_seed_of_the_latest_call_that_covered_it() -> Outcome {
    let _turn = seeded(1);
    let seeds = || {
        ["cpu", "native:0", "native:1", "cuda:0", "cuda:1", "@cupy:1"]
            .map(|spec| init::seed(spec.parse().unwrap()))
    };
    manual_seed(2);
    seed_on("@cupy:1", 3)?;
    assert_eq!(seeds(), [2, 2, 1, 1, 3, 3]);
    manual_seed_all(4);
    assert_eq!(seeds(), [4; 6]);
    std::thread::spawn(|| seed_on("native:1", 5).unwrap()).join().unwrap();
    assert_eq!(seeds(), [4, 4, 5, 4, 4, 4]);
    Ok(())
}

#[test]
fn each_leaf_is_drawn_with_the_seed_of_its_own_device() -> Outcome {
    let _turn = seeded(1);
    let fill = |second: &str| -> Outcome<_> {
        let mut pair = [Tensor::<f32, Ix1>::lazy(8), Tensor::lazy(8).copy_to(second)?];
        init::fill(&mut pair, |_, _| Some(NORMAL))?;
        Ok([pair[0].to_bytes()?, pair[1].to_bytes()?])
    };
    let ones = fill("cpu")?;
    manual_seed_all(2);
    let twos = fill("cpu")?;
    manual_seed_all(2);
    seed_on("native:1", 1)?;
    assert_ne!(ones[1], twos[1]);
    assert_eq!(fill("native:1")?, [&twos[0][..], &ones[1]]);
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn seeding_opens_no_driver() {
    gpu::with_unopened_driver(|| {
        manual_seed_all(1);
        seed_on("cuda:0", 2)?;
        drawn_on("cpu", 8)?;
        let libraries = std::fs::read_to_string("/proc/self/maps")?;
        assert!(!libraries.contains("libcuda") && !libraries.contains("libstand_in"));
        Ok(())
    });
}

#[test]
fn the_bits_are_the_same_on_every_device_with_any_threads_and_chunks() {
    gpu::Setup::new().alone().run(|_| {
        // An odd count, in a little over two of the smallest chunks.
        const LEN: usize = (2 << 20) / 8 + 1001;
        Tuning::new().threads(1).chunk_bytes(16 << 20).apply();
        let expected = first_drawn_on("cpu", LEN)?;
        Tuning::new().threads(3).chunk_bytes(1 << 20).apply();
        for spec in ["cpu", "native:1", "pinned", "cuda:0"] {
            assert!(first_drawn_on(spec, LEN)? == expected, "{spec}");
            assert_eq!(first_drawn_on(spec, 5)?, expected[..40], "{spec}");
        }
        Ok(())
    });
}

/// Users reproduce their runs from a seed, so no release or platform may change these.
#[test]
fn the_bits_of_a_seed_never_change() -> Outcome {
    let _turn = seeded(42);
    // Worked out in Python, from the generator's definition and `statistics.NormalDist`.
    let first = [0.08716990704220434, 0.1628187633473125, 1.946879143399647, 1.3143506144649877];
    let drawn = NORMAL.tensor::<f64, _>("h.0.weight", 4)?.into_array()?;
    assert!(drawn.iter().zip(first).all(|(x, y)| (x - y).abs() < 1e-15), "{drawn}");

    let mut digest = Sha256::new();
    for init in [Init::uniform(-1.0, 1.0), NORMAL, Init::truncated_normal(0.0, 0.02, -0.04, 0.04)] {
        manual_seed_all(42);
        digest.update(init.tensor::<f64, _>("h.0.weight", 10_000)?.to_bytes()?);
    }
    assert_eq!(
        format!("{:x}", digest.finalize()),
        "7ba261664222b8b553ab31059a5a1c5b856d560592cecccd0f8d6fea00126688"
    );
    Ok(())
}

#[test]
fn the_bits_of_later_calls_never_change() -> Outcome {
    let _turn = seeded(42);
    // Worked out in Python, from the generator's definition.
    for expected in [0.52969600770783, 0.042264720433676906, 0.001181900780256373] {
        assert_eq!(Init::uniform(0.0, 1.0).tensor::<f64, _>("w", 1)?.view()?[0], expected);
    }
    Ok(())
}

#[test]
fn each_call_draws_afresh_and_one_seed_repeats_them_all() -> Outcome {
    let _turn = seeded(0);
    let run = |seed| -> Outcome<_> {
        manual_seed_all(seed);
        let mut drawn = Vec::new();
        for spec in ["cpu", "cpu", "native:1", "native:2"] {
            let mut layer = Tensor::<f32, Ix1>::lazy(8).copy_to(spec)?;
            init::fill(&mut layer, |_, _| Some(NORMAL))?;
            drawn.push(layer.to_bytes()?);
            init::refill(&mut layer, |_, _| Some(NORMAL))?;
            drawn.extend([layer.to_bytes()?, drawn_on(spec, 4)?]);
        }
        Ok(drawn)
    };
    assert_eq!(HashSet::<_>::from_iter([run(1)?, run(2)?].concat()).len(), 24);
    assert_eq!(run(1)?, run(1)?);
    Ok(())
}

#[test]
fn a_call_that_draws_nothing_from_a_seed_does_not_count() -> Outcome {
    let _turn = seeded(0);
    let first = first_drawn_on("cpu", 4)?;
    manual_seed_all(9);
    Init::constant(1.0).tensor::<f32, _>("x", 4)?;
    assert!(Init::normal(0.0, 1e6).tensor::<paramtree::half::f16, _>("x", 100).is_err());
    seed_on("native:1", 9)?;
    assert_eq!([drawn_on("native:1", 4)?, drawn_on("cpu", 4)?], [&first[..]; 2]);
    Ok(())
}

#[test]
fn with_no_seed_runs_differ_and_the_seed_that_is_read_repeats_one() -> Outcome {
    const CHILD: &str = "PARAMTREE_TEST_UNSEEDED";
    if std::env::var_os(CHILD).is_some() {
        let drawn = drawn_on("cpu", 4)?;
        manual_seed_all(init::seed(Device::CPU));
        assert_eq!(drawn_on("cpu", 4)?, drawn);
        println!("drew {drawn:?}");
        return Ok(());
    }
    let run = || -> Outcome<_> {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new(std::env::current_exe()?);
        let output = child.args([&name, "--exact", "--nocapture"]).env(CHILD, "1").output()?;
        let text = String::from_utf8(output.stdout)?;
        Ok(text.lines().find(|line| line.contains("drew")).ok_or(text.as_str())?.to_owned())
    };
    assert_ne!(run()?, run()?);
    Ok(())
}
