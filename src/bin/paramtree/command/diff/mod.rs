//! `paramtree diff`.

mod compare;

use std::fmt::Display;
use std::path::PathBuf;

use indexmap::IndexMap;
use paramtree::{Checkpoint, Error, Result};

use self::compare::{Comparison, Mismatch, Pair, Tolerance};
use crate::contents::numbers::Number;
use crate::contents::{self, Contents, Selection, outline};
use crate::terminal::table::{Align, Cell, Table};
use crate::terminal::{self, BAD, BOLD, DIM, GOOD, text};

/// The rows that a section shows without `--all`.
const ROWS: usize = 10;

/// Compare two checkpoints: keys, shapes and the largest differences
#[derive(clap::Args)]
#[command(after_help = "\
Numbers agree if |a - b| <= atol + rtol * |b|, or if both are NaN. Without a
tolerance, the dtypes must agree too.

Keys are chosen in both files. If only one has the subtree of --select, that is
compared with the whole of the other.

The exit status is 0 if A and B are equal, 1 if they differ, and 2 on trouble.
Tensor data that cannot be read is trouble, unless its key is left out.

Examples:
  paramtree diff pytorch_model.bin model.safetensors
  paramtree diff reference.npz port.npz --atol 1e-5 --rtol 1e-3")]
pub struct Diff {
    /// A file, a shard index or a model's folder
    a: PathBuf,
    /// Another, of any format
    b: PathBuf,
    /// The absolute tolerance
    #[arg(long, value_parser = tolerance, allow_negative_numbers = true)]
    atol: Option<f64>,
    /// The tolerance relative to the numbers of B
    #[arg(long, value_parser = tolerance, allow_negative_numbers = true)]
    rtol: Option<f64>,
    /// List every difference, and not only the first ten of each kind
    #[arg(long, short)]
    all: bool,
    /// Print JSON, with every difference
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|x: &f64| x.is_finite() && *x >= 0.0);
    number.ok_or("write a number that is not negative, such as 1e-5")
}

impl Diff {
    /// Tells whether the two are equal.
    pub fn run(self) -> Result<bool> {
        let [a, b] = self.open()?;
        for side in [&a, &b] {
            side.check_readable()?;
            side.check_limit()?;
        }
        let tolerance = self.atol.or(self.rtol).map(|_| Tolerance {
            absolute: self.atol.unwrap_or(0.0),
            relative: self.rtol.unwrap_or(0.0),
        });
        let comparison = Comparison::new(&a, &b, tolerance)?;
        if let Some(skipped) = contents::describe_skipped(&comparison.skipped) {
            if comparison.equal {
                return Err(Error::other(format!(
                    "all else is equal, but {skipped}. --ignore leaves keys out"
                )));
            }
            terminal::warn(&skipped);
        }
        if self.json {
            terminal::print_json(&comparison)?;
        } else {
            terminal::print(&self.text(&comparison))?;
        }
        Ok(comparison.equal)
    }

    /// `--select` applies to both. If only one has the subtree, the other was likely made from it.
    fn open(&self) -> Result<[Contents; 2]> {
        let (a, b) = (self.selection.open(&self.a)?, self.selection.open(&self.b)?);
        let side = |own: &Checkpoint, other: &Checkpoint| {
            let selection = match [own, other].map(|it| self.selection.absent_subtree(it)) {
                [Some(subtree), None] => {
                    let (name, subtree) = (own, text::key(subtree));
                    terminal::warn(&format!("{name} has no `{subtree}`, so all of it is compared"));
                    &self.selection.whole()
                }
                _ => &self.selection,
            };
            Contents::new(own.clone(), selection)
        };
        let mut sides = [side(&a, &b)?, side(&b, &a)?];
        match sides.each_mut().map(Contents::expand) {
            // Two checkpoints of a scheme that is not known are equal if their codes are.
            [Err(unknown), Err(_)] => terminal::warn(&text::escape(&unknown.to_string())),
            [a, b] => a.and(b)?,
        }
        Ok(sides)
    }

    fn text(&self, found: &Comparison<'_>) -> String {
        let sections = [
            self.keys("only in A", &found.only_in_a),
            self.keys("only in B", &found.only_in_b),
            self.pairs("shapes differ", &found.shapes, |shape| format!("{shape:?}")),
            self.dtypes(found),
            self.pairs("plain values differ", &found.values, |value| value.0.to_string()),
            self.pairs("nesting differs", &found.nesting, ToString::to_string),
            self.tensors(&found.tensors),
        ];
        let sections: String = sections.into_iter().flatten().map(|text| text + "\n").collect();

        let compared = text::count(found.compared, "tensor");
        let largest = found.largest_difference.map_or(0.0, Number::to_f64);
        let (style, verdict, detail) = match found.tensors.len() {
            _ if found.equal && largest == 0.0 => (GOOD, "equal", compared),
            _ if found.equal => {
                let detail = format!("{compared}, at most {} apart", text::number(largest));
                (GOOD, "equal within the tolerance", detail)
            }
            0 if found.compared == 0 => (BAD, "different", "no tensor could be compared".into()),
            0 => (BAD, "different", format!("the numbers agree in the {compared} compared")),
            count => (BAD, "different", format!("the numbers of {count} of {compared}")),
        };
        format!("{sections}{style}{verdict}{style:#}: {detail}\n")
    }

    fn keys(&self, title: &str, keys: &[&str]) -> Option<String> {
        let rows = outline::fold(keys.iter().copied());
        let line = |key| text::wrap(&format!("  {key}"), terminal::width(), 4);
        let list: String = rows.iter().take(self.rows()).map(line).collect();
        self.section(title, keys.len(), rows.len(), list)
    }

    fn pairs<T>(
        &self,
        title: &str,
        pairs: &[Pair<'_, T>],
        show: fn(&T) -> String,
    ) -> Option<String> {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for Pair { key, a, b } in pairs {
            groups.entry([show(a), show(b)]).or_default().push(*key);
        }
        let rows: Vec<_> = (groups.iter())
            .flat_map(|(sides, keys)| {
                outline::fold(keys.clone()).into_iter().map(move |k| (k, sides))
            })
            .collect();
        let mut table = Table::new("key", &[("A", Align::Left), ("B", Align::Left)]);
        for (key, sides) in rows.iter().take(self.rows()) {
            table.row(key.clone(), sides.iter().map(|side| text::cut(side, 28).into()).collect());
        }
        self.section(title, pairs.len(), rows.len(), table)
    }

    /// A cast of the whole model is one fact, and takes one line.
    fn dtypes(&self, found: &Comparison<'_>) -> Option<String> {
        let Pair { a, b, .. } = found.dtypes.first()?;
        let count = found.dtypes.len();
        if self.all || count <= ROWS || found.dtypes.iter().any(|it| (it.a, it.b) != (*a, *b)) {
            return self.pairs("dtypes differ", &found.dtypes, ToString::to_string);
        }
        Some(format!("{BOLD}dtypes differ ({count}){BOLD:#}\n{a} in A and {b} in B\n"))
    }

    fn tensors(&self, mismatches: &[Mismatch<'_>]) -> Option<String> {
        let columns = ["differing", "largest", "A", "B"].map(|name| (name, Align::Right));
        let mut table = Table::new("key, and where they are furthest apart", &columns);
        for it in mismatches.iter().take(self.rows()) {
            let [a, b] = told_apart(it.a, it.b);
            let cells = vec![
                text::percent(text::share(it.differing, it.elements)).into(),
                Cell::new(text::number(it.difference.to_f64()), BAD),
                a.into(),
                b.into(),
            ];
            let index = if it.index.is_empty() { String::new() } else { format!("{:?}", it.index) };
            table.row(text::key(it.key) + &index, cells);
        }
        self.section("numbers differ", mismatches.len(), mismatches.len(), table)
    }

    fn rows(&self) -> usize {
        if self.all { usize::MAX } else { ROWS }
    }

    fn section(&self, title: &str, keys: usize, rows: usize, body: impl Display) -> Option<String> {
        let more = match rows.saturating_sub(self.rows()) {
            0 => String::new(),
            hidden => format!("{DIM}… and {hidden} more; --all lists them{DIM:#}\n"),
        };
        (keys > 0).then(|| format!("{BOLD}{title} ({keys}){BOLD:#}\n{body}{more}"))
    }
}

/// Two different numbers, with enough digits to show it.
fn told_apart(a: Number, b: Number) -> [String; 2] {
    let with = |digits| {
        [a, b].map(|number| match number {
            Number::Float(x) => text::significant(x, digits),
            exact => exact.to_string(),
        })
    };
    let differ = |[a, b]: &[String; 2]| a.parse::<f64>() != b.parse();
    (3..17).map(with).find(differ).unwrap_or_else(|| [a.to_string(), b.to_string()])
}
