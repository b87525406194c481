//! Keys as a tree.

use std::collections::HashMap;

use indexmap::IndexMap;
use paramtree::{AnyTensor, Plain, StateDict, layers};

use crate::terminal::text;

/// Below this many levels the rest of a key is one name, so no file can exhaust the stack.
const DEEPEST: usize = 16;

#[derive(Clone)]
pub enum Node<'a> {
    Tensor(Stored<'a>),
    Value(&'a Plain),
    /// A key that is also the prefix of others is the child `""` of that prefix. An
    /// [irregular](is_irregular) key is a child of the root, under its whole name.
    Branch(Vec<(&'a str, Node<'a>)>),
}

#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub key: &'a str,
    pub tensor: &'a AnyTensor,
    /// The first key of its tie, which may be its own.
    pub tie: Option<&'a str>,
}

impl<'a> Stored<'a> {
    /// The other key under which its data is counted.
    pub fn alias_of(&self) -> Option<&'a str> {
        self.tie.filter(|&first| first != self.key)
    }
}

impl<'a> Node<'a> {
    pub(super) fn new(
        dict: &'a StateDict,
        values: impl Iterator<Item = (&'a str, &'a Plain)>,
        guess_order: bool,
    ) -> Self {
        let ties: HashMap<_, _> =
            dict.ties().flat_map(|(alias, first)| [(alias, first), (first, first)]).collect();
        let tensors = dict.iter().map(|(key, tensor)| {
            (key, Self::Tensor(Stored { key, tensor, tie: ties.get(key).copied() }))
        });
        let values = values.map(|(key, value)| (key, Self::Value(value)));
        let leaves: Vec<_> = tensors.chain(values).collect();
        let keys = leaves.iter().map(|&(key, _)| key);
        let order = if guess_order { layers::guess_order(keys) } else { layers::order(keys) };
        Self::branch(order.into_iter().map(|n| leaves[n].clone()).collect(), 1)
    }

    fn branch(leaves: Vec<(&'a str, Self)>, depth: usize) -> Self {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for (key, leaf) in leaves {
            let parts = key.split_once('.').filter(|_| depth < DEEPEST && !is_irregular(key));
            let (name, rest) = parts.unwrap_or((key, ""));
            groups.entry(name).or_default().push((rest, leaf));
        }
        let child = |(name, mut group): (_, Vec<_>)| match group[..] {
            [("", _)] => (name, group.remove(0).1),
            _ => (name, Self::branch(group, depth + 1)),
        };
        Self::Branch(groups.into_iter().map(child).collect())
    }

    pub fn children(&self) -> &[(&'a str, Self)] {
        if let Self::Branch(children) = self { children } else { &[] }
    }

    /// The indices of its children, if it has some and all are numbered.
    pub fn indices(&self) -> Option<Vec<usize>> {
        let indices = self.children().iter().map(|(name, _)| index(name));
        indices.collect::<Option<Vec<_>>>().filter(|indices| !indices.is_empty())
    }

    /// The tensors at or below it, in order.
    pub fn tensors(&self) -> Vec<Stored<'a>> {
        match self {
            Self::Tensor(stored) => vec![*stored],
            _ => self.children().iter().flat_map(|(_, child)| child.tensors()).collect(),
        }
    }

    /// The same without aliases, so that a tie counts once.
    pub fn distinct(&self) -> impl Iterator<Item = Stored<'a>> {
        self.tensors().into_iter().filter(|stored| stored.alias_of().is_none())
    }

    pub fn bytes(&self) -> u64 {
        self.distinct().map(|stored| stored.tensor.byte_len() as u64).sum()
    }
}

/// Whether a key has an empty segment, as `a..b` and the empty key do.
pub fn is_irregular(key: &str) -> bool {
    key.split('.').any(str::is_empty)
}

/// The number that a list would print as `name`.
pub fn index(name: &str) -> Option<usize> {
    name.parse::<u32>().ok().filter(|index| index.to_string() == name).map(|index| index as usize)
}

/// Keys fit to show, with those that differ only in their first index as one: `h.{0..11}.bias`.
pub fn fold<'k>(keys: impl IntoIterator<Item = &'k str>) -> Vec<String> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for key in keys {
        let mut start = 0;
        let numbered = key.split('.').find_map(|name| {
            let (before, after) = (&key[..start], &key[start + name.len()..]);
            start += name.len() + 1;
            Some((before, index(name)?, after))
        });
        match numbered {
            Some((before, index, after)) => {
                groups.entry((before, Some(after))).or_default().push(index)
            }
            None => drop(groups.insert((key, None), Vec::new())),
        }
    }
    let show = |((before, after), mut indices): ((&str, Option<&str>), Vec<_>)| {
        indices.sort_unstable();
        let rest = after.map(|after| text::indices(&indices) + after).unwrap_or_default();
        text::key(&format!("{before}{rest}"))
    };
    groups.into_iter().map(show).collect()
}
