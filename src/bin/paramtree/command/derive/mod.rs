//! `paramtree derive`.
//!
//! [`ties`] takes the aliases out, [`types`] finds a type for the tree of the other keys, [`structs`]
//! lists and names the distinct structs in it, and [`setup`] works out the constructor. A key
//! reaches the code in only two ways: through [`names`], as ASCII letters, digits and `_`, or as an
//! escaped string literal.

mod names;
mod print;
mod setup;
mod structs;
mod ties;
mod types;

use std::collections::BTreeSet;
use std::path::PathBuf;

use paramtree::{AnyTensor, DType, Error, Result};

use self::structs::Structs;
use self::types::Record;
use crate::contents::{self, Contents, Selection, outline};
use crate::terminal::{self, text};

/// Print Rust structs that load a checkpoint
#[derive(clap::Args)]
#[command(after_help = "\
The code needs only the paramtree crate. To use it:
  let mut model = Model::lazy();
  model.load(path)?;
Its weights are f32. `Model::lazy_as::<bf16>()` gives another float type.

Examples:
  paramtree derive gpt2/ --name Gpt2 > src/gpt2.rs
  paramtree derive last.ckpt --select state_dict")]
pub struct Derive {
    /// A file, a shard index or a model's folder
    file: PathBuf,
    /// The name of the outermost struct
    #[arg(long, default_value = "Model", value_parser = names::chosen_type)]
    name: String,
    #[command(flatten)]
    selection: Selection,
}

impl Derive {
    pub fn run(self) -> Result<()> {
        let mut contents = Contents::open(&self.file, &self.selection)?;
        if let Some(skipped) = contents::describe_skipped(&contents.skipped) {
            terminal::warn(&format!("{}: {skipped}", contents.name));
        }
        // Where the scheme is not known, the structs hold the stored codes and scales.
        if let Err(error) = contents.expand() {
            terminal::warn(&text::escape(&error.to_string()));
        }
        let is_complex = |tensor: &AnyTensor| matches!(tensor.dtype(), DType::C64 | DType::C128);
        if let Some((key, _)) = contents.dict.iter().find(|(_, tensor)| is_complex(tensor)) {
            let cure = "leave it out with --ignore, and add a field of type `AnyTensor` for it";
            return Err(Error::other(format!("`{}` is complex; {cure}", text::key(key))));
        }

        contents.tie_head()?;
        let ties = ties::take(&mut contents);
        let values = contents.dict.plain_values().map(|(key, _)| key);
        let keys: BTreeSet<_> = contents.dict.keys().chain(values).collect();
        let is_parent = |key: &str| {
            let prefix = format!("{key}.");
            keys.range(&*prefix..).next().is_some_and(|next| next.starts_with(&prefix))
        };
        // A `persistent` field needs a name of its own and a type. A `StateDict` needs neither.
        let mut loose = Vec::new();
        let outline = contents.outline_with(|key, value| {
            let fits =
                !outline::is_irregular(key) && !is_parent(key) && types::of_value(value).is_some();
            loose.extend((!fits).then(|| key.to_owned()));
            fits
        });

        let root = Record::root(&outline, loose);
        let structs = Structs::new(&root, &outline, &self.name);
        let constructor = setup::constructor(&structs, &root, &outline);
        terminal::print(&print::module(&structs, &ties, &constructor, &self.selection.calls()))
    }
}
