//! `paramtree plan`.

use std::collections::HashSet;
use std::path::PathBuf;

use paramtree::{
    AnyTensor, ByteSize, DType, Device, Error, ErrorKind, Location, Placement, Planner, Result,
    StateDict,
};

use crate::contents::outline::{self, Node};
use crate::contents::{Contents, Selection};
use crate::terminal::table::{Align, Cell, Table};
use crate::terminal::{self, ACCENT, BOLD, text};

/// Work out which device holds each part of a model
#[derive(clap::Args)]
// `--budget` takes several values, so it must come after the file.
#[command(override_usage = "paramtree plan <FILE> --budget <DEVICE=SIZE>... [OPTIONS]")]
#[command(after_help = "\
The devices need not exist on this machine. Only weights count, so leave room
for activations. Ties, modules and numbered layers stay on one device.

Examples:
  paramtree plan llama/ --budget cuda:0=10GiB --budget cpu=30GiB
  paramtree plan llama/ --budget 0=20GB,1=20GB --balance --json > map.json")]
pub struct Plan {
    /// A file, a shard index or a model's folder
    file: PathBuf,
    /// A device and its bytes, in the order to fill them [repeatable]
    #[arg(long, required = true, value_name = "DEVICE=SIZE", value_parser = budget)]
    #[arg(num_args = 1.., value_delimiter = ',')]
    budget: Vec<(Device, u64)>,
    /// Even the devices out, and do not fill each in turn
    #[arg(long)]
    balance: bool,
    /// Leave what does not fit on the disk
    #[arg(long)]
    disk: bool,
    /// Plan for floats of this type: bf16, f16, f32, ..
    #[arg(long, value_parser = super::float_dtype)]
    dtype: Option<DType>,
    /// Keep the nodes that match whole, in place of modules and layers [repeatable]
    #[arg(long, value_name = "PATTERN")]
    unsplit: Vec<String>,
    /// Print Hugging Face's `device_map`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

fn budget(text: &str) -> Result<(Device, u64)> {
    let (device, size) = text.split_once('=').ok_or(Error::other("write it as cuda:0=10GiB"))?;
    if device == "disk" {
        return Err(Error::other("the disk has no budget; pass --disk"));
    }
    // In a `device_map`, a bare number is `cuda:N`.
    let device = device.parse().map_or_else(|_| device.parse(), |n| Device::new("cuda", n))?;
    Ok((device, size.parse::<ByteSize>()?.bytes()))
}

impl Plan {
    pub fn run(self) -> Result<()> {
        let mut contents = Contents::open(&self.file, &self.selection)?;
        if self.dtype.is_some() {
            contents.expand()?;
        }
        contents.check_readable()?;
        contents.tie_head()?;
        let outline = contents.outline_with(|_, _| false);
        let model = self.model(&outline)?;

        let mut unsplit = self.unsplit.clone();
        if unsplit.is_empty() {
            find_units(&outline, "", &mut unsplit);
        }
        let planner = unsplit.into_iter().fold(Planner::new(&self.budget), Planner::unsplit);
        let planner = if self.disk { planner.allow_disk() } else { planner };
        let planned = if self.balance { planner.balance(&model) } else { planner.fit(&model) };
        let placement = planned.map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => Error::other(format!("{error} (--disk)")),
            _ => error,
        })?;

        if self.json {
            return terminal::print_json(&placement);
        }
        terminal::print(&self.text(&model, &placement))
    }

    /// The tensors in the order of the layers, as they will be in memory.
    fn model(&self, outline: &Node<'_>) -> Result<StateDict> {
        let (mut model, tensors) = (StateDict::new(), outline.tensors());
        for stored in &tensors {
            let own = stored.tensor.dtype();
            let dtype = self.dtype.filter(|_| own.is_float() || own.is_quantized()).unwrap_or(own);
            model.insert(stored.key, AnyTensor::lazy(dtype, stored.tensor.shape()));
        }
        for stored in &tensors {
            stored.alias_of().map_or(Ok(()), |first| model.tie(stored.key, first))?;
        }
        Ok(model)
    }

    fn text(&self, model: &StateDict, placement: &Placement) -> String {
        use Align::{Left, Right};
        let columns = [("weights", Right), ("budget", Right), ("used", Right), ("", Left)];
        let mut table = Table::new("device", &[&columns[..], &[("parts", Left)]].concat());
        let budgets = self.budget.iter().map(|&(on, bytes)| (Location::Device(on), Some(bytes)));
        let aliases: HashSet<_> = model.ties().map(|(alias, _)| alias).collect();

        for (location, budget) in budgets.chain(self.disk.then_some((Location::Disk, None))) {
            let is_here = |key| !aliases.contains(key) && placement.locate(key) == Some(location);
            let held = model.iter().filter(|(key, _)| is_here(*key));
            let bytes = held.map(|(_, tensor)| tensor.byte_len() as u64).sum();
            let share = budget.map(|budget| text::share(bytes, budget));
            let mut label = Cell::new(location.to_string(), BOLD);
            let mut cells = vec![
                text::bytes(bytes).into(),
                budget.map(text::bytes).unwrap_or_default().into(),
                share.map(text::percent).unwrap_or_default().into(),
                Cell::new(share.map(|share| text::bar(share, 8)).unwrap_or_default(), ACCENT),
            ];

            let prefixes = placement.iter().filter(|(_, at)| *at == location).map(|(path, _)| path);
            let parts = match &prefixes.collect::<Vec<_>>()[..] {
                [] => "(nothing)".into(),
                [""] => "(everything)".into(),
                prefixes => outline::fold(prefixes.iter().copied()).join(", "),
            };
            for line in text::wrap(&parts, terminal::width().saturating_sub(46).max(20), 0).lines()
            {
                cells.resize_with(columns.len(), Cell::default);
                cells.push(line.to_owned().into());
                table.row(std::mem::take(&mut label), std::mem::take(&mut cells));
            }
        }
        table.to_string()
    }
}

/// Collects patterns for the outermost numbered layers, and for the modules outside them.
fn find_units(node: &Node<'_>, prefix: &str, patterns: &mut Vec<String>) {
    for (name, child) in node.children() {
        let parts = child.children();
        let is_module = parts.iter().all(|(_, part)| part.children().is_empty());
        if parts.is_empty() {
            continue;
        } else if child.indices().is_some() {
            patterns.push(format!("{prefix}{name}.*"));
        } else if is_module || outline::index(name).is_some() {
            patterns.push(format!("{prefix}{name}"));
        } else {
            find_units(child, &format!("{prefix}{name}."), patterns);
        }
    }
}
