//! Models on a server that speaks the Hub's protocol, and redirects large files to another.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::{env, fs};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use paramtree::{Checkpoint, DeviceResident, ErrorKind, Load, StateDict};
use serde_json::{Value, json};

use crate::server::{Request, ranged, response, serve};
use crate::{
    Outcome, TOKEN, are_equal, assert_fails, assert_holds, bytes_of, command, model, prepare,
};

const WEIGHTS: &str = "model.safetensors";
const CONFIG: &[u8] = br#"{"dtype": "float32"}"#;

/// Each file's entry in the listing, and its bytes.
type Listed = Vec<(Value, Arc<[u8]>)>;

/// Each model's commits, the newest last: what the Hub lists, and the weights that it sends.
static MODELS: Mutex<BTreeMap<String, Listed>> = Mutex::new(BTreeMap::new());
static SENT: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn publish(name: &str, dict: &StateDict) -> String {
    prepare();
    let weights = bytes_of(dict, WEIGHTS);
    let git = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[b"blob 20\0", CONFIG].concat());
    let lfs = json!({"oid": hex(digest(&SHA256, &weights)), "size": weights.len()});
    let listing = json!([
        {"type": "file", "path": "config.json", "oid": hex(git), "size": CONFIG.len()},
        {"type": "file", "path": "../../escape.json", "oid": hex(git), "size": CONFIG.len()},
        {"type": "file", "path": WEIGHTS, "oid": hex(git), "size": 134, "lfs": lfs},
    ]);
    MODELS.lock().unwrap().entry(name.into()).or_default().push((listing, weights.into()));
    format!("hf://org/{name}")
}

fn commit_of(name: &str, commit: &str) -> (Value, Arc<[u8]>) {
    MODELS.lock().unwrap()[name][commit.parse::<usize>().unwrap() - 1].clone()
}

pub fn start() -> String {
    let parts = |request: &Request| {
        request.target[1..].split(['/', '?']).map(String::from).collect::<Vec<_>>()
    };
    let storage = serve(move |request| match &parts(request)[..] {
        _ if request.header("authorization").is_some() => response(400, "", b""),
        // A second hop on this host must not bring the token back.
        [name, commit] => response(302, &format!("location: /{name}/{commit}/again\r\n"), b""),
        parts => {
            let answer = ranged(request, "", &commit_of(&parts[0], &parts[1]).1);
            *SENT.lock().unwrap().entry(parts[0].clone()).or_default() += answer.len();
            answer
        }
    });
    serve(move |request| {
        let (parts, json) =
            (parts(request), |it: Value| response(200, "", it.to_string().as_bytes()));
        let commits = |name| MODELS.lock().unwrap().get(name).map(Vec::len);
        match parts.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            _ if request.header("authorization") != Some(&format!("Bearer {TOKEN}")) => {
                response(401, "", b"")
            }
            ["api", _, _, name, "revision", revision] => match (commits(name), revision) {
                (Some(count), "main") => json(json!({"sha": format!("{count:040}")})),
                (Some(_), "first") => json(json!({"sha": format!("{:040}", 1)})),
                (Some(_), _) => response(404, "x-error-code: RevisionNotFound\r\n", b""),
                (None, _) => response(404, "x-error-code: RepoNotFound\r\n", b""),
            },
            ["api", _, _, "mirrored", "tree", "main", _] => json(commit_of("mirrored", "1").0),
            ["api", _, _, "mirrored", "tree", ..] => response(404, "", b""),
            ["api", _, _, name, "tree", commit, _] => json(commit_of(name, commit).0),
            [_, "gated", ..] => response(403, "x-error-code: GatedRepo\r\n", b""),
            [_, _, "resolve", _, "config.json"] => ranged(request, "", CONFIG),
            [_, name, "resolve", commit, _] => {
                response(302, &format!("location: {storage}/{name}/{commit}\r\n"), b"")
            }
            _ => response(404, "", b""),
        }
    })
}

fn sent(name: &str) -> usize {
    SENT.lock().unwrap().remove(name).unwrap_or(0)
}

fn cached(name: &str, path: &str) -> PathBuf {
    [&env::var("HF_HOME").unwrap(), "hub", &format!("models--org--{name}"), path].iter().collect()
}

#[test]
fn a_whole_load_fills_pythons_cache_and_a_partial_one_fetches_ranges() -> Outcome {
    let dict = model(0, 5, 4000);
    let url = publish("cached", &dict);
    assert_eq!(StateDict::read(Load::new(&url).only("layers.3.*"))?.len(), 1);
    assert!(sent("cached") < 4100 << 10);

    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = reports.clone();
    let load = Load::new(&url).progress(move |it| {
        seen.lock().unwrap().push((it.done(), it.total()));
        ControlFlow::Continue(())
    });
    assert!(are_equal(&StateDict::read(load)?, &dict));
    let reports = reports.lock().unwrap();
    assert!(
        reports.is_sorted() && reports.last() == Some(&(reports[0].1, reports[0].1)),
        "{reports:?}"
    );

    let commit = fs::read_to_string(cached("cached", "refs/main"))?;
    let snapshot = cached("cached", &format!("snapshots/{commit}"));
    assert_eq!(fs::read(snapshot.join("config.json"))?, CONFIG);
    assert!(fs::read_link(snapshot.join(WEIGHTS))?.starts_with("../../blobs"));
    sent("cached");
    assert_holds(&url, &dict);
    assert_eq!(sent("cached"), 0);
    Ok(())
}

#[test]
fn all_of_a_load_comes_from_one_commit() -> Outcome {
    let [old, new] = [0, 1].map(|seed| model(seed, 2, 1000));
    let url = publish("moving", &old);
    let opened = Checkpoint::open(&url)?;
    publish("moving", &new);
    assert!(are_equal(&StateDict::read(&opened)?, &old));
    assert_holds(&url, &new);
    assert_holds(&format!("{url}@first/{WEIGHTS}"), &old);
    Ok(())
}

#[test]
fn several_processes_download_once_and_later_ones_need_no_network() -> Outcome {
    let (url, folder) = (publish("shared", &model(0, 5, 4000)), tempfile::tempdir()?);
    let convert = |n: u8| {
        let mut convert = command(&["convert", &url, &format!("{n}/"), "--dtype", "bf16"]);
        convert.current_dir(&folder).stdout(Stdio::null());
        convert
    };
    let offline = convert(9).env("HF_HUB_OFFLINE", "1").output()?;
    assert!(
        String::from_utf8_lossy(&offline.stderr).contains("not in the cache, and HF_HUB_OFFLINE")
    );

    for mut child in [0, 1, 2].map(|n| convert(n).spawn().unwrap()) {
        assert!(child.wait()?.success());
    }
    assert!((20_000 << 10..20_200 << 10).contains(&sent("shared")));
    let silent = serve(|_| panic!("the network is used"));
    assert!(convert(3).env("HF_HUB_OFFLINE", "1").env("HF_ENDPOINT", silent).status()?.success());
    assert!(fs::read_to_string(folder.path().join("3/config.json"))?.contains("bfloat16"));
    Ok(())
}

#[test]
fn a_cache_that_cannot_be_written_is_done_without() -> Outcome {
    let (url, file) = (publish("uncached", &model(0, 2, 1000)), tempfile::NamedTempFile::new()?);
    let folder = tempfile::tempdir()?;
    let copy = folder.path().join("copy.safetensors");
    let mut convert = command(&["convert", &url, copy.to_str().unwrap()]);
    assert!(convert.env("HF_HUB_CACHE", file.path().join("hub")).output()?.status.success());
    assert_holds(copy.to_str().unwrap(), &model(0, 2, 1000));
    Ok(())
}

#[test]
fn a_mirror_that_lists_only_branches_serves() {
    let dict = model(0, 2, 4);
    assert_holds(&publish("mirrored", &dict), &dict);
}

#[test]
fn a_wrong_hash_is_refused_and_a_cancelled_download_goes_on() -> Outcome {
    let dict = model(0, 5, 4000);
    let url = publish("damaged", &dict);
    let swap = |weights| MODELS.lock().unwrap().get_mut("damaged").unwrap()[0].1 = weights;
    swap(bytes_of(&model(1, 5, 4000), WEIGHTS).into());
    assert_fails(StateDict::read(&url), ErrorKind::Format, "do not have the hash");
    assert_eq!(cached("damaged", "blobs").read_dir()?.count(), 1, "only the config is kept");

    swap(bytes_of(&dict, WEIGHTS).into());
    let cancelled = Load::new(&url).progress(|_| ControlFlow::Break(()));
    assert_fails(StateDict::read(cancelled), ErrorKind::Cancelled, "cancelled");
    sent("damaged");
    assert_holds(&url, &dict);
    assert!(sent("damaged") < 12_000 << 10);
    Ok(())
}

#[test]
fn each_refusal_names_its_cause() -> Outcome {
    let url = publish("gated", &model(0, 1, 1));
    assert_fails(Checkpoint::open(&url), ErrorKind::Io, "is gated");
    assert_fails(Checkpoint::open("hf://org/absent"), ErrorKind::Io, "no such model");
    assert_fails(Checkpoint::open(format!("{url}@v9")), ErrorKind::Io, "no such revision");
    assert_fails(Checkpoint::open(format!("{url}/a.pt")), ErrorKind::Io, "no such file");
    assert_fails(Checkpoint::open(format!("{url}@../x")), ErrorKind::InvalidInput, "no revision");
    assert_fails(model(0, 1, 1).save(&url), ErrorKind::InvalidInput, "only be read");
    Ok(())
}

#[test]
fn the_stored_token_serves_when_no_variable_has_one() -> Outcome {
    let (url, home) = (publish("private", &model(0, 1, 1)), tempfile::tempdir()?);
    let inspect =
        || command(&["inspect", &url]).env_remove("HF_TOKEN").env("HF_HOME", home.path()).output();
    assert!(String::from_utf8_lossy(&inspect()?.stderr).contains("HF_TOKEN"));
    fs::write(home.path().join("token"), format!("{TOKEN}\r\n"))?;
    assert!(inspect()?.status.success());
    Ok(())
}
