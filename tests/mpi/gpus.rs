//! Trees on GPUs, one for each rank: through NCCL with that feature, and else through the host.

use std::env;
use std::path::Path;
use std::process::Command;

use paramtree::DeviceResident;

use crate::checkpoints::check_round_trip;
use crate::collectives::{check_average, check_broadcast};
use crate::gpu::{self, Outcome, Setup};
use crate::{as_rank, launch, net, succeed};

/// The stand-in is NCCL too, under that name.
fn with_nccl<'a>(command: &'a mut Command, folder: &Path) -> Outcome<&'a mut Command> {
    if let Some(driver) = gpu::driver_path() {
        std::os::unix::fs::symlink(driver, folder.join("libnccl.so"))?;
        command.env("LD_LIBRARY_PATH", folder).env("TMPDIR", folder);
    }
    Ok(command)
}

#[test]
fn trees_on_gpus_are_broadcast_averaged_saved_and_loaded() -> Outcome {
    if let Some((group, folder)) = as_rank() {
        let setup =
            if gpu::driver_path().is_some() { Setup::new().own_stand_in() } else { Setup::new() };
        setup.gpus(group.size()).run(move |_| {
            let device = &format!("cuda:{}", group.rank());
            check_broadcast(&group, device)?;
            check_average(&group, device)?;
            // With one rank on the host, all go through that.
            check_average(&group, if group.rank() == 0 { "cpu" } else { device })?;
            check_round_trip(&group, &folder, device)
        });
        return Ok(());
    }
    let (folder, library) = (tempfile::tempdir()?, tempfile::tempdir()?);
    succeed(with_nccl(&mut launch(2, folder.path()), library.path())?);
    if gpu::driver_path().is_some() && env::var_os("PARAMTREE_TEST_DRIVER").is_none() {
        let has_met = library
            .path()
            .read_dir()?
            .flatten()
            .any(|it| it.file_name().to_string_lossy().starts_with("nccl-"));
        assert_eq!(has_met, cfg!(feature = "nccl"));
    }
    Ok(())
}

#[test]
fn a_missing_nccl_is_an_error_on_every_rank() -> Outcome {
    let Some((group, _)) = as_rank() else {
        if cfg!(feature = "nccl") && gpu::driver_path().is_some() {
            succeed(&mut launch(2, "none".as_ref()));
        }
        return Ok(());
    };
    gpu::test(|_| {
        let sent = group.broadcast(net(0).to_device("cuda:0")?, 0);
        crate::assert_fails(
            sent,
            paramtree::ErrorKind::DeviceUnavailable,
            &["rank 0", "libnccl.so"],
        );
        Ok(())
    });
    Ok(())
}
