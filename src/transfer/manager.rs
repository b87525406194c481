//! Choosing boards by number, whatever `CUDA_VISIBLE_DEVICES` renumbers them to.

use std::process::Command;
use std::str::FromStr;

use crate::device::{Device, DeviceType};
use crate::error::{Error, Quoted, Result, bail, err};
use crate::memory::cuda::{self, VISIBLE_DEVICES};
use crate::memory::get_device;

/// A command line's choice of devices, such as `cuda:2, 3`, read as mednet reads it.
///
/// Its ids are *board numbers*, as with `CUDA_VISIBLE_DEVICES` unset. CUDA numbers the visible
/// boards from 0, so with the variable at `2,3`, the device of board 3 is `cuda:1`.
///
/// ```
/// use paramtree::{Device, DeviceManager, DeviceSelection, DeviceType};
///
/// let manager = DeviceManager::new("cpu")?;
/// assert_eq!(manager.device()?, Device::CPU);
/// assert_eq!(manager.accelerator(), (DeviceType::Cpu, DeviceSelection::Auto));
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceManager {
    kind: DeviceType,
    /// As entries of `CUDA_VISIBLE_DEVICES`: numbers, or `GPU-` and `MIG-` identifiers.
    boards: Vec<String>,
}

/// The second half of [`DeviceManager::accelerator`]: Lightning's `devices` argument.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceSelection {
    /// No board was chosen by number.
    Auto,
    /// This many devices.
    Count(usize),
    /// These boards.
    Ids(Vec<usize>),
}

impl DeviceManager {
    /// Reads `cpu`, `mps`, `cuda`, `cuda:3` or `cuda:0, 1`. It does not start CUDA.
    ///
    /// With no ids, `CUDA_VISIBLE_DEVICES` supplies them. Where both are given and differ, the name
    /// wins, with a warning. Ids on `cpu` or `mps` are ignored, with a warning.
    pub fn new(name: &str) -> Result<Self> {
        let mut manager = Self::parse(name)?;
        let ours = format!("{name:?}");
        if manager.kind != DeviceType::Cuda {
            get_device(manager.kind.as_ref())?;
            if !manager.boards.is_empty() {
                log::warn!("the ids in {ours} are ignored: only `cuda` takes any");
            }
            return Ok(manager);
        }
        cuda::find_driver()
            .map_err(|why| err!(DeviceUnavailable, "cuda is not available: {why}"))?;
        let Some(value) = cuda::visible_devices() else { return Ok(manager) };
        let visible = visible_boards(&value);
        if manager.boards.is_empty() && visible.is_empty() {
            bail!(DeviceUnavailable, "{VISIBLE_DEVICES} is {value:?}, which hides every board");
        } else if manager.boards.is_empty() {
            manager.boards = visible;
        } else if manager.boards != visible {
            log::warn!("{ours} differs from {VISIBLE_DEVICES}={value:?}; using {ours}");
        }
        Ok(manager)
    }

    fn parse(name: &str) -> Result<Self> {
        let (kind, ids) =
            name.split_once(':').map_or((name, None), |(kind, ids)| (kind, Some(ids)));
        let kind = match kind.parse() {
            Ok(kind @ (DeviceType::Cpu | DeviceType::Mps | DeviceType::Cuda)) => kind,
            _ => bail!(InvalidDevice, "{} is not cpu, mps, cuda or cuda:N,M", Quoted(name)),
        };
        let mut boards = Vec::new();
        for id in ids.iter().flat_map(|ids| ids.split(',')).map(str::trim) {
            match id.parse().map(|number: usize| number.to_string()) {
                Ok(board) if !boards.contains(&board) => boards.push(board),
                Ok(_) => bail!(InvalidDevice, "{} names board {id} twice", Quoted(name)),
                Err(_) => {
                    bail!(InvalidDevice, "{} in {} is not a board number", Quoted(id), Quoted(name))
                }
            }
        }
        Ok(Self { kind, boards })
    }

    /// The device of the first board. This starts CUDA, so [`export`](Self::export) comes before it.
    pub fn device(&self) -> Result<Device> {
        match (self.kind, self.boards.first()) {
            (DeviceType::Cuda, Some(board)) => device_of(board),
            (kind, _) => get_device(Device::at(kind, 0)),
        }
    }

    /// The device of each board, in order. With no ids at all, that is every NVIDIA GPU.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let first = self.device()?;
        match (self.kind, &self.boards[..]) {
            (DeviceType::Cuda, []) => {
                (0..cuda::device_count().unwrap_or(1)).map(|n| Device::new(self.kind, n)).collect()
            }
            (DeviceType::Cuda, boards) => boards.iter().map(|board| device_of(board)).collect(),
            _ => Ok(vec![first]),
        }
    }

    /// The type, and its board numbers: `Auto` where there are none or the boards are known only by
    /// UUID, and a count of 1 for `mps` with ids.
    pub fn accelerator(&self) -> (DeviceType, DeviceSelection) {
        let numbers = self.boards.iter().map(|board| board.parse().ok());
        let selection = match (self.kind, numbers.collect::<Option<Vec<_>>>()) {
            _ if self.boards.is_empty() => DeviceSelection::Auto,
            (DeviceType::Mps, _) => DeviceSelection::Count(1),
            (DeviceType::Cuda, Some(ids)) => DeviceSelection::Ids(ids),
            _ => DeviceSelection::Auto,
        };
        (self.kind, selection)
    }

    /// The value of `CUDA_VISIBLE_DEVICES` that shows just these boards, if any were chosen.
    pub fn visible_devices(&self) -> Option<String> {
        (self.kind == DeviceType::Cuda && !self.boards.is_empty()).then(|| self.boards.join(","))
    }

    /// Sets [`visible_devices`](Self::visible_devices) for a child process.
    pub fn export_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs(self.visible_devices().map(|value| (VISIBLE_DEVICES, value)))
    }

    /// Sets [`visible_devices`](Self::visible_devices) for this process. CUDA reads the variable
    /// once, so this is an error if CUDA has started, through this library or another.
    ///
    /// # Safety
    ///
    /// As for [`std::env::set_var`]: no other thread may use the environment meanwhile.
    #[allow(unsafe_code)]
    pub unsafe fn export(&self) -> Result<()> {
        let Some(value) = self.visible_devices() else { return Ok(()) };
        if cuda::has_started() {
            bail!(
                InvalidInput,
                "CUDA has started, so it is too late to set {VISIBLE_DEVICES}={value}"
            );
        }
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var(VISIBLE_DEVICES, value) };
        Ok(())
    }
}

impl FromStr for DeviceManager {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::new(name)
    }
}

fn device_of(board: &str) -> Result<Device> {
    let value = cuda::visible_devices();
    let index = match &value {
        Some(value) => visible_boards(value).iter().position(|visible| visible == board),
        None => board.parse().ok(),
    };
    let value = value.unwrap_or_default();
    let Some(index) = index else {
        bail!(
            DeviceUnavailable,
            "board {board} is hidden: {VISIBLE_DEVICES} is {value:?}, which does not list it; \
             call `export` before CUDA starts, or `export_to` for a child process"
        );
    };
    // Past NVIDIA's cards, the same index would be another vendor's.
    let why = match cuda::device_count() {
        Ok(count) if index < count => return Device::new(DeviceType::Cuda, index),
        Ok(count) => format!("the CUDA driver finds only {count}"),
        Err(why) => why,
    };
    bail!(DeviceUnavailable, "board {board} is not available: {why}")
}

/// As CUDA reads the variable: the first entry that names no board, such as `-1`, ends the list.
fn visible_boards(value: &str) -> Vec<String> {
    let board = |entry: &str| match entry.parse::<usize>() {
        Ok(number) => Some(number.to_string()),
        Err(_) => (entry.starts_with("GPU-") || entry.starts_with("MIG-")).then(|| entry.into()),
    };
    value.split(',').map(str::trim).map_while(board).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Through `new`, this needs a Mac.
    #[test]
    fn mps_with_ids_is_one_device() -> Result<()> {
        let selection = |name| DeviceManager::parse(name).map(|manager| manager.accelerator());
        assert_eq!(selection("mps:0, 1")?, (DeviceType::Mps, DeviceSelection::Count(1)));
        assert_eq!(selection("mps")?, (DeviceType::Mps, DeviceSelection::Auto));
        Ok(())
    }
}
