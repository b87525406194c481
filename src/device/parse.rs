//! The grammar of device specs.

use std::str::FromStr;

use super::{Device, DeviceType, Spec};
use crate::error::{Error, Quoted, Result, err};

const FORMS: &str = "cpu, cuda, cuda:N, gpu:N, @cupy:N, @numpy, native:N, @intel64, pinned, mps, \
                     wgpu:N, mlu:N, npu:N, musa:N, auto, or an integer (negative for the CPU)";

const SYNONYMS: [(&str, DeviceType); 2] = [("gpu", DeviceType::Cuda), ("@numpy", DeviceType::Cpu)];

pub(super) fn spec(text: &str) -> Result<Spec> {
    read(&text.trim().to_ascii_lowercase()).unwrap_or_else(|| Err(refusal(text)))
}

impl FromStr for DeviceType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        lookup(&text.trim().to_ascii_lowercase()).ok_or_else(|| refusal(text))
    }
}

/// Chainer's rule for a bare integer.
pub(super) fn numbered(number: i128) -> Result<Device> {
    u128::try_from(number).map_or(Ok(Device::CPU), |n| Device::checked(DeviceType::CuPy, n))
}

/// `None` is bad grammar, and an error is good grammar with an index out of range.
fn read(text: &str) -> Option<Result<Spec>> {
    if let Ok(number) = text.parse() {
        return Some(numbered(number).map(Spec::Named));
    }
    let Some((name, index)) = text.split_once(':') else {
        return match lookup(text) {
            Some(DeviceType::CuPy) => None,
            Some(DeviceType::Cuda) => Some(Ok(Spec::AmbientGpu)),
            Some(kind) => Some(Ok(Spec::Named(Device::at(kind, 0)))),
            None => (text == "auto").then_some(Ok(Spec::Auto)),
        };
    };
    let index = u128::try_from(index.parse::<i128>().ok()?).ok()?;
    let takes_index = !matches!(name, "@numpy" | "@intel64" | "pinned");
    let kind = lookup(name).filter(|_| takes_index)?;
    Some(Device::checked(kind, index).map(Spec::Named))
}

fn names() -> impl Iterator<Item = (&'static str, DeviceType)> {
    DeviceType::ALL.into_iter().map(|kind| (kind.name(), kind)).chain(SYNONYMS)
}

fn lookup(text: &str) -> Option<DeviceType> {
    names().find_map(|(name, kind)| (name == text).then_some(kind))
}

fn refusal(text: &str) -> Error {
    let hint = match text.contains(',') {
        true => "; a `Device` is one device, and `DeviceManager::new` reads a list.".into(),
        false => suggestion(text).map_or(".".into(), |near| format!("; did you mean `{near}`?")),
    };
    err!(InvalidDevice, "{} is not a device{hint} The forms are {FORMS}", Quoted(text))
}

/// The valid spec whose name is at most one slip away, with the same index.
fn suggestion(text: &str) -> Option<String> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.trim_start_matches('@');
    let end = text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len());
    let (word, rest) = text.split_at(end);
    let slips = |name: &str| strsim::osa_distance(word, name.trim_matches(['@', '6', '4']));
    // Other frameworks' three-letter names (`xpu`, `tpu`) are devices that we lack, not slips.
    let allowed = usize::from(word.len() > 3);
    let (name, _) = names().min_by_key(|(name, _)| slips(name))?;
    let index = rest.trim_start_matches([':', ' ', '_', '=']).parse::<u8>().ok();
    let indexed = index.map(|index| format!("{name}:{index}"));
    (indexed.into_iter().chain([name.to_owned(), format!("{name}:0")]))
        .find(|near| slips(name) <= allowed && matches!(read(near), Some(Ok(_))))
}
