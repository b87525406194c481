//! Choosing the dtype in which each tensor is written.
//!
//! Weights bear rounding. Steps, frequencies, quantisation scales and an optimizer's moments do
//! not, so a save's dtype narrows parameters only.

use foldhash::{HashMap, HashSet};

use crate::catalog::Stored;
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail};
use crate::format::Format;
use crate::path::{Pattern, parent_and_name};
use crate::tensor::{Role, is_optimizer_state_or_scale};

/// What the user asked for.
#[derive(Clone, Debug, Default)]
pub(super) struct Dtypes {
    pub general: Option<DType>,
    /// Of those that match a tensor, the last decides.
    pub by_pattern: Vec<(Pattern, DType)>,
}

/// The tensors that the general dtype did not narrow, each with the dtype that it was written in.
pub(super) type Kept<'a> = Vec<(&'a str, DType)>;

impl Dtypes {
    /// The dtype of each tensor in the file. The list is empty if no cast was asked for.
    pub(super) fn choose<'a>(
        &self,
        tensors: &[Stored<'a>],
        format: Format,
    ) -> Result<(Vec<DType>, Kept<'a>)> {
        let (mut dtypes, mut kept) = (Vec::new(), Kept::new());
        let mut asked = self.by_pattern.iter().map(|&(_, dtype)| dtype).chain(self.general);
        if let Some(dtype) = asked.find(|dtype| !dtype.is_float()) {
            bail!(InvalidInput, "only floats are cast, and {dtype} is not a float type");
        }
        if self.general.is_none() && self.by_pattern.is_empty() {
            return Ok((dtypes, kept));
        }

        let roles = Roles::new(tensors);
        for (tensor, matched) in tensors.iter().zip(self.matches(tensors)?) {
            let own = tensor.dtype;
            dtypes.push(match (matched, self.general.filter(|_| own.is_real())) {
                (Some(dtype), _) => dtype,
                (None, None) => own,
                (None, Some(dtype)) if format == Format::Gguf && ggml_wants_f32(tensor) => {
                    kept.extend((dtype != DType::F32).then_some((tensor.key, DType::F32)));
                    DType::F32
                }
                // Packed codes are weights, whatever their name.
                (None, Some(dtype)) if dtype == own || own.block_len() > 1 => dtype,
                // A wider float holds every value of a narrower one, but for that range of scales.
                (None, Some(dtype)) if dtype.size() > own.size() && own != DType::F8E8M0 => dtype,
                (None, Some(dtype)) if roles.is_parameter(tensor) => dtype,
                (None, Some(_)) => {
                    let numpy_lacks_it = own == DType::BF16 || own.size() == 1;
                    let exact =
                        if format == Format::Npz && numpy_lacks_it { DType::F32 } else { own };
                    kept.push((tensor.key, exact));
                    exact
                }
            });
        }
        Ok((dtypes, kept))
    }

    /// The dtype that the patterns give each tensor. One that matches no float is a slip.
    fn matches(&self, tensors: &[Stored<'_>]) -> Result<Vec<Option<DType>>> {
        let mut matched = vec![None; tensors.len()];
        if self.by_pattern.is_empty() {
            return Ok(matched);
        }
        let floats = tensors.iter().enumerate().filter(|(_, tensor)| tensor.dtype.is_real());
        let floats: HashMap<&str, usize> =
            floats.flat_map(|(n, tensor)| tensor.keys().map(move |key| (key, n))).collect();
        for (pattern, dtype) in &self.by_pattern {
            // A program may name each of its keys, so those are looked up.
            let found: Vec<usize> = if pattern.is_exact() {
                floats.get(pattern.as_str()).copied().into_iter().collect()
            } else {
                floats.iter().filter(|(key, _)| pattern.matches(key)).map(|(_, &n)| n).collect()
            };
            if found.is_empty() {
                let pattern = Quoted(pattern.as_str());
                bail!(Mismatch, "no float tensor's whole key matches {pattern}, to be {dtype}");
            }
            found.into_iter().for_each(|n| matched[n] = Some(*dtype));
        }
        Ok(matched)
    }
}

/// llama.cpp multiplies only its matrices in other types, and stops at a narrow norm or bias.
fn ggml_wants_f32(tensor: &Stored<'_>) -> bool {
    const ENDINGS: [&str; 5] = ["_norm", "ffn_gate_inp", "_conv1d", "position_embd", "token_types"];
    let (layer, _) = parent_and_name(tensor.key);
    tensor.dtype != DType::F64
        && (tensor.shape.len() < 2 || ENDINGS.iter().any(|it| layer.ends_with(it)))
}

/// What programs call Adam's two moments. Alone, each is also a common name for a layer.
const MOMENTS: [[&str; 2]; 6] = [
    ["m", "v"],
    ["m1", "m2"],
    ["mean", "var"],
    ["mean", "variance"],
    ["moment1", "moment2"],
    ["mu", "nu"],
];

/// Tells the parameters among the tensors of one save.
struct Roles<'a> {
    /// Some tensor is a `Param`, so the program has said which are.
    declared: bool,
    /// The keys that have a segment from [`MOMENTS`], with their shapes.
    possible_moments: HashMap<&'a str, &'a [usize]>,
    /// The paths of the layers that hold a tensor of one byte an element.
    quantised_layers: HashSet<&'a str>,
}

impl<'a> Roles<'a> {
    fn new(tensors: &[Stored<'a>]) -> Self {
        let keys = || tensors.iter().flat_map(|tensor| tensor.keys().map(move |key| (key, tensor)));
        let moments = keys().filter(|(key, _)| partner_keys(key).next().is_some());
        let quantised = keys().filter(|(_, it)| it.dtype.size() == 1 && it.dtype != DType::Bool);
        Self {
            declared: tensors.iter().any(|tensor| tensor.role == Some(Role::Parameter)),
            possible_moments: moments.map(|(key, tensor)| (key, tensor.shape)).collect(),
            quantised_layers: quantised.map(|(key, _)| parent_and_name(key).0).collect(),
        }
    }

    fn is_parameter(&self, tensor: &Stored<'_>) -> bool {
        tensor.keys().all(|key| {
            let by_itself = match tensor.role {
                // Moments that began as a clone of the model are `Param`s too.
                Some(role) => role == Role::Parameter && !is_optimizer_state_or_scale(key),
                None if self.declared => false,
                None => Role::guess(key, tensor.dtype, tensor.shape.len()) == Role::Parameter,
            };
            by_itself && !self.is_moment(key, tensor.shape) && !self.scales_a_sibling(key)
        })
    }

    /// Whether there is a tensor of the same shape where the other moment would be.
    fn is_moment(&self, key: &str, shape: &[usize]) -> bool {
        partner_keys(key).any(|partner| self.possible_moments.get(&*partner) == Some(&shape))
    }

    /// A vector called `scale` is a norm's weight, unless it lies beside a quantised tensor.
    fn scales_a_sibling(&self, key: &str) -> bool {
        let (layer, name) = parent_and_name(key);
        name == "scale" && self.quantised_layers.contains(layer)
    }
}

/// Where the other moment would be if `key` were one: `state.v.w` for `state.m.w`, `w_v` for `w_m`.
fn partner_keys(key: &str) -> impl Iterator<Item = String> {
    let starts = std::iter::once(0).chain(key.match_indices(['.', '_']).map(|(at, _)| at + 1));
    starts.zip(key.split(['.', '_'])).flat_map(move |(start, segment)| {
        let pairs = MOMENTS.iter().filter(move |pair| pair.contains(&segment));
        pairs.map(move |&[first, second]| {
            let other = if segment == first { second } else { first };
            [&key[..start], other, &key[start + segment.len()..]].concat()
        })
    })
}
