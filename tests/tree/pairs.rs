//! Summaries, two trees side by side, and zeros like the parameters.

use std::collections::BTreeMap;

use paramtree::ndarray::Ix1;
use paramtree::{DeviceResident, ErrorKind, Param, Tensor};

use crate::common::*;

#[derive(DeviceResident)]
struct Net {
    #[resident(flatten)]
    tied: Tied,
    counts: Tensor<u8, Ix1>,
}

/// It has a tie, a frozen parameter and a buffer.
fn net() -> Net {
    let mut net = Net { tied: tied(), counts: Tensor::zeros(5).unwrap() };
    net.tied.body.weight.set_trainable(false);
    net
}

#[test]
fn a_summary_counts_a_tie_once_and_lists_each_leaf() {
    let summary = net().summary().unwrap();
    assert_eq!((summary.parameters(), summary.trainable_parameters(), summary.bytes()), (6, 4, 29));
    let text = summary.to_string();
    let rows: Vec<_> =
        text.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in [
        "embed f32 [2] cpu 8 B parameter, also head",
        "body.weight f32 [2] cpu 8 B frozen parameter",
        "counts u8 [5] cpu 5 B buffer",
        "6 parameters (4 trainable), 29 B in all",
    ] {
        assert!(rows.iter().any(|it| it == row), "no {row:?} in:\n{text}");
    }
}

#[test]
fn a_summary_needs_no_data_and_keeps_none_alive() {
    let lazy = Param::<f32, _>::lazy((50_257, 768));
    assert_eq!(lazy.summary().unwrap().parameters(), 50_257 * 768);

    let device = own_device();
    let summary = tied().copy_to(device).unwrap().summary().unwrap();
    assert_eq!((summary.bytes(), device.allocated_bytes()), (24, 0));
}

#[test]
fn a_moving_average_meets_each_pair_once() {
    let (mut average, model) = (tied(), tied());
    model.head.write().view_mut().unwrap().fill(5.0);
    average
        .zip_leaves_mut(&model, |_, mut ours, theirs| {
            let blend = |a: &mut f32, b: &f32| *a = (*a + b) / 2.0;
            ours.view_mut()?.zip_mut_with(&theirs.view()?, blend);
            Ok(())
        })
        .unwrap();
    assert_eq!((first(&average.embed.read()), first(&average.body.weight)), (3.0, 2.0));
}

#[test]
fn leaves_are_paired_by_path_and_not_by_position() {
    let other = BTreeMap::from([("bias", weight(-1.0)), ("weight", weight(1.0))]);
    let mut equal = Vec::new();
    let paired = linear(1.0).zip_leaves(&other, |_, ours, theirs| {
        equal.push(ours.to_bytes()? == theirs.to_bytes()?);
        Ok(())
    });
    paired.unwrap();
    assert_eq!(equal, [true, true]);
}

#[test]
fn trees_that_differ_are_refused_before_the_first_pair() {
    let with_bias = |bias| Linear { weight: weight(1.0), bias };
    let (plain, longer) = (with_bias(None), with_bias(Some(weight_of_bytes(12))));
    for (ours, theirs) in [(&linear(1.0), &plain), (&plain, &longer), (&linear(1.0), &longer)] {
        let result = ours.zip_leaves(theirs, |path, _, _| panic!("{path} was paired"));
        assert_fails(result, ErrorKind::Mismatch, &["`bias`"]);
    }
}

#[test]
fn optimizer_state_is_zeros_for_each_trainable_parameter_on_its_device() {
    let (mut net, device) = (net(), own_device());
    net.tied.embed.to_device(device).unwrap();
    let mut state = snapshot(&net.zeros_like_parameters().unwrap());
    state.sort();
    let zeros = |path: &str, device| (path.to_owned(), device, vec![0; 8]);
    assert_eq!(state, [zeros("body.bias", net.counts.device()), zeros("embed", device)]);
}

#[test]
fn trees_that_share_a_node_are_not_zipped() {
    let (model, words) = (tied(), ["`embed`", "`deep_clone`"]);
    let mut average = model.clone();
    assert_fails(average.zip_leaves(&model, |_, _, _| Ok(())), ErrorKind::InvalidTree, &words);
    assert_fails(average.zip_leaves_mut(&model, |_, _, _| Ok(())), ErrorKind::InvalidTree, &words);
    model.deep_clone().unwrap().zip_leaves_mut(&model, |_, _, _| Ok(())).unwrap();
}

#[test]
fn a_tie_is_not_paired_with_two_leaves_that_differ() {
    let mut other = tied().state_dict().unwrap();
    other.insert("head", weight(1.0));
    tied().zip_leaves(&other, |_, _, _| Ok(())).unwrap();
    other.insert("head", weight(2.0));
    let zipped = tied().zip_leaves(&other, |_, _, _| Ok(()));
    assert_fails(zipped, ErrorKind::Mismatch, &["`embed` and `head` are tied"]);
}
