//! Loads and saves of a whole group.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use paramtree::distributed::Group;
use paramtree::{
    Checkpoint, DType, DeviceResident, ErrorKind, Load, Result, Save, Sharding, StateDict,
};

use crate::gpu::Outcome;
use crate::{Net, as_rank, assert_fails, launch, net, on_ranks, succeed};

pub fn rows() -> Sharding {
    Sharding::new().split("*.weight", 0)
}

pub fn part_of(whole: &Net, group: &Group, sharding: &Sharding) -> Result<Net> {
    let mut part = Net::default();
    part.load(Load::new(whole.state_dict()?).grow().shard(group.rank(), group.size(), sharding))?;
    Ok(part)
}

fn whole(path: &Path) -> Result<Net> {
    let mut model = Net::default();
    model.load(Load::new(path).grow()).map(|_| model)
}

fn wait_for_all(group: &Group) -> Result<()> {
    group.broadcast(&mut (), 0)
}

pub fn check_round_trip(group: &Group, folder: &Path, device: &str) -> Outcome {
    let columns = Sharding::new().split("embed", 1);
    for (step, (saved, loaded)) in (0..).zip([
        (rows(), columns.clone()),
        (columns, Sharding::new()),
        (Sharding::new(), rows()),
    ]) {
        group.save(part_of(&net(step), group, &saved)?.to_device(device)?, folder, &saved)?;
        assert_eq!(whole(folder)?, net(step));
        let mut model = Net::default();
        group.load(
            model.to_device(device)?,
            Load::new(folder).grow().shard(group.rank(), group.size(), &loaded),
        )?;
        assert_eq!(model, part_of(&net(step), group, &loaded)?);
        assert_eq!(
            (model.devices()?, folder.read_dir()?.count()),
            (vec![device.parse()?], group.size() + 1)
        );
        wait_for_all(group)?;
    }
    Ok(())
}

#[test]
fn what_ranks_save_is_read_whole_or_cut_another_way() {
    on_ranks(&[1, 3], |group, folder| {
        check_round_trip(group, folder, ["cpu", "native:1"][group.rank() % 2])
    });
}

#[test]
fn a_bucket_takes_a_groups_save() {
    let is_running =
        std::env::var_os("PARAMTREE_TEST_BUCKETS").is_some() && cfg!(feature = "remote");
    on_ranks(if is_running { &[2] } else { &[] }, |group, folder| {
        let url = format!("s3://tests/group{}/", folder.file_name().unwrap().display());
        (1..3).try_for_each(|step| {
            group.save(&part_of(&net(step), group, &rows())?, &url, &rows())
        })?;
        let mut model = net(0);
        group.load(&mut model, &url)?;
        assert_eq!(model, net(2));
        Ok(())
    });
}

#[test]
fn a_load_that_fails_on_one_rank_changes_no_tree() {
    on_ranks(&[3], |group, folder| {
        let [path, other] = ["a.pt", "b.pt"].map(|name| folder.join(name));
        if group.rank() == 0 {
            net(5).save(&path).and(net(6).save(&other))?;
        }
        wait_for_all(group)?;
        let (mut model, is_odd) = (net(1), group.rank() == 1);
        let absent = if is_odd { folder.join("absent") } else { path.clone() };
        assert_fails(group.load(&mut model, absent), ErrorKind::Io, &["rank 1", "absent"]);
        assert_fails(
            group.load(&mut model, if is_odd { &other } else { &path }),
            ErrorKind::Mismatch,
            &["rank 1"],
        );
        let stops =
            move |_| if is_odd { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        assert_fails(
            group.load(&mut model, Load::new(&path).progress(stops)),
            ErrorKind::Cancelled,
            &["rank 1"],
        );

        let mut damaged = fs::read(&path)?;
        damaged[600_000] ^= 1;
        assert_fails(
            group.load(&mut model, Checkpoint::from_bytes(damaged)?),
            ErrorKind::Format,
            &["rank ", "checksum"],
        );
        assert_eq!(model, net(1));
        Ok(())
    });
}

#[test]
fn parts_may_be_equal_if_that_is_said_and_a_later_rule_makes_an_exception() {
    on_ranks(&[2], |group, folder| {
        let sharding = Sharding::new().split("*", 0).replicate("1").allow_equal_parts();
        group.save(&[net(1).embed, net(2).embed], folder, &sharding)?;
        let saved = StateDict::scan(folder)?;
        assert_eq!([saved["0"].shape(), saved["1"].shape()], [[2002, 300], [1001, 300]]);
        Ok(())
    });
}

#[test]
fn a_new_folder_may_be_relative() {
    on_ranks(&[2], |group, folder| {
        std::env::set_current_dir(folder)?;
        assert!(!group.is_saved("new/run")?);
        group.save(&net(1), "new/run", &Sharding::new())?;
        assert!(group.is_saved("new/run")?);
        Ok(())
    });
}

#[test]
fn a_save_that_cannot_be_right_leaves_the_earlier_one() {
    on_ranks(&[3], |group, folder| {
        let (own, all, is_odd) =
            (part_of(&net(1), group, &rows())?, Sharding::new(), group.rank() == 1);
        group.save(&own, Save::new(folder).dtype_for("biases.*", DType::BF16), &rows())?;
        assert_fails(
            group.save(&net(group.rank() as u32), folder, &all),
            ErrorKind::Mismatch,
            &["rank 1", "not split"],
        );
        let mut drifted = net(2);
        drifted.embed.view_mut()?[[1000, 299]] += f32::from(is_odd);
        assert_fails(
            group.save(&drifted, folder, &all),
            ErrorKind::Mismatch,
            &["rank 1", "not split"],
        );
        assert_fails(
            group.save(&Net { step: is_odd.into(), ..net(2) }, folder, &all),
            ErrorKind::Mismatch,
            &["`step`"],
        );
        assert_fails(
            group.save(&net(2), folder, &rows()),
            ErrorKind::Mismatch,
            &["same on every rank"],
        );
        let embeds = [own.embed.clone(), net(2).embed];
        assert_fails(
            group.save(&embeds, folder, &Sharding::new().split("*", 0)),
            ErrorKind::Mismatch,
            &["`1` is the same on every rank"],
        );
        assert_fails(
            group.save(&own, Save::new(folder).overwrite(false), &rows()),
            ErrorKind::Io,
            &["exists"],
        );
        let stops =
            move |_| if is_odd { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        assert_fails(
            group.save(&net(2), Save::new(folder).progress(stops), &all),
            ErrorKind::Cancelled,
            &["rank 1"],
        );
        assert_fails(net(2).save(folder), ErrorKind::InvalidInput, &["paramtree.ranks.json"]);
        wait_for_all(group)?;
        assert_eq!((whole(folder)?, folder.read_dir()?.count()), (net(1), 4));
        assert_eq!(StateDict::scan(folder)?["biases.0"].dtype(), DType::BF16);
        wait_for_all(group)?;

        let apart = folder.join(group.rank().to_string());
        assert_fails(group.save(&net(2), &apart, &all), ErrorKind::Io, &["one shared folder"]);
        assert_fails(Checkpoint::open(apart), ErrorKind::Format, &["did not finish"]);
        Ok(())
    });
}

#[test]
fn killing_any_rank_at_any_moment_leaves_the_old_checkpoint_or_the_new() -> Outcome {
    if let Some((group, folder)) = as_rank() {
        let (step, fate) =
            (whole(&folder).map_or(0, |it| it.step) + 1, std::env::var("FATE")?.parse::<u64>()?);
        let own = part_of(&net(step), &group, &rows())?;
        let rehearsal = folder.join("rehearsal");
        group.save(&own, &rehearsal, &rows())?;
        let began = std::time::Instant::now();
        group.save(&own, &rehearsal, &rows())?;
        let moment = began.elapsed() * (fate % 1000) as u32 / 600;
        if fate > 0 && fate / 1000 % 2 == group.rank() as u64 {
            std::thread::spawn(move || {
                std::thread::sleep(moment);
                // SAFETY: it only ends this process.
                unsafe { libc::raise(libc::SIGKILL) }
            });
        }
        group.save(&own, &folder, &rows())?;
        std::thread::sleep(moment + Duration::from_millis(20));
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    succeed(launch(2, folder.path()).env("FATE", "0"));
    let mut step = 1;
    for attempt in 0..50 {
        let fate = (RandomState::new().hash_one(attempt) | 1).to_string();
        let status = launch(2, folder.path()).env("FATE", fate).output()?.status;
        let found = whole(folder.path())?;
        assert!(
            status.code() != Some(124)
                && [step, step + 1].contains(&found.step)
                && found == net(found.step)
        );
        step = found.step;
        // PyTorch is kept from reading the files of two saves.
        let names = Vec::from_iter(folder.path().read_dir()?.flatten().map(|it| it.file_name()));
        let names =
            Vec::from_iter(names.iter().filter_map(|it| it.to_str()?.strip_suffix(".safetensors")));
        assert!(
            names.len() == 2 || names.iter().any(|it| it.starts_with("shard-00000")),
            "{names:?}"
        );
    }
    println!("{} of 50 killed saves had committed", step - 1);
    succeed(launch(2, folder.path()).env("FATE", "0"));
    let files = folder
        .path()
        .read_dir()?
        .flatten()
        .filter(|it| it.path().extension() == Some("safetensors".as_ref()));
    assert_eq!(files.count(), 2);
    Ok(())
}
