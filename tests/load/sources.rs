//! Slices, transposes and joins, checked against ndarray.

use paramtree::ndarray::{ArrayD, Axis, Slice, concatenate};
use paramtree::{Checkpoint, DeviceResident, ErrorKind, Load, Result, Source, StateDict, Tensor};

use crate::common::*;

/// A source, and what ndarray makes of the same steps.
#[derive(Clone)]
struct Both(Source, ArrayD<f32>);

impl Both {
    fn slice(self, axis: usize, range: std::ops::Range<usize>) -> Self {
        let array = self.1.slice_axis(Axis(axis), Slice::from(range.clone())).to_owned();
        Self(self.0.slice(axis, range), array)
    }

    fn permute(self, axes: &[usize]) -> Self {
        Self(self.0.permute(axes.iter().copied()), self.1.permuted_axes(axes))
    }

    fn join(axis: usize, parts: &[Self]) -> Self {
        let arrays: Vec<_> = parts.iter().map(|part| part.1.view()).collect();
        let sources = parts.iter().map(|part| part.0.clone());
        Self(Source::join(axis, sources), concatenate(Axis(axis), &arrays).unwrap())
    }

    #[track_caller]
    fn check(&self, load: &Load) {
        let mut model = <(Tensor<f32>, Tensor<f64>)>::default();
        let load = load.clone().source("0", self.0.clone()).source("1", self.0.clone());
        model.load(load).unwrap();
        assert!(model.0.view().unwrap() == self.1, "{:?}", self.0);
        assert!(model.1.view().unwrap() == self.1.mapv(f64::from), "cast: {:?}", self.0);
    }
}

/// `array` under the key `w`, stored in each way that takes its own path through the reader.
fn stored_every_way(array: &ArrayD<f32>) -> Result<Vec<Load>> {
    let dict = StateDict::from_iter([("w", Tensor::from(array.clone()))]);
    let fortran: Vec<_> = array.t().iter().flat_map(|value| value.to_be_bytes()).collect();
    let members = [
        npy("<f4", false, array.shape(), &dict["w"].to_bytes()?),
        npy(">f4", true, array.shape(), &fortran),
    ];
    let files =
        ["safetensors", "npz"].map(|format| std::fs::read(File::of(&dict, format)).unwrap());
    let all = files.into_iter().chain(members.iter().map(|npy| deflated_npz(npy, 0)));
    all.map(|bytes| Ok(Checkpoint::from_bytes(bytes)?.into())).chain([Ok(dict.into())]).collect()
}

#[test]
fn any_sequence_of_steps_agrees_with_ndarray() -> Result<()> {
    let array = counting(0, &[4, 5, 3]);
    let loads = stored_every_way(&array)?;
    let mut state = 1_u64;
    let mut below = |n: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % n
    };
    for _ in 0..150 {
        let mut both = Both("w".into(), array.clone());
        for _ in 0..below(6) {
            let axis = below(3);
            let len = both.1.shape()[axis];
            let start = below(len / 2 + 1);
            let range = start..len - below((len - start) / 2 + 1);
            both = match below(4) {
                0 => both.slice(axis, range),
                1 => both.permute(&[axis, (axis + 2) % 3, (axis + 1) % 3]),
                2 => both.permute(&[axis, (axis + 1) % 3, (axis + 2) % 3]),
                _ => Both::join(
                    axis,
                    &[both.clone().slice(axis, range), both.clone().slice(axis, 0..0), both],
                ),
            };
        }
        loads.iter().for_each(|load| both.check(load));
    }
    Ok(())
}

#[test]
fn tensors_larger_than_a_window_and_a_chunk_agree_with_ndarray() -> Result<()> {
    let whole = Both("w".into(), counting(0, &[131, 9001]));
    let narrow = whole.clone().slice(1, 100..777);
    let cases =
        [whole.clone().permute(&[1, 0]), Both::join(1, &[narrow.clone(), whole.clone()]), narrow];
    for load in stored_every_way(&whole.1)? {
        cases.iter().for_each(|both| both.check(&load));
    }
    Ok(())
}

#[test]
fn a_pattern_fuses_every_layer_and_uses_up_its_keys() -> Result<()> {
    let stored = dict(["0.q", "0.k", "1.q", "1.k"].map(|key| (key, &[1, 2][..])));
    let mut model = vec![[Tensor::<f32>::default()]; 2];
    let load = Load::new(stored).source("*.0", Source::join(0, ["*.q", "*.k"])).transpose("1.0");
    model.load(load)?;
    let elements = |n: usize| model[n][0].view().unwrap().iter().copied().collect::<Vec<_>>();
    assert_eq!(elements(0), [0.0, 1.0, 1000.0, 1001.0]);
    assert_eq!(elements(1), [2000.0, 3000.0, 2001.0, 3001.0]);
    Ok(())
}

#[test]
fn sources_may_swap_two_keys() -> Result<()> {
    let mut model = vec![Tensor::<f32>::default(); 2];
    let stored = dict([("0", &[1][..]), ("1", &[2])]);
    model.load(Load::new(stored).source("0", "1").source("1", Source::key("0").slice(0, ..)))?;
    assert_eq!([model[0].shape(), model[1].shape()], [[2], [1]]);
    Ok(())
}

#[test]
fn a_source_that_cannot_be_made_says_why() {
    for (source, reason) in [
        (Source::key("nothing"), "its source `nothing` is not in the checkpoint"),
        (Source::key("*.q"), "its source `*.q` is not in the checkpoint"),
        (Source::key("weight").slice(0, 1..=2), "1..3 is no range of axis 0 of shape [2, 3]"),
        (Source::key("weight").slice(2, ..), "shape [2, 3] has no axis 2"),
        (Source::key("weight").permute([0, 0]), "[0, 0] is no order of the axes"),
        (Source::join(0, ["weight", "bias"]), "cannot join shapes [2, 3] and [2] along axis 0"),
        (Source::join(0, [""; 0]), "at least one part"),
    ] {
        let result = Linear::default().load(Load::new(linears([""])).source("weight", source));
        assert_says(&failure(ErrorKind::Mismatch, result), &["`weight`: ", reason]);
    }
}

#[test]
fn a_transpose_that_matches_nothing_is_an_error() {
    let result = Linear::default().load(Load::new(linears([""])).transpose("wieght"));
    assert_says(&failure(ErrorKind::Mismatch, result), &["`wieght`"]);
}

/// Loads this small stay on the calling thread, whose reads the kernel counts.
#[test]
#[cfg(target_os = "linux")]
fn a_slice_reads_only_its_own_bytes() -> Result<()> {
    let stored = [Tensor::from(counting(0, &[64, 16_384]))];
    for format in FORMATS {
        let checkpoint = Checkpoint::open(File::of(&stored, format))?;
        if format != "safetensors" {
            // The first slice reads the rest too, for the checksum.
            checkpoint.read(Source::key("0").slice(0, ..1))?;
        }
        for source in [Source::key("0").slice(0, 30..34), Source::key("0").slice(1, 5000..6024)] {
            let before = kernel_count("io", "rchar");
            let slice = checkpoint.read(source)?;
            let extra = kernel_count("io", "rchar") - before - slice.byte_len() as u64;
            assert!(extra < 8192, "{format}: {extra} more bytes than the slice");
        }
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn small_neighbours_share_a_read() -> Result<()> {
    for format in ["safetensors", "pt"] {
        let stored = dict((0..500).map(|n| (n.to_string(), &[100][..])));
        let checkpoint = Checkpoint::open(File::of(&stored, format))?;
        let before = kernel_count("io", "syscr");
        let read = StateDict::read(checkpoint)?;
        let reads = kernel_count("io", "syscr") - before;
        assert!(reads < 50, "{format}: {reads} reads");
        assert_eq!(contents(&read), contents(&stored));
    }
    Ok(())
}
