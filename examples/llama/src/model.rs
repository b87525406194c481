//! Llama as plain structs, whose fields are named as in Hugging Face's checkpoints.

use anyhow::Result;
use decoder::{Cache, Decoder, Embedding, History};
use paramtree::ndarray::{Array1, Array2, Ix1, Ix2};
use paramtree::{DeviceResident, Param};

use crate::config::Config;

/// A model with no head of its own scores with its table of tokens.
#[derive(DeviceResident)]
#[resident(tie("lm_head", "embed_tokens"))]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: Option<Embedding>,
    #[resident(skip)]
    rotation: Rotation,
    #[resident(skip)]
    end_tokens: Vec<u32>,
    context: usize,
}

#[derive(DeviceResident)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(DeviceResident)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
}

#[derive(DeviceResident)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

#[derive(DeviceResident)]
struct Linear {
    /// Outputs by inputs.
    weight: Param<f32, Ix2>,
}

#[derive(DeviceResident)]
struct RmsNorm {
    weight: Param<f32, Ix1>,
    epsilon: f32,
}

/// Tells a token's position by turning pairs of its coordinates, each pair at its own rate.
struct Rotation {
    head_width: usize,
    base: f32,
    pairs_neighbours: bool,
}

impl Llama {
    /// A model with shapes and no memory yet.
    pub fn lazy(config: &Config) -> Result<Self> {
        config.check()?;
        let table = || Embedding::lazy(config.vocab_size, config.hidden_size);
        Ok(Self {
            embed_tokens: table(),
            layers: (0..config.num_hidden_layers).map(|_| Layer::lazy(config)).collect(),
            norm: RmsNorm::lazy(config),
            lm_head: (!config.tie_word_embeddings).then(table),
            rotation: Rotation {
                head_width: config.head_width(),
                base: config.rope_base(),
                pairs_neighbours: config.rotates_neighbours,
            },
            end_tokens: config.end_tokens(),
            context: config.max_position_embeddings,
        })
    }
}

impl Decoder for Llama {
    fn context(&self) -> usize {
        self.context
    }

    fn ends_text(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    fn forward(&self, tokens: &[u32], history: &mut History) -> Result<Array1<f32>> {
        let (mut x, first) =
            (self.embed_tokens.look_up(tokens.iter().map(|&it| it as usize))?, history.len);
        for (layer, cache) in self.layers.iter().zip(history.caches(self.layers.len())) {
            x += &layer.self_attn.forward(
                &layer.input_layernorm.forward(&x)?,
                &self.rotation,
                first,
                cache,
            )?;
            x += &layer.mlp.forward(&layer.post_attention_layernorm.forward(&x)?)?;
        }
        let head = self.lm_head.as_ref().unwrap_or(&self.embed_tokens);
        head.score(self.norm.forward(&x)?.row(tokens.len() - 1))
    }
}

impl Layer {
    fn lazy(config: &Config) -> Self {
        let linear = |inputs, outputs| Linear { weight: Param::lazy((outputs, inputs)) };
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] = [config.num_attention_heads, config.key_heads()]
            .map(|heads| heads.saturating_mul(config.head_width()));
        Self {
            input_layernorm: RmsNorm::lazy(config),
            self_attn: Attention {
                q_proj: linear(width, queries),
                k_proj: linear(width, keys),
                v_proj: linear(width, keys),
                o_proj: linear(queries, width),
            },
            post_attention_layernorm: RmsNorm::lazy(config),
            mlp: Mlp {
                gate_proj: linear(width, inner),
                up_proj: linear(width, inner),
                down_proj: linear(inner, width),
            },
        }
    }
}

impl Attention {
    /// `x` holds the tokens from position `first` on.
    fn forward(
        &self,
        x: &Array2<f32>,
        rotation: &Rotation,
        first: usize,
        cache: &mut Cache,
    ) -> Result<Array2<f32>> {
        let queries = rotation.apply(self.q_proj.forward(x)?, first);
        let keys = rotation.apply(self.k_proj.forward(x)?, first);
        let values = self.v_proj.forward(x)?;
        let mixed =
            cache.attend([queries.view(), keys.view(), values.view()], rotation.head_width)?;
        self.o_proj.forward(&mixed)
    }
}

impl Rotation {
    fn apply(&self, mut x: Array2<f32>, first: usize) -> Array2<f32> {
        let half = self.head_width / 2;
        for (position, mut row) in (first..).zip(x.rows_mut()) {
            for pair in 0..half {
                let angle = position as f32 / self.base.powf(pair as f32 / half as f32);
                let (sin, cos) = angle.sin_cos();
                let (a, b) = if self.pairs_neighbours {
                    (2 * pair, 2 * pair + 1)
                } else {
                    (pair, pair + half)
                };
                for head in (0..row.len()).step_by(self.head_width) {
                    let (x, y) = (row[head + a], row[head + b]);
                    (row[head + a], row[head + b]) = (x * cos - y * sin, x * sin + y * cos);
                }
            }
        }
        x
    }
}

impl Mlp {
    fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        let gate = self.gate_proj.forward(x)?.mapv_into(|x| x / (1.0 + (-x).exp()));
        self.down_proj.forward(&(gate * self.up_proj.forward(x)?))
    }
}

impl Linear {
    fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        Ok(x.dot(&self.weight.view()?.t()))
    }
}

impl RmsNorm {
    fn lazy(config: &Config) -> Self {
        Self { weight: Param::lazy(config.hidden_size), epsilon: config.rms_norm_eps }
    }

    fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        let mut normal = x.clone();
        for mut row in normal.rows_mut() {
            row /= (row.dot(&row) / row.len() as f32 + self.epsilon).sqrt();
        }
        Ok(normal * self.weight.view()?)
    }
}
