//! `paramtree convert`.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::{self, PathBuf};
use std::sync::mpsc;

use paramtree::{ByteSize, Checkpoint, DType, Error, Load, Progress, Result, Save, StateDict};

use crate::contents::{Selection, outline};
use crate::terminal::interrupt::Interrupt;
use crate::terminal::progress::ProgressBar;
use crate::terminal::{self, text};

/// Copy a checkpoint into another format, dtype or naming
#[derive(clap::Args)]
#[command(after_help = "\
--only, --ignore, --transpose and --dtype-for see the keys as they are after
renaming. --ignore also leaves out data that cannot be read.

Examples:
  paramtree convert pytorch_model.bin model.safetensors --dtype bf16
  paramtree convert last.ckpt out/ --select state_dict --max-shard-size 5GB
  paramtree convert bert/ bert.pt --rename '*.gamma=*.weight' --ignore 'cls.*'")]
pub struct Convert {
    /// A file, a shard index or a model's folder
    from: PathBuf,
    /// A .safetensors, .pt, .npz or .gguf file, or a folder that ends in `/`
    to: PathBuf,
    /// Cast the parameters to this type: bf16, f16, f32, ..; other floats are only widened.
    /// Quantised weights get their real values
    #[arg(long, value_parser = super::float_dtype)]
    dtype: Option<DType>,
    /// Cast the floats that match, be they parameters or not [repeatable]
    #[arg(long, value_name = "PATTERN=DTYPE", value_parser = pattern_and_dtype)]
    dtype_for: Vec<(String, DType)>,
    /// Write shards of at most SIZE, such as 5GB, and an index
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<ByteSize>,
    /// Rename keys; each `*` of NEW is what that of OLD matched [repeatable]
    #[arg(long, value_name = "OLD=NEW", value_parser = renaming)]
    rename: Vec<(String, String)>,
    /// Put PREFIX before every key, after renaming
    #[arg(long, value_name = "PREFIX")]
    add_prefix: Option<String>,
    /// Swap the last two axes of the tensors that match [repeatable]
    #[arg(long, value_name = "PATTERN")]
    transpose: Vec<String>,
    /// Replace a checkpoint that is already at TO
    #[arg(long, short)]
    force: bool,
    #[command(flatten)]
    selection: Selection,
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.split_once('=').ok_or("write it as '*.gamma=*.weight'")?;
    Ok((old.into(), new.into()))
}

fn pattern_and_dtype(text: &str) -> Result<(String, DType), String> {
    let (pattern, dtype) = text.rsplit_once('=').ok_or("write it as '*.norm.*=f32'")?;
    Ok((pattern.into(), super::float_dtype(dtype)?))
}

impl Convert {
    pub fn run(self) -> Result<()> {
        self.check_target()?;
        let checkpoint = self.selection.open(&self.from)?;
        let load = self.load(&checkpoint)?;
        let dict = StateDict::scan(&load)?;

        let interrupt = Interrupt::defer()?;
        let load = load.progress(progress_bar(interrupt.clone()));
        let (sender, kept) = mpsc::channel();
        let save = self.save(interrupt.clone()).on_kept(move |key, dtype| {
            // The receiver outlives the save.
            let _ = sender.send((key.to_owned(), dtype));
        });
        if let Err(error) = paramtree::convert(load, save) {
            // The save has removed its drafts by now.
            interrupt.deliver()?;
            return Err(match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::AlreadyExists) if !self.force => {
                    Error::other(format!("{error}; pass --force to replace it"))
                }
                _ => error,
            });
        }
        terminal::print(&(self.summary(&dict) + &describe_kept(kept.try_iter())))?;
        interrupt.deliver()
    }

    /// The library writes safetensors under any other name, which here is more likely a slip.
    fn check_target(&self) -> Result<()> {
        const KNOWN: [&str; 9] =
            ["safetensors", "pt", "pth", "bin", "ckpt", "tar", "npz", "gguf", "json"];
        let (name, extension) =
            (self.to.to_string_lossy(), self.to.extension().unwrap_or_default());
        let is_folder = self.to.is_dir() || name.ends_with(path::is_separator);
        // A bucket may have a folder of that name, and the library says what is wrong with other URLs.
        let is_url = name.contains("://");
        if is_folder || is_url || KNOWN.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            return Ok(());
        }
        let endings = "end it in .safetensors, .pt, .npz or .gguf, or in `/` for a folder";
        Err(Error::other(format!("{name} names no format; {endings}")))
    }

    fn load(&self, checkpoint: &Checkpoint) -> Result<Load> {
        let mut load = self.selection.apply(checkpoint);
        if self.dtype.is_some() {
            load = load.expand();
        }
        let mut keys = written_keys(&load);
        for (old, new) in &self.rename {
            load = load.rename(old, new);
            // A script may rename each key by itself, and a scan for each would take too long.
            let is_exact = old != new && !(old.clone() + new).contains(['*', '{']);
            if is_exact
                && let Some(keys) = &mut keys
                && let Some(place) = keys.remove(old)
            {
                keys.insert(new.clone(), place);
                continue;
            }
            let before = std::mem::replace(&mut keys, written_keys(&load));
            if before.is_some() && before == keys {
                return Err(Error::other(format!(
                    "--rename '{old}={new}' changes no key that is written"
                )));
            }
        }
        let load = self.add_prefix.iter().fold(load, Load::add_prefix);
        Ok(self.transpose.iter().fold(load, Load::transpose))
    }

    fn save(&self, interrupt: Interrupt) -> Save {
        let save = Save::new(&self.to).overwrite(self.force).progress(move |_| flow(&interrupt));
        let save = self.dtype.into_iter().fold(save, Save::dtype);
        let save = (self.dtype_for.iter())
            .fold(save, |save, (pattern, dtype)| save.dtype_for(pattern, *dtype));
        self.max_shard_size.map(ByteSize::bytes).into_iter().fold(save, Save::max_shard_bytes)
    }

    fn summary(&self, dict: &StateDict) -> String {
        let mut written = text::count(dict.len() as u64, "tensor");
        if let values @ 1.. = dict.plain_values().len() {
            written += &format!(" and {}", text::count(values as u64, "plain value"));
        }
        format!("wrote {written} to {}\n", text::escape(&self.to.to_string_lossy()))
    }
}

/// It follows the reading, which a download is a part of.
fn progress_bar(interrupt: Interrupt) -> impl FnMut(Progress) -> ControlFlow<()> {
    let mut bar = ProgressBar::new("converting", 0);
    move |progress| {
        bar.set(progress.done(), progress.total());
        flow(&interrupt)
    }
}

fn flow(interrupt: &Interrupt) -> ControlFlow<()> {
    if interrupt.is_pending() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// Each key with its place. `None` if the options do not fit yet: filters are for the final names.
fn written_keys(load: &Load) -> Option<BTreeMap<String, usize>> {
    let dict = StateDict::scan(load).ok()?;
    let keys = dict.keys().chain(dict.plain_values().map(|(key, _)| key));
    Some(keys.map(str::to_owned).zip(0..).collect())
}

/// Lists the tensors that `--dtype` did not narrow. Keys that differ only in numbers share a line.
fn describe_kept(kept: impl Iterator<Item = (String, DType)>) -> String {
    const MOST_LINES: usize = 20;
    let mut groups = BTreeMap::<_, (String, u64)>::new();
    for (key, dtype) in kept {
        let parts = key.split('.').map(|part| outline::index(part).map_or(part, |_| "*"));
        let pattern = parts.collect::<Vec<_>>().join(".");
        groups.entry((pattern, dtype.to_string())).or_insert((key, 0)).1 += 1;
    }
    if groups.is_empty() {
        return String::new();
    }

    let total = text::count(groups.values().map(|(_, count)| count).sum(), "tensor");
    let mut lines = format!("kept the precision of {total} (--dtype-for chooses otherwise):\n");
    for ((pattern, dtype), (first, count)) in groups.iter().take(MOST_LINES) {
        lines += &match count {
            1 => format!("  {dtype:4} {}\n", text::key(first)),
            _ => format!("  {dtype:4} {} ({count})\n", text::key(pattern)),
        };
    }
    if groups.len() > MOST_LINES {
        let more: u64 = groups.values().skip(MOST_LINES).map(|(_, count)| count).sum();
        lines += &format!("  and {more} more\n");
    }
    lines
}
