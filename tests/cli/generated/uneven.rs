use std::collections::BTreeMap;

use paramtree::ndarray::{Ix1, Ix2, IxDyn};
use paramtree::{DeviceResident, Element, Param, StateDict};

#[derive(Clone, Debug, Default, DeviceResident)]
#[resident(tie("layers.2.proj.weight", "layers.1.proj.weight"))]
pub struct Model<T: Element = f32> {
    #[resident(persistent)]
    pub betas: Vec<f64>,
    /// 1 × 1 × 1 × 1 × 1 × 1 × 1
    pub deep: Param<T, IxDyn>,
    pub layers: Vec<Layer<T>>,
    pub sequence: Sequence<T>,
    pub stage: BTreeMap<usize, Linear<T>>,
    pub tail: Vec<Linear<T>>,
    /// Plain values that fit no field. `values.value(key)` reads one.
    #[resident(flatten)]
    pub values: StateDict,
}

impl Model {
    /// The model with its layers, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    /// For any number of layers, use `load(Load::new(path).grow())`.
    pub fn lazy() -> Self {
        Self::lazy_as()
    }

    /// The same with weights of another float type, such as `paramtree::half::bf16`.
    pub fn lazy_as<T: Element>() -> Model<T> {
        let mut model = Model::<T>::default();
        model.layers.resize_with(3, Layer::default);
        model.layers[0].proj = Some(Linear::default());
        let proj = model.layers[1].proj.get_or_insert_default();
        proj.bias = Some(Param::default());
        let experts = model.layers[1].experts.get_or_insert_default();
        experts.resize_with(2, LinearNoBias::default);
        let experts = model.layers[2].experts.get_or_insert_default();
        experts.resize_with(4, LinearNoBias::default);
        for index in 4..8 {
            model.stage.entry(index).or_default();
        }
        let stage = model.stage.entry(5).or_default();
        stage.bias = Some(Param::default());
        model.tail.resize_with(4, Linear::default);
        for tail in &mut model.tail[1..4] {
            tail.bias = Some(Param::default());
        }
        model.values.insert_value("config", ()).unwrap();
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Layer<T: Element = f32> {
    /// 2 × 3
    pub proj: Option<Linear<T>>,
    pub experts: Option<Vec<LinearNoBias<T>>>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Sequence<T: Element = f32> {
    /// 2 × 3
    #[resident(rename = "0")]
    pub linear_0: LinearNoBias<T>,
    /// 2 × 3
    #[resident(rename = "2")]
    pub linear_2: LinearNoBias<T>,
    /// 2 × 3
    #[resident(rename = "4")]
    pub linear_4: LinearNoBias<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Option<Param<T, Ix1>>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct LinearNoBias<T: Element = f32> {
    pub weight: Param<T, Ix2>,
}
