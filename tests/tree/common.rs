//! Small models, and ways to look at them.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering};

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{Device, DeviceResident, ErrorKind, Param, Result, Shared};

pub type Weight = Param<f32, Ix1>;

pub fn weight(value: f32) -> Weight {
    Array1::from_elem(2, value).into()
}

pub fn weight_of_bytes(bytes: usize) -> Weight {
    Array1::from_elem(bytes / 4, 1.0).into()
}

pub fn first(weight: &Weight) -> f32 {
    weight.view().unwrap()[0]
}

#[derive(DeviceResident, Clone, Debug)]
pub struct Linear {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

pub fn linear(value: f32) -> Linear {
    Linear { weight: weight(value), bias: Some(weight(-value)) }
}

#[derive(DeviceResident, Clone, Debug)]
pub struct Tied {
    #[resident(shared)]
    pub embed: Shared<Weight>,
    pub body: Linear,
    #[resident(shared)]
    pub head: Shared<Weight>,
}

pub fn tied() -> Tied {
    let embed = Shared::new(weight(1.0));
    Tied { head: embed.clone(), embed, body: linear(2.0) }
}

/// A host device that no other test uses, so that its limit and its count are this test's own.
pub fn own_device() -> Device {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    format!("native:{}", NEXT.fetch_add(1, Ordering::Relaxed)).parse().unwrap()
}

/// The path of each leaf, on which both kinds of walk must agree.
#[track_caller]
pub fn paths(tree: &mut impl DeviceResident) -> Vec<String> {
    let mut changed = Vec::new();
    tree.for_each_leaf_mut(|path, _| {
        changed.push(path.to_string());
        Ok(())
    })
    .unwrap();
    assert_eq!(readable_paths(tree), changed);
    changed
}

pub fn readable_paths(tree: &impl DeviceResident) -> Vec<String> {
    snapshot(tree).into_iter().map(|(path, ..)| path).collect()
}

pub fn saved_keys(tree: &impl DeviceResident) -> Vec<String> {
    let state = tree.state_dict().unwrap();
    let mut keys: Vec<_> = state.iter().map(|(key, _)| key.to_owned()).collect();
    keys.sort();
    keys
}

/// The path, device and bytes of each leaf and gradient.
pub fn snapshot(tree: &impl DeviceResident) -> Vec<(String, Device, Vec<u8>)> {
    let mut all = Vec::new();
    tree.for_each_leaf(|path, leaf| {
        all.push((path.to_string(), leaf.device(), leaf.to_bytes()?));
        if let Some(grad) = leaf.grad() {
            all.push((format!("{path} (grad)"), grad.device(), grad.to_bytes()?));
        }
        Ok(())
    })
    .unwrap();
    all
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[impl AsRef<str> + Debug]) {
    let Err(error) = result else { panic!("it succeeded, but should have told of {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word.as_ref()), "no {word:?} in: {error}");
    }
}
