//! Finding a Rust type for a tree of keys.

use std::borrow::Cow;
use std::collections::HashMap;

use paramtree::layers::is_embedding;
use paramtree::{DType, Plain, Role};

use crate::contents::outline::{self, Node};

/// Numbered parts that do not start at 0 become a map if they are this many, and else fields.
const LEAST_MAP: usize = 4;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Type {
    Tensor(Tensor),
    /// A `persistent` field of this type.
    Value(String),
    /// A `StateDict` for these plain values.
    LooseValues(Vec<String>),
    Vec(Box<Type>),
    /// Layers whose numbers start above 0.
    Numbered(Box<Type>),
    /// A map with one entry, for a key that `rename` cannot spell.
    Keyed(Box<Type>),
    Struct(Record),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// `None` for the model's float type, which its user chooses.
    pub dtype: Option<DType>,
    /// `None` if the items of a list differ in it.
    pub rank: Option<usize>,
    pub is_trained: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Record {
    /// The usual name of the layer that it looks like.
    pub layer: Option<&'static str>,
    pub fields: Vec<Field>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Field {
    /// What it adds to the path.
    pub segment: String,
    pub ty: Type,
    pub is_optional: bool,
}

impl Field {
    fn new(segment: impl Into<String>, ty: Type) -> Self {
        Self { segment: segment.into(), ty, is_optional: false }
    }

    /// The same, for layers of which some lack it. A `persistent` field is never absent.
    fn optional(&self) -> Option<Self> {
        (!matches!(self.ty, Type::Value(_))).then(|| Self { is_optional: true, ..self.clone() })
    }
}

/// The children of `node` as fields. A lone numbered part joins its parent: `classifier.1`.
fn parts<'n, 'a>(node: &'n Node<'a>) -> impl Iterator<Item = (Cow<'a, str>, &'n Node<'a>)> {
    node.children().iter().map(|(name, child)| match child.children() {
        [(only, inner)] if outline::index(only) > Some(0) => {
            (format!("{name}.{only}").into(), inner)
        }
        _ => (Cow::Borrowed(*name), child),
    })
}

impl Type {
    /// `name` is the nearest segment that is not a number.
    fn of(node: &Node<'_>, name: &str) -> Self {
        match node {
            Node::Tensor(stored) => {
                let (dtype, rank) = (stored.tensor.dtype(), stored.tensor.shape().len());
                let is_trained = Role::guess(stored.key, dtype, rank) == Role::Parameter;
                // Sums of narrow floats go wrong, so what fits in an `f32` is one by default. A
                // buffer stays one, since a step or a scale must not be rounded with the weights.
                let dtype = match (dtype.is_float() || dtype.is_quantized()) && dtype != DType::F64
                {
                    true => (!is_trained).then_some(DType::F32),
                    false => Some(dtype),
                };
                Self::Tensor(Tensor { dtype, rank: Some(rank), is_trained })
            }
            Node::Value(value) => Self::Value(of_value(value).unwrap_or_default()),
            Node::Branch(_) => {
                let fields = parts(node).map(|(segment, child)| {
                    let ty = Self::of(child, if is_word(&segment) { &segment } else { name });
                    let is_keyed = !segment.is_empty() && outline::is_irregular(&segment);
                    Field::new(segment, if is_keyed { Self::Keyed(ty.into()) } else { ty })
                });
                let fields: Vec<_> = fields.collect();
                Self::list(&fields).unwrap_or_else(|| {
                    Self::Struct(Record { layer: layer_name(name, &fields), fields })
                })
            }
        }
    }

    /// A list, if the fields are numbered with no gap and one type will do for all.
    fn list(fields: &[Field]) -> Option<Self> {
        let (first, others) = fields.split_first()?;
        let start = outline::index(&first.segment)?;
        let mut item = first.ty.clone();
        for (step, field) in others.iter().enumerate() {
            if outline::index(&field.segment)?.checked_sub(start)? != step + 1
                || !item.is_like(&field.ty)
            {
                return None;
            }
            item = item.merge(&field.ty)?;
        }
        match item {
            Self::Value(_) => None,
            _ if start == 0 => Some(Self::Vec(item.into())),
            _ => (fields.len() >= LEAST_MAP).then(|| Self::Numbered(item.into())),
        }
    }

    /// Whether two structs are variants of one layer, and not different steps of a sequence.
    fn is_like(&self, other: &Self) -> bool {
        let (Self::Struct(a), Self::Struct(b)) = (self, other) else { return true };
        let theirs = b.by_segment();
        let common = a.fields.iter().filter(|field| theirs.contains_key(&*field.segment)).count();
        let (ours, theirs) = (a.fields.len(), theirs.len());
        common == ours.min(theirs) || 2 * common > ours + theirs - common
    }

    /// A type that can hold either.
    fn merge(&self, other: &Self) -> Option<Self> {
        Some(match (self, other) {
            _ if self == other => self.clone(),
            (Self::Tensor(a), Self::Tensor(b)) => Self::Tensor(a.merge(*b)?),
            (Self::Vec(a), Self::Vec(b)) => Self::Vec(a.merge(b)?.into()),
            (Self::Numbered(a), Self::Numbered(b)) => Self::Numbered(a.merge(b)?.into()),
            (Self::Struct(a), Self::Struct(b)) => Self::Struct(a.merge(b)?),
            _ => return None,
        })
    }

    /// Whether it holds a tensor of the model's float type.
    pub fn is_generic(&self) -> bool {
        match self {
            Self::Tensor(tensor) => tensor.dtype.is_none(),
            Self::Vec(item) | Self::Numbered(item) | Self::Keyed(item) => item.is_generic(),
            Self::Struct(record) => record.is_generic(),
            Self::Value(_) | Self::LooseValues(_) => false,
        }
    }

    /// The name of the layer that it looks like.
    pub fn layer(&self) -> Option<&'static str> {
        if let Self::Struct(record) = self { record.layer } else { None }
    }
}

impl Tensor {
    fn merge(self, other: Self) -> Option<Self> {
        let rank = self.rank.filter(|_| self.rank == other.rank);
        let merged = Self { rank, ..self };
        (merged == Self { rank, ..other }).then_some(merged)
    }
}

impl Record {
    /// The outermost type, which is a struct whatever the keys are.
    pub fn root(outline: &Node<'_>, loose_values: Vec<String>) -> Self {
        let mut fields = match Type::of(outline, "") {
            Type::Struct(record) => record.fields,
            list => vec![Field::new("", list)],
        };
        if !loose_values.is_empty() {
            fields.push(Field::new("", Type::LooseValues(loose_values)));
        }
        Self { layer: None, fields }
    }

    pub fn is_generic(&self) -> bool {
        self.fields.iter().any(|field| field.ty.is_generic())
    }

    fn by_segment(&self) -> HashMap<&str, &Field> {
        self.fields.iter().map(|field| (&*field.segment, field)).collect()
    }

    fn merge(&self, other: &Self) -> Option<Self> {
        let (ours, theirs) = (self.by_segment(), other.by_segment());
        let merged = self.fields.iter().map(|field| match theirs.get(&*field.segment) {
            Some(other) => Some(Field {
                segment: field.segment.clone(),
                ty: field.ty.merge(&other.ty)?,
                is_optional: field.is_optional || other.is_optional,
            }),
            None => field.optional(),
        });
        let added = other.fields.iter().filter(|field| !ours.contains_key(&*field.segment));
        let fields: Vec<_> = merged.chain(added.map(Field::optional)).collect::<Option<_>>()?;
        // A convolution and a linear layer are different steps, though their keys agree.
        let lost_rank = |field: &Field| matches!(field.ty, Type::Tensor(it) if it.rank.is_none());
        if self.layer.or(other.layer).is_some() && fields.iter().any(lost_rank) {
            return None;
        }
        Some(Self { layer: self.layer.filter(|_| self.layer == other.layer), fields })
    }

    /// The place of each field that `node` has, with the field and its part of `node`.
    pub fn present<'n, 'a>(&self, node: &'n Node<'a>) -> Vec<(usize, &Field, &'n Node<'a>)> {
        let parts: HashMap<_, _> = parts(node).collect();
        let fields = self.fields.iter().enumerate().filter_map(|(place, field)| {
            // Only the root has such a field, and it stands for the root itself.
            let is_whole = field.segment.is_empty() && !matches!(field.ty, Type::Tensor(_));
            Some((place, field, if is_whole { node } else { parts.get(&*field.segment)? }))
        });
        fields.collect()
    }
}

fn is_word(segment: &str) -> bool {
    !segment.is_empty() && outline::index(segment).is_none()
}

fn layer_name(name: &str, fields: &[Field]) -> Option<&'static str> {
    let rank_of = |names: &[&str]| {
        fields.iter().find_map(|field| match field.ty {
            Type::Tensor(tensor) if names.contains(&&*field.segment) => tensor.rank,
            _ => None,
        })
    };
    if rank_of(&["running_mean", "moving_mean", "avg_mean"]).is_some() {
        return Some("BatchNorm");
    }
    let rank = rank_of(&["weight", "gamma", "kernel", "W"])?;
    let has_bias = rank_of(&["bias", "beta", "b"]).is_some();
    if fields.len() > 1 + usize::from(has_bias) {
        return None;
    }
    let is_table = is_embedding(name) || name == "relative_attention_bias";
    Some(match rank {
        1 if has_bias && ["norm", "ln"].iter().any(|n| name.to_lowercase().contains(n)) => {
            "LayerNorm"
        }
        1 => "Norm",
        2 if is_table && !has_bias => "Embedding",
        2 => "Linear",
        3 => "Conv1d",
        4 => "Conv2d",
        5 => "Conv3d",
        _ => return None,
    })
}

/// The Rust type of a plain value, if it has an obvious one.
pub fn of_value(value: &Plain) -> Option<String> {
    Some(match value {
        Plain::Bool(_) => "bool".into(),
        Plain::F32(_) | Plain::F64(_) => "f64".into(),
        Plain::Int(n) if i64::try_from(*n).is_ok() => "i64".into(),
        Plain::Int(n) if u64::try_from(*n).is_ok() => "u64".into(),
        Plain::Huge(_) => "u128".into(),
        Plain::Str(_) => "String".into(),
        Plain::Seq(items) => {
            let mut types = items.iter().map(of_value);
            let first = types.next()??;
            types.all(|ty| ty.as_ref() == Some(&first)).then(|| format!("Vec<{first}>"))?
        }
        _ => return None,
    })
}
