//! Parsing a Flax file into a tree whose arrays are views of the file.

use super::msgpack::{self, Item};
use crate::catalog::View;
use crate::catalog::read::Recipe;
use crate::dtype::{DType, Shape, byte_len};
use crate::error::{Error, Quoted, Result, bail, err};
use crate::format::Budget;
use crate::format::scanner::Scanner;
use crate::limits;
use crate::value::Plain;

/// Flax's extension types.
pub(super) const ARRAY: u8 = 1;
const COMPLEX: u8 = 2;
const NUMPY_SCALAR: u8 = 3;

/// The key that marks a map as one array, which was too long for MessagePack and was cut up.
const CHUNKED: &str = "__msgpack_chunked_array__";

pub(super) enum Node {
    /// A scalar, or a container with nothing but values in it.
    Value(Plain),
    Array(Recipe),
    /// What kind of data it is.
    Unreadable(String),
    /// Any other container, with the name of each item.
    Branch(Vec<(String, Node)>),
}

pub(super) struct Parser<'a, 'b> {
    scanner: &'b mut Scanner<'a>,
    budget: &'a Budget,
    /// The names of the containers around the current place. After an error they stay, to name it.
    path: Vec<String>,
}

impl<'a, 'b> Parser<'a, 'b> {
    /// Parses the item at the scanner's position.
    pub fn parse(scanner: &'b mut Scanner<'a>, budget: &'a Budget) -> Result<Node> {
        let mut parser = Self { scanner, budget, path: Vec::new() };
        parser.node().map_err(|error| error.at(&parser.path.join(".")))
    }

    fn next(&mut self) -> Result<Item> {
        msgpack::next(self.scanner)
    }

    fn node(&mut self) -> Result<Node> {
        match self.next()? {
            Item::Scalar(value) => Ok(Node::Value(value)),
            Item::Bytes(len) => Ok(Node::Value(Plain::Bytes(self.scanner.take(len)?.into()))),
            Item::List(len) => self.container(len, false),
            Item::Map(len) => self.container(len, true),
            Item::Extension { code, len } => self.extension(code, len),
        }
    }

    fn container(&mut self, len: u64, is_map: bool) -> Result<Node> {
        if self.path.len() == limits::NESTING {
            bail!(Limit, "the file is nested more than {} levels deep", limits::NESTING);
        }
        let mut items = Vec::new();
        for index in 0..len {
            self.budget.spend(size_of::<(String, Node)>() as u64)?;
            let name = if is_map { self.name()? } else { index.to_string() };
            self.path.push(name);
            let node = self.node()?;
            items.extend(self.path.pop().map(|name| (name, node)));
        }
        items.shrink_to_fit();
        if items.iter().any(|(name, _)| name == CHUNKED) {
            return join_chunks(items);
        }
        // The outermost container is always taken apart: its names are the file's keys.
        if self.path.is_empty() || items.iter().any(|(_, node)| !matches!(node, Node::Value(_))) {
            return Ok(Node::Branch(items));
        }
        let values = items.into_iter().filter_map(|(name, node)| match node {
            Node::Value(value) => Some((name, value)),
            _ => None,
        });
        Ok(Node::Value(match is_map {
            true => Plain::Map(values.map(|(name, value)| (Plain::Str(name), value)).collect()),
            false => Plain::Seq(values.map(|(_, value)| value).collect()),
        }))
    }

    fn name(&mut self) -> Result<String> {
        match self.next()? {
            Item::Scalar(Plain::Str(name)) => Ok(name),
            Item::Scalar(other) => Ok(other.to_string()),
            _ => bail!(Format, "a map has a key that is neither text nor a number"),
        }
    }

    fn extension(&mut self, code: u8, len: u64) -> Result<Node> {
        let content = self.scanner.skip(len)?;
        self.scanner.position = content.start;
        let node = match code {
            ARRAY | NUMPY_SCALAR => self.array(code == NUMPY_SCALAR)?,
            COMPLEX => match [self.next()?, self.next()?, self.next()?] {
                [Item::List(2), Item::Scalar(real), Item::Scalar(imaginary)] => {
                    Node::Value(Plain::Seq(vec![real, imaginary]))
                }
                _ => bail!(Format, "the complex number is damaged"),
            },
            _ => {
                self.scanner.position = content.end;
                Node::Unreadable(format!("MessagePack extension of type {}", code.cast_signed()))
            }
        };
        if self.scanner.position != content.end {
            bail!(Format, "the file is damaged: this item does not take the {len} bytes it claims");
        }
        Ok(node)
    }

    /// A list of the shape, NumPy's name for the dtype, and the bytes.
    fn array(&mut self, is_scalar: bool) -> Result<Node> {
        let damaged = || err!(Format, "the array's header is damaged");
        let [Item::List(3), Item::List(rank)] = [self.next()?, self.next()?] else {
            return Err(damaged());
        };
        if rank > limits::RANK as u64 {
            bail!(Limit, "a tensor has {rank} axes, and the limit is {}", limits::RANK);
        }
        let shape = (0..rank).map(|_| match self.next()? {
            Item::Scalar(len) => axis_len(&len).ok_or_else(damaged),
            _ => Err(damaged()),
        });
        let shape: Shape = shape.collect::<Result<_>>()?;
        let [Item::Scalar(Plain::Str(name)), Item::Bytes(len)] = [self.next()?, self.next()?]
        else {
            return Err(damaged());
        };
        let Some(dtype) = DType::from_numpy_name(&name) else {
            self.scanner.skip(len)?;
            return Ok(Node::Unreadable(format!("array of dtype {}", Quoted(&name))));
        };
        let needed = byte_len(dtype, &shape)?;
        if len != needed as u64 {
            bail!(Format, "a {dtype} array of shape {shape:?} needs {needed} bytes, and has {len}");
        }
        if is_scalar && shape.is_empty() {
            return Plain::from_element(dtype, self.scanner.take(len)?).map(Node::Value);
        }
        let offset = self.scanner.skip(len)?.start;
        Ok(Node::Array(Recipe::View(View::dense(0, offset, dtype, shape))))
    }
}

/// Beside the mark are `shape` and the flat `chunks`, each a map from `"0"`, `"1"` and so on.
fn join_chunks(items: Vec<(String, Node)>) -> Result<Node> {
    let (mut shape, mut chunks) = (None, None);
    for (name, node) in items {
        match (&*name, node) {
            (CHUNKED, Node::Value(_)) => {}
            ("shape", Node::Value(Plain::Map(axes))) => shape = Some(axes),
            ("chunks", Node::Branch(parts)) => chunks = Some(parts),
            _ => return Err(damaged_chunks("it has an item that Flax does not write")),
        }
    }
    let (shape, chunks) =
        shape.zip(chunks).ok_or_else(|| damaged_chunks("it lacks its shape or its chunks"))?;
    if chunks.len() > limits::FLAX_CHUNKS {
        bail!(Limit, "the array has more than the limit of {} chunks", limits::FLAX_CHUNKS);
    }

    let axes = shape.into_iter().filter_map(|(name, len)| match name {
        Plain::Str(name) => Some((name, len)),
        _ => None,
    });
    let shape: Option<Shape> = in_order(axes)?.map(|len| axis_len(&len)).collect();
    let shape = shape.ok_or_else(|| damaged_chunks("its shape is not one of lengths"))?;
    let mut parts: Vec<Recipe> = Vec::new();
    for chunk in in_order(chunks)? {
        let is_like_the_first =
            |view: &View| parts.first().is_none_or(|it| it.dtype() == view.dtype);
        match chunk {
            Node::Array(Recipe::View(view))
                if view.shape.len() == 1 && is_like_the_first(&view) =>
            {
                parts.push(Recipe::View(view));
            }
            Node::Unreadable(_) => return Ok(chunk),
            _ => return Err(damaged_chunks("its chunks are not flat arrays of one dtype")),
        }
    }
    let flat = Recipe::join(0, parts)?;
    if byte_len(flat.dtype(), &shape)? != byte_len(flat.dtype(), flat.shape())? {
        let count = flat.shape()[0];
        return Err(damaged_chunks(&format!("it has shape {shape:?} and {count} elements")));
    }
    flat.reshaped(&shape).map(Node::Array)
}

/// The items by the numbers that are their names. A writer that sorts keys puts `"10"` before `"2"`.
fn in_order<T>(items: impl IntoIterator<Item = (String, T)>) -> Result<impl Iterator<Item = T>> {
    let mut items: Vec<_> = items.into_iter().map(|(name, it)| (name.parse().ok(), it)).collect();
    items.sort_by_key(|&(number, _)| number);
    if !items.iter().enumerate().all(|(place, &(number, _))| number == Some(place)) {
        return Err(damaged_chunks("its axes or its chunks are not numbered from 0"));
    }
    Ok(items.into_iter().map(|(_, item)| item))
}

fn axis_len(value: &Plain) -> Option<usize> {
    if let Plain::Int(len) = *value { len.try_into().ok() } else { None }
}

fn damaged_chunks(fault: &str) -> Error {
    err!(Format, "the chunked array is damaged: {fault}")
}
