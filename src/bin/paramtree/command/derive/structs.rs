//! The distinct structs of a type, and what they and their fields are called.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use super::names::{self, Scope};
use super::types::{Field, Record, Type};
use crate::contents::outline::{self, Node};

/// In the order in which a walk meets them, so the root is first.
pub struct Structs<'a>(IndexMap<&'a Record, Struct<'a>>);

#[derive(Default)]
pub struct Struct<'a> {
    pub name: String,
    pub fields: Vec<String>,
    /// For each field that is a tensor or a layer, the shapes that it or its weight has.
    pub shapes: Vec<IndexSet<&'a [usize]>>,
    /// The words for each place where it is used.
    uses: IndexSet<String>,
    /// The words for the nodes above the first of them, the nearest last.
    parents: Vec<String>,
}

impl<'a> Structs<'a> {
    pub fn new(root: &'a Record, outline: &Node<'a>, root_name: &str) -> Self {
        let mut structs = Self(IndexMap::new());
        structs.add(root, outline, &mut vec![names::words(root_name)]);
        structs.name_types(root_name);
        for place in 0..structs.0.len() {
            structs.0[place].fields = structs.name_fields(structs.0.keys()[place]);
        }
        structs
    }

    pub fn get(&self, record: &Record) -> &Struct<'a> {
        &self.0[record]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a Record, &Struct<'a>)> {
        self.0.iter().map(|(record, named)| (*record, named))
    }

    /// `path` has the words for each node down to this one.
    fn add(&mut self, record: &'a Record, node: &Node<'a>, path: &mut Vec<String>) {
        let (own, parents) = path.split_last().expect("the root has a name");
        let entry = self.0.entry(record);
        let at = entry.index();
        let shapes = || vec![IndexSet::new(); record.fields.len()];
        let new = || Struct { shapes: shapes(), parents: parents.into(), ..Struct::default() };
        entry.or_insert_with(new).uses.insert(own.clone());

        for (place, field, part) in record.present(node) {
            if matches!(field.ty, Type::Tensor(_)) || field.ty.layer().is_some() {
                let shapes = part.tensors().into_iter().map(|stored| stored.tensor.shape());
                self.0[at].shapes[place].extend(shapes.max_by_key(|shape| shape.len()));
            }
            path.push(words_for(field, &path[path.len() - 1]));
            self.add_within(&field.ty, part, path);
            path.pop();
        }
    }

    fn add_within(&mut self, ty: &'a Type, node: &Node<'a>, path: &mut Vec<String>) {
        match ty {
            Type::Struct(record) => self.add(record, node, path),
            Type::Vec(item) | Type::Numbered(item) => {
                let last = path.len() - 1;
                path[last] = names::singular(&path[last]);
                node.children().iter().for_each(|(_, child)| self.add_within(item, child, path));
            }
            _ => {}
        }
    }

    fn name_types(&mut self, root_name: &str) {
        let mut scope = Scope::default();
        self.0[0].name = scope.claim(root_name, "");
        let mut rivals = IndexMap::<_, Vec<_>>::new();
        for (place, (record, found)) in self.iter().enumerate().skip(1) {
            rivals.entry(plain_name(record, found)).or_default().push(place);
        }
        for (name, places) in rivals {
            let options = self.qualified(&name, &places).find(|options| {
                let is_usable = |name: &String| name != root_name && !names::is_reserved_type(name);
                options.iter().all(is_usable)
                    && HashSet::<_>::from_iter(options).len() == places.len()
            });
            let fallback = match name {
                _ if name == root_name => format!("Inner{name}"),
                _ if names::is_reserved_type(&name) => name + "Part",
                _ => name,
            };
            for (n, &place) in places.iter().enumerate() {
                let name = options.as_ref().map_or(&fallback, |options| &options[n]);
                self.0[place].name = scope.claim(name, "");
            }
        }
    }

    /// Ways to name the structs that all want `name`, from the plainest on.
    fn qualified(&self, name: &str, places: &[usize]) -> impl Iterator<Item = Vec<String>> {
        let records: Vec<_> = places.iter().map(|&place| self.0.keys()[place]).collect();
        let by_words = |pick: &dyn for<'s> Fn(&'s Struct<'a>) -> Option<&'s String>| {
            let words = places.iter().map(|&place| pick(&self.0[place]).map(|it| names::camel(it)));
            let join = |word: String| if word.ends_with(name) { word } else { word + name };
            words.map(|word| join(word.unwrap_or_default())).collect::<Vec<_>>()
        };
        let mut ways = vec![vec![name.to_owned(); places.len()]];
        if records.len() > 1 {
            ways.push(records.iter().map(|record| with_form(name, record)).collect());
            ways.push(records.iter().map(|record| with_options(name, record)).collect());
        }
        ways.push(by_words(&|found| found.uses.first()));
        ways.extend((0..4).map(|up| by_words(&|found| found.parents.iter().nth_back(up))));
        ways.into_iter()
    }

    fn name_fields(&self, record: &Record) -> Vec<String> {
        let wanted: Vec<_> = record.fields.iter().map(|field| self.field_name(field)).collect();
        // A field that needs no `rename` has the first claim to its name.
        let mut places: Vec<_> = (0..wanted.len()).collect();
        places.sort_by_key(|&place| wanted[place] != record.fields[place].segment);
        let (mut scope, mut names) = (Scope::default(), wanted.clone());
        places.into_iter().for_each(|place| names[place] = scope.claim(&wanted[place], "_"));
        names
    }

    fn field_name(&self, field: &Field) -> String {
        let kind = match &field.ty {
            Type::Struct(record) => record.layer.unwrap_or(&self.get(record).name),
            Type::Vec(_) | Type::Numbered(_) => "layers",
            Type::Value(_) => "value",
            Type::LooseValues(_) => "values",
            Type::Tensor(_) | Type::Keyed(_) => "tensor",
        };
        match outline::index(&field.segment) {
            Some(_) if matches!(&field.ty, Type::Struct(record) if lead(record).is_some()) => {
                names::snake(kind.strip_suffix("Layer").unwrap_or(kind), "layer")
            }
            Some(index) if matches!(&field.ty, Type::Struct(record) if record.layer.is_none()) => {
                format!("item_{index}")
            }
            Some(index) => format!("{}_{index}", names::words(kind)),
            None => names::snake(unnumbered(&field.segment), &names::snake(kind, "part")),
        }
    }
}

/// `name` with what sets a struct apart from others like it: `LinearNoBias`, `State2d`.
fn with_form(name: &str, record: &Record) -> String {
    let tensors = record.fields.iter().filter_map(|field| match field.ty {
        Type::Tensor(tensor) => Some(tensor),
        _ => None,
    });
    match tensors.filter_map(|tensor| tensor.rank).max() {
        Some(rank) if record.layer.is_none() => format!("{name}{rank}d"),
        _ if record.fields.len() == 1 && record.layer.is_some() => format!("{name}NoBias"),
        _ => name.into(),
    }
}

/// Also tells a layer whose bias may be absent from one that has it: `LinearOptionalBias`.
fn with_options(name: &str, record: &Record) -> String {
    let is_optional = record.layer.is_some() && record.fields.iter().any(|field| field.is_optional);
    with_form(name, record) + if is_optional { "OptionalBias" } else { "" }
}

/// `classifier` for `classifier.1`.
fn unnumbered(segment: &str) -> &str {
    let parts = segment.rsplit_once('.').filter(|(_, last)| outline::index(last).is_some());
    parts.map_or(segment, |(name, _)| name)
}

/// The one part of a struct that is more than a basic layer, if it has exactly one.
fn lead(record: &Record) -> Option<String> {
    let is_compound = |field: &&Field| matches!(&field.ty, Type::Struct(it) if it.layer.is_none());
    match record.fields.iter().filter(is_compound).collect::<Vec<_>>()[..] {
        [only] => Some(names::words(&only.segment)).filter(|words| !words.is_empty()),
        _ => None,
    }
}

/// What to call the node of `field`, given what its parent is called.
fn words_for(field: &Field, parent: &str) -> String {
    match (names::words(unnumbered(&field.segment)), &field.ty) {
        // BERT's `attention.self`.
        (words, _) if words == "self" => format!("self_{parent}"),
        (words, _) if !words.is_empty() => words,
        (_, Type::Struct(record)) => match (lead(record), outline::index(&field.segment)) {
            (Some(lead), _) => format!("{lead}_layer"),
            (None, Some(_)) => names::singular(parent) + "_item",
            (None, None) => "part".into(),
        },
        _ => "layers".into(),
    }
}

/// The name that a struct gets if no other wants it.
fn plain_name(record: &Record, found: &Struct<'_>) -> String {
    if let Some(layer) = record.layer {
        return layer.into();
    }
    let first = &found.uses[0];
    // `layer1` and `layer2` are a `Layer`, and `self_attention` and `cross_attention` an `Attention`.
    let stem =
        |words: &'_ str| words.trim_end_matches(|c: char| !c.is_ascii_alphabetic()).to_owned();
    let mut shared: Vec<_> = stem(first).split('_').map(str::to_owned).collect();
    for other in found.uses.iter().skip(1).map(|words| stem(words)) {
        let same = shared.iter().rev().zip(other.rsplit('_')).take_while(|(a, b)| a == b).count();
        shared.drain(..shared.len() - same);
    }
    let layers: Option<Vec<_>> = record.fields.iter().map(|field| field.ty.layer()).collect();
    let name = match layers.as_deref() {
        _ if found.uses.len() == 1 => names::camel(first),
        _ if !shared.is_empty() => names::camel(&shared.join("_")),
        // Its places have nothing in common, so say what it holds.
        Some([_]) => names::camel(&record.fields[0].segment),
        Some([a, b]) if a != b => {
            let name = |field: &Field, layer: &str| match names::camel(&field.segment) {
                own if own.is_empty() => layer.to_owned(),
                own => own,
            };
            name(&record.fields[0], a) + &name(&record.fields[1], b)
        }
        _ => names::camel(first),
    };
    match &*name {
        "" => "Part".into(),
        "Attn" => "Attention".into(),
        "SelfAttn" => "SelfAttention".into(),
        _ => name,
    }
}
