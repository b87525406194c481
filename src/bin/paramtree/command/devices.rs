//! `paramtree devices`.

use std::time::{Duration, Instant};

use paramtree::ndarray::Array1;
use paramtree::{Device, DeviceInfo, DeviceResident, Error, Result, Tensor};
use serde::Serialize;

use crate::terminal::table::Align::{Left, Right};
use crate::terminal::table::{Cell, Table};
use crate::terminal::{self, BAD, BOLD, GOOD, text};

/// Enough to go round the staging buffers more than once.
const CHECK_BYTES: u64 = 64 << 20;

/// List the devices and their memory, or say why there is no GPU
#[derive(clap::Args)]
#[command(after_help = "\
With --check, the exit status is 1 if a device fails. For the CPU it times a
copy within its own memory.

Examples:
  paramtree devices
  paramtree devices cuda:1 --check")]
pub struct Devices {
    /// The devices to show [default: all]
    devices: Vec<Device>,
    /// Copy 64 MiB to each and back, verify it, and report the speed
    #[arg(long)]
    check: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    devices: Vec<Entry>,
    /// Why there is no CUDA GPU.
    no_cuda: Option<String>,
}

#[derive(Serialize)]
struct Entry {
    device: Device,
    name: String,
    total_bytes: Option<u64>,
    free_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<Check>,
}

#[derive(Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
enum Check {
    Verified { bytes_per_second_in: u64, bytes_per_second_out: u64 },
    Failed { error: String },
}

impl Devices {
    /// Tells whether every check passed.
    pub fn run(self) -> Result<bool> {
        let infos = match &self.devices[..] {
            [] => paramtree::list_devices()?,
            named => named.iter().map(|device| device.info()).collect::<Result<_>>()?,
        };
        // Said even if there are other GPUs, which may be software.
        let no_cuda =
            self.devices.is_empty().then(|| paramtree::get_device("cuda:0").err()).flatten();
        let report = Report {
            devices: infos.iter().map(|info| self.entry(info)).collect(),
            no_cuda: no_cuda.map(|error| error.to_string()),
        };
        if self.json {
            terminal::print_json(&report)?
        } else {
            terminal::print(&report.text())?
        }
        Ok(!report.devices.iter().any(|entry| matches!(entry.check, Some(Check::Failed { .. }))))
    }

    fn entry(&self, info: &DeviceInfo) -> Entry {
        let failed = |error: Error| Check::Failed { error: error.to_string() };
        Entry {
            device: info.device(),
            name: info.name().into(),
            total_bytes: info.total_bytes(),
            free_bytes: info.free_bytes(),
            check: self.check.then(|| check(info.device()).unwrap_or_else(failed)),
        }
    }
}

fn check(device: Device) -> Result<Check> {
    // A move from the CPU to itself copies nothing, so another host device takes its place.
    let device = if device.shares_memory_with(Device::CPU) { "native:1".parse()? } else { device };
    // The first trip pays for the context and the staging buffers.
    round_trip(device, 1)?;
    let rate = |time: Duration| (CHECK_BYTES as f64 / time.as_secs_f64()) as u64;
    let [there, back] = round_trip(device, 2)?.map(rate);
    Ok(Check::Verified { bytes_per_second_in: there, bytes_per_second_out: back })
}

/// Each `seed` gives other data, so that what an earlier trip left in memory cannot pass.
fn round_trip(device: Device, seed: u64) -> Result<[Duration; 2]> {
    let words = (0..CHECK_BYTES / 8).map(|n| (n + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let original = Tensor::from(Array1::from_iter(words));
    let mut tensor = original.clone();
    let mut timed_move = |to: Device| {
        let start = Instant::now();
        tensor.to_device(to).map(|_| start.elapsed())
    };
    let times = [timed_move(device)?, timed_move(Device::CPU)?];
    if tensor.view()? != original.view()? {
        return Err(Error::other("the data that came back is not what was sent"));
    }
    Ok(times)
}

impl Report {
    fn text(&self) -> String {
        let (name, data) = (("name", Left), ("data", Left));
        let mut memory = Table::new("device", &[name, ("memory", Right), ("free", Right)]);
        let mut checks =
            Table::new("device", &[name, ("copy in", Right), ("copy out", Right), data]);
        let mut notes =
            Vec::from_iter(self.no_cuda.iter().map(|why| format!("No CUDA GPU: {why}")));
        let size = |bytes: Option<u64>| bytes.map_or("unknown".into(), text::bytes).into();
        let speed = |&rate: &u64| format!("{}/s", text::bytes(rate)).into();

        for Entry { device, name, total_bytes, free_bytes, check } in &self.devices {
            let label = || Cell::new(device.to_string(), BOLD);
            let name = |columns| text::cut(&text::escape(name), columns).into();
            memory.row(label(), vec![name(46), size(*total_bytes), size(*free_bytes)]);
            // A speed means nothing without the name of what was timed.
            match check {
                Some(Check::Verified { bytes_per_second_in, bytes_per_second_out }) => {
                    let (there, back) = (speed(bytes_per_second_in), speed(bytes_per_second_out));
                    checks.row(label(), vec![name(34), there, back, Cell::new("verified", GOOD)]);
                }
                Some(Check::Failed { error }) => {
                    let verdict = Cell::new("FAILED", BAD);
                    checks.row(label(), vec![name(34), Cell::default(), Cell::default(), verdict]);
                    notes.push(format!("{device} failed: {error}"));
                }
                None => {}
            }
        }

        let mut report = memory.to_string();
        if self.devices.iter().any(|entry| entry.check.is_some()) {
            report += &format!("\n{checks}");
        }
        for note in notes {
            report += &format!("\n{}", text::wrap(&text::escape(&note), terminal::width(), 2));
        }
        report
    }
}
