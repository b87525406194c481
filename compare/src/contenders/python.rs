//! Starts `peers.py`, which takes the samples of the peers that are Python packages.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

use super::Contender;

pub fn command(python: &Path) -> Command {
    let mut command = Command::new(python);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers.py"));
    command
}

pub fn version(python: &Path, peer: Contender) -> Result<String> {
    match command(python).arg("--version").arg(serde_json::to_string(&peer)?).output() {
        Ok(output) if output.status.success() => {
            Ok(String::from_utf8(output.stdout)?.trim().into())
        }
        _ => bail!("{} lacks {} or what it needs: see --python", python.display(), peer.label()),
    }
}
