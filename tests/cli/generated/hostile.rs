use std::collections::BTreeMap;

use paramtree::ndarray::Ix1;
use paramtree::{DeviceResident, Element, Param, StateDict, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
#[resident(tie("crate", "both.mask"))]
#[resident(tie("type", "tied..too"))]
pub struct Model<T: Element = f32> {
    #[resident(flatten)]
    pub tensor: Param<T, Ix1>,
    #[resident(flatten)]
    pub lead: BTreeMap<&'static str, Param<T, Ix1>>,
    #[resident(rename = "self")]
    pub self_: Param<T, Ix1>,
    #[resident(rename = "Self")]
    pub self_2: SelfModel<T>,
    #[resident(rename = "\u{1b}[2J\u{7}\u{9b}\u{202e}")]
    pub j: Norm<T>,
    #[resident(rename = "\")] struct Escaped; /*")]
    pub struct_escaped: Param<T, Ix1>,
    #[resident(rename = "_")]
    pub tensor_2: Param<T, Ix1>,
    #[resident(flatten)]
    pub a_b: BTreeMap<&'static str, Param<T, Ix1>>,
    pub both: Both<T>,
    pub device: ModelDevice<T>,
    #[resident(persistent, rename = "fn")]
    pub fn_: i64,
    #[resident(rename = "foo-bar")]
    pub foo_bar_2: Param<T, Ix1>,
    pub foo_bar: Param<T, Ix1>,
    #[resident(rename = "fooBar")]
    pub foo_bar_3: Param<T, Ix1>,
    #[resident(rename = "FooBar")]
    pub foo_bar_4: Param<T, Ix1>,
    #[resident(rename = "line\r\nbreak\\")]
    pub line_break: Param<T, Ix1>,
    pub model: InnerModel<T>,
    pub option: ModelOption<T>,
    pub param: ModelParam<T>,
    #[resident(flatten)]
    pub tied_too: BTreeMap<&'static str, Param<T, Ix1>>,
    #[resident(flatten)]
    pub trail: BTreeMap<&'static str, Param<T, Ix1>>,
    pub vec: ModelVec<T>,
    #[resident(rename = "重み")]
    pub tensor_3: Param<T, Ix1>,
    #[resident(rename = "7up")]
    pub up: Param<T, Ix1>,
    #[resident(rename = "007")]
    pub tensor_4: Param<T, Ix1>,
    /// Plain values that fit no field. `values.value(key)` reads one.
    #[resident(flatten)]
    pub values: StateDict,
}

impl Model {
    /// The model with its layers, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    pub fn lazy() -> Self {
        Self::lazy_as()
    }

    /// The same with weights of another float type, such as `paramtree::half::bf16`.
    pub fn lazy_as<T: Element>() -> Model<T> {
        let mut model = Model::<T>::default();
        model.lead.entry(".lead").or_default();
        model.a_b.entry("a..b").or_default();
        model.tied_too.entry("tied..too").or_default();
        model.trail.entry("trail.").or_default();
        model.values.insert_value("odd..value", ()).unwrap();
        model.values.insert_value("vec", ()).unwrap();
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct SelfModel<T: Element = f32> {
    pub x: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Both<T: Element = f32> {
    #[resident(flatten)]
    pub tensor: Param<T, Ix1>,
    pub inner: Param<T, Ix1>,
    pub mask: Tensor<f32, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct ModelDevice<T: Element = f32> {
    pub e: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct InnerModel<T: Element = f32> {
    pub d: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct ModelOption<T: Element = f32> {
    pub b: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct ModelParam<T: Element = f32> {
    pub c: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct ModelVec<T: Element = f32> {
    pub a: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Norm<T: Element = f32> {
    pub weight: Param<T, Ix1>,
}
