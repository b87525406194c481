//! SeaweedFS, behind a proxy that adds faults, and Azurite.

use std::io::ErrorKind::AlreadyExists;
use std::ops::ControlFlow;
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use paramtree::{Checkpoint, CheckpointLeft, DeviceResident, ErrorKind, Save, StateDict};

use crate::server::{Request, faulty, response, serve};
use crate::{Outcome, are_equal, assert_fails, assert_holds, command, model, prepare};

/// The method and the target of each request to S3.
static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn start_proxy() -> String {
    let upstream = env::var("AWS_ENDPOINT").unwrap_or_default().replace("http://", "");
    let faults = [const { AtomicUsize::new(0) }; 2];
    serve(move |request| {
        LOG.lock().unwrap().push(format!("{} {}", request.method, request.target));
        let is_large = request.range().is_some_and(|(first, last)| last - first > 1 << 19);
        let fault = match &*request.method {
            _ if !request.target.contains("faulty") => 9,
            "GET" if is_large => faults[0].fetch_add(1, SeqCst),
            "PUT" => [0, 1, 2].get(faults[1].fetch_add(1, SeqCst)).copied().unwrap_or(9),
            _ => 9,
        };
        faulty(fault, || relay(request, &upstream))
    })
}

/// Holds up the removal of a file called `stalled`, and tells whether one has been held up.
static STALL: (Mutex<()>, AtomicBool) = (Mutex::new(()), AtomicBool::new(false));

/// The same for the answer to the first commit of `resent`, which is then lost.
static LOST: (Mutex<()>, AtomicBool) = (Mutex::new(()), AtomicBool::new(false));

/// Forwards a request, with the trouble that the name of its key asks for.
fn relay(request: &Request, upstream: &str) -> Vec<u8> {
    let is = |method: &str, name| request.method == method && request.target.contains(name);
    if is("DELETE", "stalled") && !STALL.1.swap(true, SeqCst) {
        drop(STALL.0.lock());
    }
    if request.target.contains("many") {
        thread::sleep(Duration::from_millis(50));
    }
    // The first answer is lost, the second is a refusal, and the look that follows fails.
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    let puts = || requests("PUT", "unclear.pt.index");
    if is("HEAD", "unclear.pt.index") && puts() == 2 && !HAS_LOOKED.swap(true, SeqCst) {
        return response(403, "", b"");
    }
    if is("PUT", "dropped.pt.index") && requests("PUT", "dropped.pt.index") % 2 == 1 {
        return Vec::new();
    }
    let answer = request.forward(upstream);
    if is("PUT", "resent.pt.index") && !LOST.1.swap(true, SeqCst) {
        drop(LOST.0.lock());
        return Vec::new();
    }
    if is("PUT", "unclear.pt.index") && puts() == 1 {
        return Vec::new();
    }
    let has_gone_dark = request.target.contains("dark") && requests("PUT", "dark") > 0;
    if is("PUT", "unanswered") || has_gone_dark { Vec::new() } else { answer }
}

/// A new folder on S3 and one on Azure, or none if the servers are not running.
pub fn folders(name: &str) -> Vec<String> {
    prepare();
    let schemes =
        if env::var_os("PARAMTREE_TEST_BUCKETS").is_some() { &["s3", "az"][..] } else { &[] };
    schemes.iter().map(|scheme| format!("{scheme}://tests/{name}-{}", process::id())).collect()
}

fn requests(method: &str, part: &str) -> usize {
    LOG.lock()
        .unwrap()
        .iter()
        .filter(|line| line.starts_with(method) && line.contains(part))
        .count()
}

#[test]
fn every_form_replaces_every_other_and_leaves_no_shard_behind() -> Outcome {
    for folder in folders("forms") {
        let url = format!("{folder}/a b+é/");
        for (seed, (rows, shards)) in
            (0..).zip([(4, 1), (4, 2), (5000, 2), (5000, 1), (4, 4), (4, 1)])
        {
            let dict = model(seed, 4, rows);
            dict.save(Save::new(&url).max_shard_bytes((4096 * rows / shards) as u64))?;
            assert_holds(&url, &dict);
            assert_holds(url.trim_end_matches('/'), &dict);
        }
        let others = Checkpoint::options().variant("none").open(&url).unwrap_err().to_string();
        assert!(others.ends_with("but: `model.safetensors`"), "{others}");
        for name in ["a.pt", "a.npz", "a.gguf"] {
            model(7, 3, 3000).save(format!("{folder}/{name}"))?;
            assert_holds(&format!("{folder}/{name}"), &model(7, 3, 3000));
        }
        assert_fails(Checkpoint::open(format!("{folder}/b.pt")), ErrorKind::Io, "no such file");
    }
    Ok(())
}

/// A save by a process of its own, since one process puts its saves to a path in order.
struct Rival {
    dict: StateDict,
    process: process::Child,
    _source: tempfile::TempDir,
}

impl Rival {
    fn start(dict: StateDict, url: &str, most: u64, may_replace: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("a.safetensors");
        dict.save(&source).unwrap();
        let most = most.to_string();
        let mut convert =
            command(&["convert", source.to_str().unwrap(), url, "--max-shard-size", &most]);
        convert.args(may_replace.then_some("-f")).stdout(Stdio::null()).stderr(Stdio::piped());
        Self { dict, process: convert.spawn().unwrap(), _source: folder }
    }

    /// What it has saved, unless it was refused because the path was taken.
    fn finish(self) -> Option<StateDict> {
        let output = self.process.wait_with_output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() || message.contains("exists"), "{message}");
        output.status.success().then_some(self.dict)
    }
}

const ONE_FILE: u64 = 1 << 30;

#[test]
fn of_racing_saves_that_may_not_overwrite_one_succeeds() {
    for folder in folders("race") {
        for (name, rows, most) in
            [("small", 4, ONE_FILE), ("large", 5000, ONE_FILE), ("shards", 4, 4096)]
        {
            let url = format!("{folder}/{name}.pt");
            let dicts = [0, 1, 2].map(|seed| model(seed, 2, rows));
            let rivals = dicts.map(|dict| Rival::start(dict, &url, most, false));
            let saved: Vec<_> = rivals.into_iter().filter_map(Rival::finish).collect();
            assert_eq!(saved.len(), 1, "{url}");
            let error = model(3, 2, 4).save(Save::new(&url).overwrite(false)).unwrap_err();
            assert_eq!(error.downcast_ref().map(io::Error::kind), Some(AlreadyExists), "{error}");
            assert_holds(&url, &saved[0]);
        }
    }
}

#[test]
fn racing_saves_of_one_file_and_of_shards_leave_one_of_them() {
    for (folder, round) in
        folders("mixed").iter().flat_map(|folder| (0..40).map(move |round| (folder, round)))
    {
        let (url, may_replace) = (format!("{folder}/{}.pt", round.min(20)), round >= 20);
        let rivals = [(0, 4096), (1, ONE_FILE)]
            .map(|(seed, most)| Rival::start(model(seed, 2, 4), &url, most, may_replace));
        let saved: Vec<_> = rivals.into_iter().filter_map(Rival::finish).collect();
        let found = StateDict::read(&url).unwrap();
        assert_eq!(saved.len(), 1 + usize::from(may_replace), "{url}");
        assert!(saved.iter().any(|dict| are_equal(dict, &found)), "{url}");
    }
}

#[test]
fn a_removal_that_stalls_spares_a_later_save() -> Outcome {
    let Some(folder) = folders("late").into_iter().next() else { return Ok(()) };
    let url = format!("{folder}/stalled.pt");
    model(0, 2, 4).save(&url)?;
    let gate = STALL.0.lock().unwrap();
    thread::scope(|scope| {
        let as_shards = Save::new(&url).max_shard_bytes(4096);
        let slow = scope.spawn(|| model(1, 2, 4).save(as_shards));
        while !STALL.1.load(SeqCst) && !slow.is_finished() {
            thread::sleep(Duration::from_millis(5));
        }
        Rival::start(model(2, 2, 4), &url, ONE_FILE, true).finish().unwrap();
        drop(gate);
        slow.join().unwrap()
    })?;
    assert!(STALL.1.load(SeqCst));
    assert_holds(&url, &model(2, 2, 4));
    Ok(())
}

#[test]
fn a_commit_that_is_sent_again_spares_a_later_save() -> Outcome {
    let Some(folder) = folders("twice").into_iter().next() else { return Ok(()) };
    let url = format!("{folder}/resent.pt");
    let save = |seed, url: &str| model(seed, 2, 4).save(Save::new(url).max_shard_bytes(4096));
    let gate = LOST.0.lock().unwrap();
    let first = thread::scope(|scope| {
        let slow = scope.spawn(|| save(1, &url));
        while !LOST.1.load(SeqCst) && !slow.is_finished() {
            thread::sleep(Duration::from_millis(5));
        }
        Rival::start(model(2, 2, 4), &url, 4096, true).finish().unwrap();
        drop(gate);
        slow.join().unwrap()
    });
    assert_holds(&url, &model(2, 2, 4));
    assert_eq!(first.unwrap_err().checkpoint_left(), CheckpointLeft::Either);

    // With no rival, a commit that did not arrive is made again, over an earlier one too.
    let url = format!("{folder}/dropped.pt");
    for seed in [3, 4] {
        save(seed, &url)?;
        assert_holds(&url, &model(seed, 2, 4));
    }
    assert_eq!(requests("PUT", "dropped.pt.index"), 4);
    Ok(())
}

#[test]
fn a_commit_whose_answer_is_lost_is_not_reported_as_undone() -> Outcome {
    let Some(folder) = folders("lost").into_iter().next() else { return Ok(()) };
    let url = format!("{folder}/unanswered.pt");
    model(1, 2, 4).save(Save::new(&url).overwrite(false))?;
    assert_holds(&url, &model(1, 2, 4));

    let url = format!("{folder}/unclear.pt");
    let as_shards = Save::new(&url).overwrite(false).max_shard_bytes(4096);
    assert_eq!(
        model(2, 2, 4).save(as_shards).unwrap_err().checkpoint_left(),
        CheckpointLeft::Either
    );
    assert_holds(&url, &model(2, 2, 4));

    // A cancellation cannot take back a commit that has been sent.
    let stop = |_| match requests("PUT", "dark") {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    };
    let error = model(1, 2, 4).save(Save::new(folder + "/dark.pt").progress(stop)).unwrap_err();
    assert_eq!(error.checkpoint_left(), CheckpointLeft::Either, "{error}");
    Ok(())
}

#[test]
fn a_cancelled_or_killed_save_leaves_one_whole_checkpoint() -> Outcome {
    let (dicts, local) = ([0, 1].map(|seed| model(seed, 4, 5000)), tempfile::tempdir()?);
    let sources = ["0.safetensors", "1.safetensors"].map(|name| local.path().join(name));
    dicts.iter().zip(&sources).try_for_each(|(dict, path)| dict.save(path))?;
    for url in folders("killed").into_iter().take(1).map(|folder| folder + "/") {
        let start = |n: usize| {
            let size = if n.is_multiple_of(3) { "1GB" } else { "11MB" };
            let arguments =
                ["convert", sources[n % 2].to_str().unwrap(), &url, "-f", "--max-shard-size", size];
            command(&arguments).stdout(Stdio::null()).spawn()
        };
        let began = Instant::now();
        assert!(start(0)?.wait()?.success());
        let whole = began.elapsed();
        let stop = |it: paramtree::Progress| {
            if it.done() < it.total() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        assert_fails(
            dicts[1].save(Save::new(&url).progress(stop)),
            ErrorKind::Cancelled,
            "cancelled",
        );
        assert_holds(&url, &dicts[0]);
        for n in 1..12 {
            let mut child = start(n)?;
            thread::sleep(whole * n as u32 / 9);
            child.kill().and_then(|()| child.wait())?;
            // The store may still be acting on the last request.
            let found = StateDict::read(&url).or_else(|_| StateDict::read(&url))?;
            assert!(dicts.iter().any(|dict| are_equal(dict, &found)));
        }
    }
    Ok(())
}

#[test]
fn an_object_that_is_replaced_during_a_load_is_an_error() -> Outcome {
    for url in folders("replaced").into_iter().map(|folder| folder + "/a.safetensors") {
        model(0, 2, 2000).save(&url)?;
        let opened = Checkpoint::open(&url)?;
        model(1, 2, 2000).save(&url)?;
        assert_fails(StateDict::read(opened), ErrorKind::Io, "has changed");
    }
    Ok(())
}

#[test]
fn faults_are_tried_again_and_small_tensors_share_requests() -> Outcome {
    let Some(folder) = folders("requests").into_iter().next() else { return Ok(()) };
    for (name, dict) in [("faulty", model(0, 4, 5000)), ("many", model(0, 10_000, 4))] {
        dict.save(format!("{folder}/{name}.safetensors"))?;
        LOG.lock().unwrap().retain(|line| !line.contains("many"));
        assert_holds(&format!("{folder}/{name}.safetensors"), &dict);
    }
    assert!(requests("GET", "faulty") > 5 && (1..20).contains(&requests("", "many")));

    let url = format!("{folder}/many.safetensors");
    let denied =
        command(&["inspect", &url]).env("AWS_SECRET_ACCESS_KEY", "wrong-secret").output()?;
    let message = String::from_utf8_lossy(&denied.stderr);
    assert!(message.contains("access is denied") && !message.contains("secret"), "{message}");

    let inspect = |name, value| command(&["inspect", &url]).env(name, value).output();
    assert!(inspect("AWS_ACCESS_KEY_ID", "test-key-id\r")?.status.success());
    for (name, value) in [("AWS_ENDPOINT", "127.0.0.1:19360"), ("AWS_SESSION_TOKEN", "a\nb")] {
        let refused = inspect(name, value)?;
        assert!(
            refused.status.code() == Some(2)
                && String::from_utf8_lossy(&refused.stderr).contains(name)
        );
    }
    Ok(())
}

#[test]
fn a_manager_keeps_and_resumes_a_run_in_a_bucket() -> Outcome {
    for folder in folders("run") {
        let manager = || {
            paramtree::CheckpointManager::new(&folder)
                .keep_last(2)
                .options(|it| it.max_shard_bytes(8192))
        };
        let mut dict = StateDict::new();
        assert_eq!(manager().resume(&mut dict)?, None);
        (1..5).try_for_each(|step| manager().save(&model(step, 4, 4), step.into(), None))?;
        assert_eq!((manager().steps()?, manager().resume(&mut dict)?), (vec![3, 4], Some(4)));
        assert!(are_equal(&dict, &model(4, 4, 4)));
        let left = Checkpoint::options().variant("none").open(&folder).unwrap_err().to_string();
        assert!(left.contains("step-3-00002") && !left.contains("step-2"), "{left}");
    }
    Ok(())
}
