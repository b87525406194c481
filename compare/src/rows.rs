//! The rows of the table, and the targets that each is held to.

use anyhow::{Result, ensure};

use crate::contenders::Contender;
use crate::inputs::Input::{self, Gpt2, Gpt2Tenfold, Small};
use crate::job::Work::{self, *};
use Condition::*;
use Target::*;

pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub work: Work,
    pub input: Input,
    pub condition: Condition,
    pub targets: &'static [Target],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Warm,
    ColdCache,
    NoHugePages,
}

/// A bound on a ratio of medians from one run.
#[derive(Clone, Copy)]
pub enum Target {
    /// Our time over the limit's, at most.
    NearLimit(f64),
    /// The fastest peer's time over ours, at least.
    Lead(f64),
    /// That peer's time over ours, at least.
    LeadOver(Contender, f64),
    /// Our peak memory over the size of the file, at most.
    Peak(f64),
    /// Our peak memory over the size of a huge page, at most 1.
    NoHugePage,
    /// Our time over our time in the named row, which has a tenth of the work, at most 12.
    Proportional(&'static str),
}

const SMALL: Input = Small(10_000);
const SMALL_TENFOLD: Input = Small(100_000);
const TINY: Input = Small(10);
const NOT_BEHIND: Target = Lead(1.0);

#[rustfmt::skip]
pub const ALL: &[Row] = &[
    row("load", "Load GPT-2, safetensors", Load, Gpt2, &[NearLimit(1.15), Peak(1.05)]),
    row("load-pt", "Load GPT-2, .pt with checksums", LoadTorch, Gpt2, &[NearLimit(1.25)]),
    row("load-npz", "Load GPT-2, .npz with checksums", LoadNumpy, Gpt2, &[NearLimit(1.25)]),
    row("load-bf16", "Load GPT-2, cast to bf16", CastBf16, Gpt2, &[NearLimit(1.2), Peak(0.55)]),
    row("load-f16", "Load GPT-2, cast to f16", CastF16, Gpt2, &[NearLimit(1.2), Peak(0.55)]),
    row("move", "Move GPT-2 between host devices", Move, Gpt2, &[NearLimit(1.2)]),
    row("save", "Save GPT-2", Save, Gpt2, &[Lead(1.15)]),
    row("save-synced", "Save GPT-2, synced", SaveSynced, Gpt2, &[Lead(1.25)]),
    row("load-small", "Load 10,000 small", Load, SMALL, &[Lead(4.0)]),
    row("fill-small", "Load 10,000 small into a model", Fill, SMALL, &[Lead(4.0)]),
    row("move-small", "Move 10,000 small", Move, SMALL, &[Lead(5.0)]),
    row("save-small", "Save 10,000 small", Save, SMALL, &[Lead(1.5)]),
    row("walk", "Walk 10,000 leaves", Walk, SMALL, &[LeadOver(Contender::Pytorch, 100.0)]),
    row("stay", "Move 10,000 to where they are", Stay, SMALL, &[LeadOver(Contender::Pytorch, 100.0)]),

    under(ColdCache, "cold", "Cold cache: load GPT-2", Load, Gpt2),
    under(ColdCache, "cold-small", "Cold cache: load 10,000 small", Load, SMALL),
    under(NoHugePages, "4k-load", "No huge pages: load GPT-2", Load, Gpt2),
    under(NoHugePages, "4k-load-bf16", "No huge pages: load GPT-2, cast to bf16", CastBf16, Gpt2),
    under(NoHugePages, "4k-move", "No huge pages: move GPT-2", Move, Gpt2),
    under(NoHugePages, "4k-load-small", "No huge pages: load 10,000 small", Load, SMALL),
    under(NoHugePages, "4k-move-small", "No huge pages: move 10,000 small", Move, SMALL),
    row("10x-load", "Load 10 GPT-2s", Load, Gpt2Tenfold, &[NOT_BEHIND, Proportional("load")]),
    row("10x-move", "Move 10 GPT-2s", Move, Gpt2Tenfold, &[NOT_BEHIND, Proportional("move")]),
    row("10x-save", "Save 10 GPT-2s", Save, Gpt2Tenfold, &[NOT_BEHIND, Proportional("save")]),
    row("10x-load-small", "Load 100,000 small", Load, SMALL_TENFOLD, &[NOT_BEHIND, Proportional("load-small")]),
    row("10x-fill-small", "Load 100,000 small into a model", Fill, SMALL_TENFOLD, &[NOT_BEHIND, Proportional("fill-small")]),
    row("10x-move-small", "Move 100,000 small", Move, SMALL_TENFOLD, &[NOT_BEHIND, Proportional("move-small")]),
    row("10x-save-small", "Save 100,000 small", Save, SMALL_TENFOLD, &[NOT_BEHIND, Proportional("save-small")]),
    row("10x-walk", "Walk 100,000 leaves", Walk, SMALL_TENFOLD, &[NOT_BEHIND, Proportional("walk")]),
    row("tiny-load", "Load 10 small", Load, TINY, &[NoHugePage]),
    row("tiny-move", "Move 10 small", Move, TINY, &[NoHugePage]),
    row("tiny-save", "Save 10 small", Save, TINY, &[NoHugePage]),
];

const fn row(
    name: &'static str,
    title: &'static str,
    work: Work,
    input: Input,
    targets: &'static [Target],
) -> Row {
    Row { name, title, work, input, condition: Warm, targets }
}

const fn under(
    condition: Condition,
    name: &'static str,
    title: &'static str,
    work: Work,
    input: Input,
) -> Row {
    Row { name, title, work, input, condition, targets: &[NOT_BEHIND] }
}

impl Row {
    pub fn group(&self) -> &'static str {
        if self.condition == Warm && matches!(self.input, Gpt2 | SMALL) {
            "main"
        } else {
            "further"
        }
    }
}

/// The rows that `names` ask for, in the table's order.
pub fn select(names: &[String]) -> Result<Vec<&'static Row>> {
    let asks_for = |name: &str, row: &Row| [row.name, row.group(), "all"].contains(&name);
    for name in names {
        ensure!(ALL.iter().any(|row| asks_for(name, row)), "no row is named {name:?}: see --list");
    }
    Ok(ALL.iter().filter(|row| names.iter().any(|name| asks_for(name, row))).collect())
}
