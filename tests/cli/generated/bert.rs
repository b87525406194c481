use paramtree::ndarray::{Ix1, Ix2};
use paramtree::{DeviceResident, Element, Param};

#[derive(Clone, Debug, Default, DeviceResident)]
#[resident(tie("cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"))]
#[resident(tie("cls.predictions.decoder.bias", "cls.predictions.bias"))]
pub struct Model<T: Element = f32> {
    pub bert: Bert<T>,
    pub cls: Cls<T>,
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
        model.bert.encoder.layer.resize_with(1, Layer::default);
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Bert<T: Element = f32> {
    pub embeddings: Embeddings<T>,
    pub encoder: Encoder<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Embeddings<T: Element = f32> {
    /// 12 × 8
    pub position_embeddings: Embedding<T>,
    /// 2 × 8
    pub token_type_embeddings: Embedding<T>,
    /// 40 × 8
    pub word_embeddings: Embedding<T>,
    #[resident(rename = "LayerNorm")]
    pub layer_norm: LayerNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Encoder<T: Element = f32> {
    pub layer: Vec<Layer<T>>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Layer<T: Element = f32> {
    pub attention: Attention<T>,
    pub intermediate: Intermediate<T>,
    pub output: DenseLayerNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Attention<T: Element = f32> {
    #[resident(rename = "self")]
    pub self_: SelfAttention<T>,
    pub output: DenseLayerNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct SelfAttention<T: Element = f32> {
    /// 8 × 8
    pub query: Linear<T>,
    /// 8 × 8
    pub key: Linear<T>,
    /// 8 × 8
    pub value: Linear<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct DenseLayerNorm<T: Element = f32> {
    pub dense: Linear<T>,
    #[resident(rename = "LayerNorm")]
    pub layer_norm: LayerNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Intermediate<T: Element = f32> {
    /// 16 × 8
    pub dense: Linear<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Cls<T: Element = f32> {
    pub predictions: Predictions<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Predictions<T: Element = f32> {
    pub bias: Param<T, Ix1>,
    pub transform: DenseLayerNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Embedding<T: Element = f32> {
    pub weight: Param<T, Ix2>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct LayerNorm<T: Element = f32> {
    pub weight: Param<T, Ix1>,
    pub bias: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Param<T, Ix1>,
}
