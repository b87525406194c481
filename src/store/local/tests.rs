//! Stops a commit after each of its steps, which no test from outside could time.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use super::Draft;
use super::replace::listed_shards;
use crate::error::Result;
use crate::store::target::Target;

fn target_in(folder: &Path) -> Target {
    let (folder, name) = (folder.into(), "model.safetensors".into());
    Target { folder, name, may_replace: true, ..Target::default() }
}

fn index(names: &[String]) -> Result<String> {
    let weight_map: serde_json::Map<_, _> =
        names.iter().map(|n| (n.clone(), (**n).into())).collect();
    Ok(serde_json::json!({ "weight_map": weight_map }).to_string())
}

/// A checkpoint of `shards` shards, or of one file if 0, with `text` in each.
fn draft<'a>(target: &'a Target, shards: usize, text: &str) -> Draft<'a> {
    let mut draft = Draft::begin(target).unwrap();
    if shards == 0 {
        draft.head().write_all(text.as_bytes()).unwrap();
    }
    for _ in 0..shards {
        draft.add_shard().unwrap().write_all(text.as_bytes()).unwrap();
    }
    draft
}

fn read(target: &Target) -> Vec<String> {
    if let Ok(text) = fs::read_to_string(target.file()) {
        return vec![text];
    }
    let shards = listed_shards(&target.index()).unwrap().unwrap();
    shards.iter().map(|name| fs::read_to_string(target.folder.join(name)).unwrap()).collect()
}

fn names(folder: &Path) -> BTreeSet<String> {
    folder.read_dir().unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect()
}

/// Commits over `old` shards as far as `stop`, and says whether steps remained.
fn interrupt(target: &Target, old: usize, new: usize, stop: usize) -> bool {
    draft(target, old, "old").commit(&index).unwrap();
    let doomed = draft(target, new, "new");
    let plan = doomed.plan(&index).unwrap();
    let steps: Vec<_> = plan.switch.into_iter().chain(plan.rest).collect();
    doomed.run(&steps[..stop]).unwrap();
    doomed.abandon();
    stop < steps.len()
}

#[test]
fn a_kill_after_any_step_leaves_one_whole_checkpoint_and_the_next_save_tidies_up() {
    const FOREIGN: &str = "model-00009-of-00009.safetensors";
    let counts = [0, 2, 3];
    for (old, new) in counts.into_iter().flat_map(|old| counts.map(|new| (old, new))) {
        for next in [0, 2] {
            let mut seen = Vec::new();
            for stop in 0.. {
                let folder = tempfile::tempdir().unwrap();
                fs::write(folder.path().join(FOREIGN), "foreign").unwrap();
                let target = target_in(folder.path());
                let more = interrupt(&target, old, new, stop);
                seen.push(read(&target));

                draft(&target, next, "next").commit(&index).unwrap();
                assert_eq!(read(&target), vec!["next"; next.max(1)]);
                let left = names(folder.path());
                assert!(left.contains(FOREIGN) && left.len() == next + 2, "{stop}: {left:?}");
                if !more {
                    break;
                }
            }
            seen.dedup();
            assert_eq!(seen, [vec!["old"; old.max(1)], vec!["new"; new.max(1)]]);
        }
    }
}

#[test]
fn a_file_that_took_the_name_of_a_dead_saves_shard_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let target = target_in(folder.path());
    interrupt(&target, 0, 2, 2);
    let [placed, unplaced] = [0, 1].map(|n| folder.path().join(&target.shard_names(2, "")[n]));
    fs::write(&unplaced, "foreign").unwrap();
    assert!(placed.exists());

    draft(&target, 0, "next").commit(&index).unwrap();
    assert!(!placed.exists() && unplaced.exists());
}

#[test]
fn the_shards_of_a_commit_on_another_host_are_not_taken_back() {
    let folder = tempfile::tempdir().unwrap();
    let target = target_in(folder.path());
    // Both shards are in place and the index is not. No lock shows, as if it were held elsewhere.
    interrupt(&target, 0, 2, 3);
    for name in names(folder.path()).iter().filter(|name| name.starts_with(".paramtree-")) {
        let (start, host) = (".paramtree-".len(), "0123456789abcdef");
        let foreign = [&name[..start], host, &name[start + host.len()..]].concat();
        fs::rename(folder.path().join(name), folder.path().join(foreign)).unwrap();
    }
    let before = names(folder.path());
    assert_eq!(before.len(), 5, "the earlier file, two shards, the head and the journal");

    draft(&target, 0, "next").commit(&index).unwrap();
    assert_eq!(names(folder.path()), before);
}

/// Two hosts that share no lock both find the place free, and then take turns in every way.
#[test]
fn of_two_unlocked_commits_that_may_replace_nothing_one_succeeds_whole() {
    for (first, second) in [(0, 0), (2, 2), (2, 3), (2, 0), (0, 2)] {
        for pause in 0.. {
            let folder = tempfile::tempdir().unwrap();
            let target = Target { may_replace: false, ..target_in(folder.path()) };
            let drafts = [draft(&target, first, "first"), draft(&target, second, "second")];
            let steps = drafts.each_ref().map(|draft| draft.plan(&index).unwrap().switch);
            if pause == steps[0].len() {
                break;
            }
            // The first is not to stall while its rival waits for it to give way.
            if (first, second, pause) == (0, 2, 1) {
                continue;
            }
            drafts[0].run(&steps[0][..pause]).unwrap();
            let second_won = drafts[1].finish(&steps[1], &[]).is_ok();
            let first_won = drafts[0].finish(&steps[0][pause..], &[]).is_ok();
            drop(drafts);

            assert_ne!(first_won, second_won, "{first} and {second} shards, at step {pause}");
            let (text, shards) = if first_won { ("first", first) } else { ("second", second) };
            assert_eq!(read(&target), vec![text; shards.max(1)]);
            assert_eq!(names(folder.path()).len(), shards + 1);
        }
    }
}

#[test]
fn a_kill_while_shards_take_the_usual_names_leaves_them_whole_and_the_next_save_tidies_up() {
    for stop in 0..=5 {
        let folder = tempfile::tempdir().unwrap();
        let target = target_in(folder.path());
        draft(&target, 2, "old").commit(&index).unwrap();
        let doomed = draft(&target, 2, "new");
        let plan = doomed.plan(&index).unwrap();
        doomed.finish(&plan.switch, &plan.rest).unwrap();
        doomed.run(&doomed.plan_usual_names(&index).unwrap()[..stop]).unwrap();
        doomed.abandon();
        assert_eq!(read(&target), ["new"; 2]);

        draft(&target, 2, "next").commit(&index).unwrap();
        let usual = target.shard_names(2, "").into_iter();
        let expected = usual.chain(["model.safetensors.index.json".into()]);
        assert_eq!(names(folder.path()), expected.collect());
    }
}
