//! `paramtree inspect`.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use indexmap::IndexMap;
use paramtree::{DType, Format, Result};
use serde::Serialize;

use crate::contents::outline::{self, Node, Stored};
use crate::contents::stats::Stats;
use crate::contents::value::Json;
use crate::contents::{Contents, Selection};
use crate::terminal::progress::ProgressBar;
use crate::terminal::table::Align::{Left, Right};
use crate::terminal::table::{Cell, Guide, Table};
use crate::terminal::{self, ACCENT, BAD, BOLD, DIM, NOTE, PLAIN, text};

/// Show a checkpoint's keys, shapes, dtypes, ties and sizes
#[derive(clap::Args)]
#[command(after_help = "\
Layers that are alike share a row, whose size and statistics cover them all.

Examples:
  paramtree inspect model.safetensors
  paramtree inspect gpt2/ --stats --only 'h.0.*'")]
pub struct Inspect {
    /// A file, a shard index or a model's folder
    file: PathBuf,
    /// Read the data too: min, max, mean, NaNs and a histogram
    #[arg(long)]
    stats: bool,
    /// Give each layer its own rows
    #[arg(long, short)]
    all: bool,
    /// Show only this many levels of the tree
    #[arg(long, short, value_name = "LEVELS", value_parser = clap::value_parser!(u8).range(1..))]
    depth: Option<u8>,
    /// Print JSON, with every key
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

/// A tie is listed only under its first key.
type StatsByKey<'a> = HashMap<&'a str, Stats>;

impl Inspect {
    pub fn run(self) -> Result<()> {
        let mut contents = Contents::open(&self.file, &self.selection)?;
        if self.stats {
            contents.expand()?;
        }
        let outline = contents.outline();
        let stats = if self.stats { measure(&contents, &outline)? } else { HashMap::new() };
        let report = Report::new(&contents, &outline, &stats);
        if self.json {
            return terminal::print_json(&report);
        }

        let mut rows = Vec::new();
        self.add_rows(&[&outline], None, self.depth.unwrap_or(u8::MAX), &mut rows);
        let mut sections = vec![report.heading(&contents.name)];
        if !rows.is_empty() {
            sections.push(size_table(&rows, report.bytes).to_string());
        }
        if !stats.is_empty() {
            sections.push(stats_table(&rows, &stats).to_string());
        }
        sections.extend(Some(report.notes()).filter(|notes| !notes.is_empty()));
        terminal::print(&sections.join("\n"))
    }

    /// Adds rows for the children of `parents`, which are alike. The root has no `margin`.
    fn add_rows<'n, 'a>(
        &self,
        parents: &[&'n Node<'a>],
        margin: Option<&str>,
        levels: u8,
        rows: &mut Vec<Row<'n, 'a>>,
    ) {
        let groups = self.groups(parents);
        let last = groups.len().saturating_sub(1);
        for (place, (mut label, mut nodes)) in groups.into_iter().enumerate() {
            // A node with one row below it shares that row.
            while let [(name, only)] = &mut self.groups(&nodes)[..] {
                label = format!("{label}.{name}");
                nodes = std::mem::take(only);
            }
            let (first, rest) = if place == last { ("└ ", "  ") } else { ("├ ", "│ ") };
            let guide = margin.map_or_else(Guide::default, |margin| Guide {
                first: format!("{margin}{first}"),
                rest: format!("{margin}{rest}"),
            });
            let is_open = levels > 1 && !nodes[0].children().is_empty();
            rows.push(Row { guide: guide.clone(), label, nodes: nodes.clone(), is_open });
            if is_open {
                self.add_rows(&nodes, Some(&guide.rest), levels - 1, rows);
            }
        }
    }

    /// The children of `parents` under their labels, with numbered ones that are alike as one.
    fn groups<'n, 'a>(&self, parents: &[&'n Node<'a>]) -> Vec<(String, Vec<&'n Node<'a>>)> {
        let (children, hasher) = (parents[0].children(), RandomState::new());
        let mut groups = IndexMap::<_, Vec<usize>>::new();
        for (place, (name, child)) in children.iter().enumerate() {
            let folds = !self.all && outline::index(name).is_some();
            let likeness = if folds { Ok(fingerprint(child, &hasher)) } else { Err(place) };
            groups.entry(likeness).or_default().push(place);
        }
        let group = |places: Vec<usize>| {
            let mut indices: Vec<_> =
                places.iter().filter_map(|&at| outline::index(children[at].0)).collect();
            indices.sort_unstable();
            let label = match indices[..] {
                [] => text::key(children[places[0]].0),
                _ => text::indices(&indices),
            };
            let nodes = parents.iter().flat_map(|p| places.iter().map(|&at| &p.children()[at].1));
            (label, nodes.collect())
        };
        groups.into_values().map(group).collect()
    }
}

/// The same for two nodes that would print the same rows.
fn fingerprint(node: &Node<'_>, hasher: &RandomState) -> u64 {
    match node {
        Node::Tensor(it) => {
            hasher.hash_one((0, it.tensor.dtype(), it.tensor.shape(), it.alias_of()))
        }
        Node::Value(value) => hasher.hash_one((1, value.to_string())),
        Node::Branch(children) => {
            let children = children.iter().map(|(name, child)| (name, fingerprint(child, hasher)));
            hasher.hash_one((2, children.collect::<Vec<_>>()))
        }
    }
}

fn measure<'a>(contents: &Contents, outline: &Node<'a>) -> Result<StatsByKey<'a>> {
    contents.check_limit()?;
    let mut bar = ProgressBar::new("reading", outline.bytes());
    let mut all = HashMap::new();
    for Stored { key, tensor, .. } in outline.distinct() {
        let stats: &mut Stats = all.entry(key).or_default();
        for chunk in contents.chunks(key, tensor)? {
            let values = chunk?.into_floats();
            bar.advance(values.len() * tensor.dtype().size() / tensor.dtype().block_len());
            stats.add(&Stats::of(values));
        }
    }
    Ok(all)
}

/// One line of the tree, which stands for one node of each layer that was folded into it.
struct Row<'n, 'a> {
    guide: Guide,
    label: String,
    nodes: Vec<&'n Node<'a>>,
    /// Its children have rows too.
    is_open: bool,
}

impl Row<'_, '_> {
    fn label(&self) -> Cell {
        Cell::new(&self.label, if self.nodes[0].children().is_empty() { PLAIN } else { BOLD })
    }

    /// Adds the row, with `cells` unless it has no data of its own.
    fn add_to(&self, table: &mut Table, cells: impl FnOnce() -> Vec<Cell>) {
        let remark = match self.nodes[0] {
            Node::Tensor(stored) => {
                stored.alias_of().map(|key| format!("tied to {}", text::key(key)))
            }
            Node::Value(value) => Some(format!("= {value}")),
            Node::Branch(_) => None,
        };
        match remark {
            Some(remark) => table.remark(self.guide.clone(), self.label(), Cell::new(remark, NOTE)),
            None => table.branch(self.guide.clone(), self.label(), cells()),
        }
    }
}

fn size_table(rows: &[Row<'_, '_>], total: u64) -> Table {
    let columns = [("dtype", Left), ("shape", Left), ("size", Right), ("", Right), ("share", Left)];
    let mut table = Table::new("key", &columns);
    for row in rows {
        row.add_to(&mut table, || {
            let bytes = row.nodes.iter().map(|node| node.bytes()).sum();
            let share = text::share(bytes, total);
            let (dtype, shape) = match row.nodes[0] {
                Node::Tensor(it) => {
                    (it.tensor.dtype().to_string(), format!("{:?}", it.tensor.shape()))
                }
                _ => Default::default(),
            };
            vec![
                Cell::new(dtype, DIM),
                text::cut(&shape, 28).into(),
                text::bytes(bytes).into(),
                Cell::new(text::percent(share), DIM),
                Cell::new(text::bar(share, 8), ACCENT),
            ]
        });
    }
    table
}

fn stats_table(rows: &[Row<'_, '_>], stats: &StatsByKey<'_>) -> Table {
    let numbers = ["min", "max", "mean", "NaN", "inf"].map(|name| (name, Right));
    let mut table = Table::new("key", &[&numbers[..], &[("histogram", Left)]].concat());
    for row in rows {
        row.add_to(&mut table, || {
            if row.is_open {
                return Vec::new();
            }
            let mut all = Stats::default();
            let tensors = row.nodes.iter().flat_map(|node| node.tensors());
            tensors.filter_map(|stored| stats.get(stored.key)).for_each(|stats| all.add(stats));

            let mut cells: Vec<Cell> = match &all.finite {
                Some(finite) => {
                    [finite.min, finite.max, finite.mean].map(|x| text::number(x).into()).into()
                }
                None => ["-"; 3].map(|dash| Cell::new(dash, DIM)).into(),
            };
            let flagged =
                |count: u64| Cell::new(count.to_string(), if count > 0 { BAD } else { DIM });
            cells.extend([all.nan, all.infinite].map(flagged));
            let histogram = all.finite.map(|finite| text::sparkline(&finite.histogram()));
            cells.push(Cell::new(histogram.unwrap_or_default().trim_end(), ACCENT));
            cells
        });
    }
    table
}

#[derive(Serialize)]
struct Report<'a> {
    format: &'static str,
    /// A tie counts once, here and in `bytes`.
    elements: u64,
    bytes: u64,
    tensors: Vec<TensorReport<'a>>,
    values: BTreeMap<&'a str, Json<'a>>,
    settings: BTreeMap<&'a str, Json<'a>>,
    metadata: &'a BTreeMap<String, String>,
    /// The type of each key that cannot be read.
    skipped: &'a BTreeMap<String, String>,
    /// Those of them that are or hold tensor data.
    unreadable: &'a BTreeMap<String, String>,
}

#[derive(Serialize)]
struct TensorReport<'a> {
    key: &'a str,
    dtype: DType,
    shape: &'a [usize],
    bytes: usize,
    tied_to: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stats: Option<&'a Stats>,
}

impl<'a> Report<'a> {
    fn new(contents: &'a Contents, outline: &Node<'a>, stats: &'a StatsByKey<'_>) -> Self {
        let describe = |stored: &Stored<'a>| TensorReport {
            key: stored.key,
            dtype: stored.tensor.dtype(),
            shape: stored.tensor.shape(),
            bytes: stored.tensor.byte_len(),
            tied_to: stored.alias_of(),
            stats: stats.get(stored.tie.unwrap_or(stored.key)),
        };
        Self {
            format: match contents.checkpoint.format() {
                Format::Safetensors => "safetensors",
                Format::Torch => "torch",
                Format::TorchLegacy => "torch-legacy",
                Format::Npy => "npy",
                Format::Npz => "npz",
                Format::Pickle => "pickle",
                Format::Gguf => "gguf",
                Format::Hdf5 => "hdf5",
                Format::Flax => "flax",
                Format::Onnx => "onnx",
                _ => "other",
            },
            elements: outline.distinct().map(|stored| stored.tensor.len() as u64).sum(),
            bytes: outline.bytes(),
            tensors: outline.tensors().iter().map(describe).collect(),
            values: contents.dict.plain_values().map(|(key, value)| (key, Json(value))).collect(),
            settings: contents.settings.iter().map(|(key, it)| (&**key, Json(it))).collect(),
            metadata: contents.checkpoint.metadata(),
            skipped: &contents.skipped,
            unreadable: &contents.unreadable,
        }
    }

    fn heading(&self, name: &str) -> String {
        let tensors = text::count(self.tensors.len() as u64, "tensor");
        let (elements, bytes) = (text::count(self.elements, "element"), text::bytes(self.bytes));
        format!("{BOLD}{name}{BOLD:#}\n{}, {tensors}, {elements}, {bytes}\n", self.format)
    }

    fn notes(&self) -> String {
        let width = terminal::width();
        let metadata =
            self.metadata.iter().map(|(name, text)| format!("metadata: {name} = {text}"));
        let objects = self.skipped.iter().filter(|(key, _)| !self.unreadable.contains_key(*key));
        let mut alike = IndexMap::<_, Vec<_>>::new();
        for (key, Json(value)) in &self.settings {
            alike.entry(value.to_string()).or_default().push(&**key);
        }
        let settings = alike.into_iter().flat_map(|(value, keys)| {
            outline::fold(keys).into_iter().map(move |keys| format!("setting: {keys} = {value}"))
        });
        let mut notes: String = metadata
            .chain(settings)
            .chain(objects.map(|(key, kind)| format!("not read: {key}, a {kind}")))
            .map(|note| text::cut(&text::escape(&note), width) + "\n")
            .collect();
        for (key, kind) in self.unreadable {
            let (key, kind) = (text::key(key), text::key(kind));
            notes += &text::wrap(&format!("unreadable: {key}, a {kind}"), width, 2);
        }

        // A folded row does not tell which of its layers is at fault.
        let is_faulty = |it: &&TensorReport<'_>| it.stats.is_some_and(|s| s.nan + s.infinite > 0);
        let faulty = outline::fold(self.tensors.iter().filter(is_faulty).map(|it| it.key));
        if !faulty.is_empty() {
            notes += &text::wrap(&format!("not finite: {}", faulty.join(", ")), width, 2);
        }
        notes
    }
}
