use paramtree::ndarray::{Ix1, Ix2};
use paramtree::{DeviceResident, Param};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model {
    pub bert: Bert,
    pub cls: Cls,
}

impl Model {
    /// The model with its layers and ties, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    pub fn lazy() -> Self {
        let mut model = Self::default();
        model.bert.encoder.layer.resize_with(1, Layer::default);
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Bert {
    pub embeddings: Embeddings,
    pub encoder: Encoder,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Embeddings {
    /// 12 × 8
    pub position_embeddings: Embedding,
    /// 2 × 8
    pub token_type_embeddings: Embedding,
    /// 40 × 8
    pub word_embeddings: Embedding,
    #[resident(rename = "LayerNorm")]
    pub layer_norm: LayerNorm,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Encoder {
    pub layer: Vec<Layer>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Layer {
    pub attention: Attention,
    pub intermediate: Intermediate,
    pub output: DenseLayerNorm,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Attention {
    #[resident(rename = "self")]
    pub self_: SelfAttention,
    pub output: DenseLayerNorm,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct SelfAttention {
    /// 8 × 8
    pub query: Linear,
    /// 8 × 8
    pub key: Linear,
    /// 8 × 8
    pub value: Linear,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct DenseLayerNorm {
    pub dense: Linear,
    #[resident(rename = "LayerNorm")]
    pub layer_norm: LayerNorm,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Intermediate {
    /// 16 × 8
    pub dense: Linear,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Cls {
    pub predictions: Predictions,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Predictions {
    pub bias: Param<f32, Ix1>,
    pub transform: DenseLayerNorm,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Embedding {
    pub weight: Param<f32, Ix2>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct LayerNorm {
    pub weight: Param<f32, Ix1>,
    pub bias: Param<f32, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear {
    pub weight: Param<f32, Ix2>,
    pub bias: Param<f32, Ix1>,
}
