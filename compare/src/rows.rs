//! The rows of the table.

use anyhow::{Result, ensure};

use crate::inputs::Input::{self, Gpt2, Gpt2Tenfold, Small, SmolLm2};
use crate::job::Work::{self, *};
use Condition::*;

pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub work: Work,
    pub input: Input,
    pub condition: Condition,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Warm,
    ColdCache,
    NoHugePages,
}

const SMALL: Input = Small(10_000);
const SMALL_TENFOLD: Input = Small(100_000);
const TINY: Input = Small(10);

#[rustfmt::skip]
const MAIN: &[Row] = &[
    row("load", "Load GPT-2, safetensors", Load, Gpt2),
    row("load-pt", "Load GPT-2, .pt with checksums", LoadTorch, Gpt2),
    row("load-npz", "Load GPT-2, .npz with checksums", LoadNumpy, Gpt2),
    row("load-gguf", "Load GPT-2, GGUF q4_k to f32", LoadGguf, Gpt2),
    row("load-bf16", "Load GPT-2, cast to bf16", CastBf16, Gpt2),
    row("transposed", "Load GPT-2, transposed", Transposed, Gpt2),
    row("in-place", "Load GPT-2 in place", InPlace, Gpt2),
    row("sharded", "Load one rank's half of GPT-2", Sharded, Gpt2),
    row("s3", "Load GPT-2 from S3", LoadS3, Gpt2),
    row("mapped", "Map SmolLM2", Map, SmolLm2),
    row("move", "Move GPT-2 between host devices", Move, Gpt2),
    row("save", "Save GPT-2", Save, Gpt2),
    row("load-small", "Load 10,000 small", Load, SMALL),
    row("fill-small", "Load 10,000 small into a model", Fill, SMALL),
    row("move-small", "Move 10,000 small", Move, SMALL),
    row("save-small", "Save 10,000 small", Save, SMALL),
];

#[rustfmt::skip]
const FURTHER: &[Row] = &[
    row("load-f16", "Load GPT-2, cast to f16", CastF16, Gpt2),
    row("save-synced", "Save GPT-2, synced", SaveSynced, Gpt2),
    row("walk", "Walk 10,000 leaves", Walk, SMALL),
    row("stay", "Move 10,000 to where they are", Stay, SMALL),
    row("tiny-load", "Load 10 small", Load, TINY),
    row("tiny-move", "Move 10 small", Move, TINY),
    row("tiny-save", "Save 10 small", Save, TINY),
    under(ColdCache, row("cold", "Cold cache: load GPT-2", Load, Gpt2)),
    under(ColdCache, row("cold-small", "Cold cache: load 10,000 small", Load, SMALL)),
    under(NoHugePages, row("4k-load", "No huge pages: load GPT-2", Load, Gpt2)),
    under(NoHugePages, row("4k-move", "No huge pages: move GPT-2", Move, Gpt2)),
    under(NoHugePages, row("4k-load-small", "No huge pages: load 10,000 small", Load, SMALL)),
];

#[rustfmt::skip]
const TENFOLD: &[Row] = &[
    row("10x-load", "Load 10 GPT-2s", Load, Gpt2Tenfold),
    row("10x-move", "Move 10 GPT-2s", Move, Gpt2Tenfold),
    row("10x-save", "Save 10 GPT-2s", Save, Gpt2Tenfold),
    row("10x-load-small", "Load 100,000 small", Load, SMALL_TENFOLD),
    row("10x-fill-small", "Load 100,000 small into a model", Fill, SMALL_TENFOLD),
    row("10x-move-small", "Move 100,000 small", Move, SMALL_TENFOLD),
    row("10x-save-small", "Save 100,000 small", Save, SMALL_TENFOLD),
];

const fn row(name: &'static str, title: &'static str, work: Work, input: Input) -> Row {
    Row { name, title, work, input, condition: Warm }
}

const fn under(condition: Condition, row: Row) -> Row {
    Row { condition, ..row }
}

/// Every row with its group, in the table's order.
pub fn all() -> impl Iterator<Item = (&'static str, &'static Row)> {
    let groups = [("main", MAIN), ("further", FURTHER), ("tenfold", TENFOLD)];
    groups.into_iter().flat_map(|(group, rows)| rows.iter().map(move |row| (group, row)))
}

/// The rows that `names` ask for.
pub fn select(names: &[String]) -> Result<Vec<&'static Row>> {
    let asks_for =
        |name: &str, (group, row): (&str, &Row)| [row.name, group, "all"].contains(&name);
    for name in names {
        ensure!(all().any(|row| asks_for(name, row)), "no row is named {name:?}: see --list");
    }
    let asked = all().filter(|&row| names.iter().any(|name| asks_for(name, row)));
    Ok(asked.map(|(_, row)| row).collect())
}
