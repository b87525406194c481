//! Random trees, each with a record of what it must hold that the library had no part in.

use std::collections::BTreeMap;

use paramtree::{AnyTensor, DType, Device, DeviceResident, KeyPath, Leaf, Param, Result, Shared};
use paramtree::{Tensor, Visitor};

use crate::MIB;
use crate::random::Random;

#[derive(DeviceResident, Clone)]
pub enum Node {
    Buffer(AnyTensor),
    Weight(Param<f32>),
    Maybe(Option<Box<Node>>),
    List(Vec<Node>),
    Map(BTreeMap<String, Node>),
    Tied(#[resident(shared)] Shared<Node>),
    Block(Box<Block>),
}

#[derive(DeviceResident, Clone)]
pub struct Block {
    #[resident(rename = "h")]
    body: Node,
    #[resident(transient)]
    cache: AnyTensor,
    #[resident(keep_on_host)]
    table: AnyTensor,
    #[resident(persistent)]
    state: State,
}

type State = (u64, Option<String>, Vec<i8>);

/// What to build. The same recipe always gives the same tree.
#[derive(Clone, Copy)]
pub struct Recipe {
    pub seed: u64,
    /// Leaves out the dtypes that `.npz` lacks.
    pub for_numpy: bool,
    /// Lets a few tensors span several chunks of 1 MiB.
    pub large: bool,
}

#[derive(Clone)]
pub struct Sample {
    pub tree: Vec<Node>,
    /// In the order of a walk, and a tie once.
    leaves: Vec<Record>,
    states: Vec<State>,
}

#[derive(Clone, PartialEq)]
struct Record {
    path: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
    grad: Option<Vec<u8>>,
}

impl Recipe {
    pub fn small(seed: u64) -> Self {
        Self { seed, for_numpy: false, large: false }
    }

    pub fn filled(self) -> Result<Sample> {
        self.build(false)
    }

    /// The tree without gradients, and without all that a checkpoint brings.
    pub fn blank(self) -> Result<Sample> {
        self.build(true)
    }

    fn build(self, blank: bool) -> Result<Sample> {
        let sample = Sample { tree: Vec::new(), leaves: Vec::new(), states: Vec::new() };
        let random = Random(self.seed);
        let mut builder = Builder { recipe: self, blank, random, ties: Vec::new(), sample };
        for n in 0..=builder.random.below(5) {
            let node = builder.node(n.to_string(), 3)?;
            builder.sample.tree.push(node);
        }
        Ok(builder.sample)
    }
}

impl Sample {
    /// Checks every path, dtype, shape and bit. A tie that has come apart shows as one leaf more.
    #[track_caller]
    pub fn assert_whole(&self) {
        let mut found = Found::default();
        self.tree.accept(&mut found).unwrap();
        for (found, wanted) in found.leaves.iter().zip(&self.leaves) {
            assert!(found == wanted, "`{}` differs, or is at `{}`", wanted.path, found.path);
        }
        assert_eq!(found.leaves.len(), self.leaves.len());
        assert_eq!(found.states, self.states);
    }

    #[track_caller]
    pub fn assert_on(&self, device: Device) {
        let check = |path: &KeyPath, leaf: Leaf<'_>| {
            let here = leaf.device();
            let is_right = if leaf.is_kept_on_host() { here.is_host() } else { here == device };
            assert!(is_right, "`{path}` is on {here}, after a move to {device}");
            assert!(leaf.grad().is_none_or(|grad| grad.device() == here));
            Ok(())
        };
        self.tree.for_each_leaf(check).unwrap();
    }

    /// The same record, for a tree that should equal this one.
    pub fn with_tree(&self, tree: Vec<Node>) -> Self {
        Self { tree, leaves: self.leaves.clone(), states: self.states.clone() }
    }
}

#[derive(Default)]
struct Found {
    leaves: Vec<Record>,
    states: Vec<State>,
}

impl Visitor for Found {
    fn visit(&mut self, path: &KeyPath, leaf: Leaf<'_>) -> Result<()> {
        self.leaves.push(Record {
            path: path.to_string(),
            dtype: leaf.dtype(),
            shape: leaf.shape().into(),
            bytes: leaf.to_bytes()?,
            grad: leaf.grad().map(AnyTensor::to_bytes).transpose()?,
        });
        Ok(())
    }

    fn visit_value(&mut self, _: &KeyPath, value: paramtree::Value<'_>) -> Result<()> {
        self.states.push(serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap());
        Ok(())
    }
}

struct Builder {
    recipe: Recipe,
    blank: bool,
    random: Random,
    ties: Vec<Shared<Node>>,
    sample: Sample,
}

impl Builder {
    fn node(&mut self, path: String, depth: usize) -> Result<Node> {
        let below = depth.saturating_sub(1);
        Ok(match self.random.below(if depth == 0 { 3 } else { 10 }) {
            0 => self.weight(path)?,
            1 if !self.ties.is_empty() => {
                Node::Tied(self.ties[self.random.below(self.ties.len())].clone())
            }
            1..=3 => Node::Buffer(self.any_tensor(path, self.blank)?),
            4 if self.random.one_in(2) => Node::Maybe(None),
            4 => Node::Maybe(Some(self.node(path, below)?.into())),
            5 => {
                let items =
                    (0..self.random.below(6)).map(|n| self.node(format!("{path}.{n}"), below));
                Node::List(items.collect::<Result<_>>()?)
            }
            6 => {
                let entries = (0..self.random.below(6)).map(|n| {
                    let key = format!("{n}{}", self.random.pick(&["w", "é", " b", "x.y", "\"q"]));
                    Ok((key.clone(), self.node(format!("{path}.{key}"), below)?))
                });
                Node::Map(entries.collect::<Result<_>>()?)
            }
            7 | 8 => {
                let shared = Shared::new(self.node(path, below)?);
                self.ties.push(shared.clone());
                Node::Tied(shared)
            }
            _ => Node::Block(self.block(&path, below)?.into()),
        })
    }

    fn block(&mut self, path: &str, depth: usize) -> Result<Block> {
        let body = self.node(format!("{path}.h"), depth)?;
        let cache = self.any_tensor(format!("{path}.cache"), false)?;
        let table = self.any_tensor(format!("{path}.table"), self.blank)?;
        let name = self.random.pick(&[None, Some(""), Some("größe\n")]).map(String::from);
        let state = (self.random.next(), name, vec![-3; self.random.below(3)]);
        self.sample.states.push(state.clone());
        Ok(Block { body, cache, table, state: if self.blank { State::default() } else { state } })
    }

    fn weight(&mut self, path: String) -> Result<Node> {
        let value = self.tensor(path, DType::F32, self.blank)?;
        let mut weight = Param::from(Tensor::try_from(value)?);
        let (has_grad, grad) = (self.random.one_in(2), self.random.bytes(weight.byte_len(), !0));
        if has_grad && !self.blank {
            let tensor = AnyTensor::from_bytes(DType::F32, weight.shape(), &grad)?;
            weight.set_grad(Tensor::try_from(tensor)?)?;
            self.sample.leaves.last_mut().unwrap().grad = Some(grad);
        }
        Ok(Node::Weight(weight))
    }

    fn any_tensor(&mut self, path: String, lazy: bool) -> Result<AnyTensor> {
        let dtype = match self.random.pick(&DType::ALL[..=DType::Bool as usize]) {
            DType::BF16 | DType::F8E4M3 | DType::F8E5M2 if self.recipe.for_numpy => DType::F16,
            dtype => dtype,
        };
        self.tensor(path, dtype, lazy)
    }

    /// Its bits are random, so floats get NaNs of every kind.
    fn tensor(&mut self, path: String, dtype: DType, lazy: bool) -> Result<AnyTensor> {
        let shape: Vec<_> = if self.recipe.large && self.random.one_in(16) {
            vec![
                self.random.pick(&[MIB / 2, MIB, 2 * MIB]) / dtype.size() + self.random.below(3)
                    - 1,
            ]
        } else {
            (0..self.random.below(5)).map(|_| self.random.pick(&[0, 1, 1, 2, 3, 4, 7, 8])).collect()
        };
        let len = shape.iter().product::<usize>() * dtype.size();
        let bytes = self.random.bytes(len, if dtype == DType::Bool { 1 } else { !0 });
        let tensor = match lazy {
            true => AnyTensor::lazy(dtype, &shape),
            false => AnyTensor::from_bytes(dtype, &shape, &bytes)?,
        };
        self.sample.leaves.push(Record { path, dtype, shape, bytes, grad: None });
        Ok(tensor)
    }
}
