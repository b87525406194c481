//! One checkpoint inside a tar or zip archive, or compressed with gzip.
//!
//! The checkpoint becomes an input of its own, which any format's reader can list. If it is stored
//! as it is, that is a part of the file. Otherwise it is inflated into memory, because readers
//! jump about in their input.

mod inflate;
pub(super) mod tar;

pub(super) use self::inflate::gunzip;
use super::zip::Member;
use super::{Budget, distributed, folder};
use crate::catalog::Skipped;
use crate::error::{Quoted, Result, bail, first_few};
use crate::store::Input;

/// Archives and compression around one checkpoint. A `.keras` file in a `.tar.gz` has three.
pub(super) const LAYERS: usize = 3;

/// The member that is the checkpoint. Others that may hold tensors are added to `skipped`.
pub(super) fn only_checkpoint(members: Vec<Member>, skipped: &mut Vec<Skipped>) -> Result<Member> {
    check_not_spread(&members)?;
    let first = members.first().map(|it| format!(" (its first file is {})", Quoted(&it.name)));
    let mut files: Vec<_> = members.into_iter().filter(Member::may_be_checkpoint).collect();
    // As in a folder, a model's weights come before what is often saved beside them.
    let rank = |member: &Member| {
        let name = member.file_name().to_ascii_lowercase();
        (name.split('.').any(folder::is_training_state), !folder::is_checkpoint_name(&name))
    };
    files.sort_by_cached_key(rank);
    let Some(best) = files.first().map(rank) else {
        bail!(
            Format,
            "the archive holds no file named like a checkpoint{}",
            first.unwrap_or_default()
        );
    };
    let rivals = &files[..files.partition_point(|member| rank(member) == best)];
    if rivals.len() > 1 {
        let names = first_few(rivals.iter().map(|member| &member.name), 8);
        bail!(Format, "the archive holds several checkpoints; unpack it and open one: {names}");
    }
    skipped.extend(files[1..].iter().filter_map(Member::as_nested_checkpoint));
    Ok(files.swap_remove(0))
}

/// Fails for the archives whose tensors are spread over members that are no checkpoints. Some have
/// a small `.pt` file too, which would pass for the model.
fn check_not_spread(members: &[Member]) -> Result<()> {
    let has_storages = members.iter().any(|member| member.name.ends_with("data/0"));
    for member in members {
        let advice = match member.file_name() {
            name if distributed::is_rank_file(name) => {
                return Err(distributed::refusal(&format!("{} is", Quoted(&member.name))));
            }
            "archive_format" | "serialized_exported_program.json" => {
                "this is a `torch.export` archive; save `torch.export.load(path).state_dict` in Python"
            }
            ".zarray" => "the archive holds Zarr arrays, which cannot be read",
            "data.pkl" if has_storages => {
                "the archive holds an unzipped `torch.save` file; zip the folder of `data.pkl`"
            }
            "sys_info" if member.name == "sys_info" => {
                "this is the tar format of the first PyTorch releases; convert it with \
                 `torch.load` and `torch.save`"
            }
            _ => continue,
        };
        bail!(Format, "{advice}");
    }
    Ok(())
}

/// The bytes of one of `archive`'s members.
pub(super) fn open(archive: Input, member: &Member, budget: &Budget) -> Result<Input> {
    let (name, blob) = (format!("{archive}: {}", Quoted(&member.name)), &member.blob);
    if blob.is_plain() {
        return Ok(archive.into_part(name, blob.start, blob.len));
    }
    let bytes = inflate::member(&archive, blob, budget).map_err(|error| error.context(&name))?;
    Ok(Input::decoded(name, bytes, archive.stored_len()))
}
