//! Files on a web server.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use paramtree::{Checkpoint, DeviceResident, ErrorKind, Load, Save, Source, StateDict};

use crate::server::{Request, faulty, ranged, response, serve};
use crate::{Outcome, assert_fails, assert_holds, bytes_of, command, model, prepare};

const ETAG: &str = "etag: \"1\"\r\n";

fn is_for_data(request: &Request) -> bool {
    request.range().is_some_and(|(first, last)| last - first > 1 << 19)
}

/// The URL of a file that is 50 ms away, and the counts of the requests for it and of the bytes that they got.
fn counted(file: Vec<u8>) -> (String, Arc<[AtomicUsize; 2]>) {
    let counts = Arc::<[AtomicUsize; 2]>::default();
    let own = counts.clone();
    let url = serve(move |request| {
        thread::sleep(Duration::from_millis(50));
        let answer = ranged(request, ETAG, &file);
        own[0].fetch_add(1, SeqCst);
        own[1].fetch_add(answer.len(), SeqCst);
        answer
    });
    (url + "/model", counts)
}

#[test]
fn ten_thousand_small_tensors_take_under_twenty_requests() {
    prepare();
    let dict = model(0, 10_000, 4);
    let (url, counts) = counted(bytes_of(&dict, "a.safetensors"));
    assert_holds(&url, &dict);
    assert!(counts[0].load(SeqCst) < 20, "{counts:?}");
}

#[test]
fn only_headers_and_wanted_rows_are_fetched() -> Outcome {
    prepare();
    for name in ["a.safetensors", "a.gguf"] {
        let (url, counts) = counted(bytes_of(&model(0, 4, 8192), name));
        assert!(command(&["inspect", &url]).output()?.status.success());
        assert!(counts[1].swap(0, SeqCst) < 200 << 10);
        Checkpoint::open(&url)?.read(Source::key("layers.2.weight").slice(0, 2048..4096))?;
        assert!(counts[1].load(SeqCst) < (2048 + 200) << 10, "{counts:?}");
    }
    Ok(())
}

#[test]
fn a_folder_gives_its_shards_whatever_their_names_hold() -> Outcome {
    prepare();
    let (dict, folder) = (model(0, 4, 4), tempfile::tempdir()?);
    dict.save(Save::new(folder.path().join("a?b #c.pt")).max_shard_bytes(8192))?;
    let root = folder.path().to_owned();
    fs::rename(root.join("a?b #c.pt.index.json"), root.join("model.safetensors.index.json"))?;
    let url = serve(move |request| {
        let name =
            request.target.strip_prefix("/run/").and_then(|it| it.strip_suffix("?sig=secret"));
        let name =
            name.unwrap_or("none").replace("%3F", "?").replace("%20", " ").replace("%23", "#");
        fs::read(root.join(name))
            .map_or(response(404, "", b""), |file| ranged(request, ETAG, &file))
    });
    assert_holds(&format!("{url}/run/?sig=secret"), &dict);
    Ok(())
}

#[test]
fn dropped_connections_refusals_and_stalls_are_tried_again() {
    prepare();
    let (dict, faults) = (model(0, 2, 5000), Arc::new(AtomicUsize::new(0)));
    let (file, count) = (bytes_of(&dict, "a.safetensors"), faults.clone());
    let url = serve(move |request| {
        let fault = if is_for_data(request) { count.fetch_add(1, SeqCst) } else { 9 };
        faulty(fault, || ranged(request, ETAG, &file))
    });
    assert_holds(&format!("{url}/a"), &dict);
    assert!(faults.load(SeqCst) > 5);
}

#[test]
fn a_server_that_keeps_failing_is_given_up_and_no_other_file_is_taken() {
    prepare();
    let (file, requests) = (bytes_of(&model(0, 1, 1), "a.pt"), Arc::new(AtomicUsize::new(0)));
    let count = requests.clone();
    let url = serve(move |request| match &*request.target {
        "/pytorch_model.bin" => ranged(request, ETAG, &file),
        "/model.safetensors" => response(503, "", &[count.fetch_add(1, SeqCst) as u8]),
        _ => response(404, "", b""),
    });
    assert_fails(Checkpoint::open(format!("{url}/")), ErrorKind::Io, "503");
    assert_eq!(requests.load(SeqCst), 6);
}

#[test]
fn a_file_that_changes_is_an_error_and_one_without_a_version_comes_in_one_piece() {
    prepare();
    for has_etag in [true, false] {
        let files = [0, 1].map(|seed| bytes_of(&model(seed, 3, 5000), "a.safetensors"));
        let requests = AtomicUsize::new(0);
        let url = serve(move |request| {
            let version = usize::from(requests.fetch_add(1, SeqCst) > 2);
            let etag = if has_etag { format!("etag: \"{version}\"\r\n") } else { String::new() };
            ranged(request, &etag, &files[version])
        }) + "/a";
        match has_etag {
            true => assert_fails(StateDict::read(url), ErrorKind::Io, "has changed"),
            false => assert_holds(&url, &model(0, 3, 5000)),
        }
    }
}

#[test]
fn a_server_that_ignores_ranges_is_asked_once() {
    prepare();
    let (dict, requests) = (model(0, 3, 5000), Arc::new(AtomicUsize::new(0)));
    let (file, count) = (bytes_of(&dict, "a.pt"), requests.clone());
    let url = serve(move |_| {
        count.fetch_add(1, SeqCst);
        response(200, ETAG, &file)
    });
    assert_holds(&format!("{url}/a.pt"), &dict);
    assert_eq!(requests.load(SeqCst), 1);
}

#[test]
fn a_load_works_and_is_cancelled_inside_a_tokio_task() -> Outcome {
    prepare();
    let dict = model(0, 8, 5000);
    let (url, _) = counted(bytes_of(&dict, "a.safetensors"));
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        assert_holds(&url, &dict);
        let cancelled = Load::new(&url).progress(|_| ControlFlow::Break(()));
        assert_fails(StateDict::read(cancelled), ErrorKind::Cancelled, "cancelled");
    });
    Ok(())
}

#[test]
fn a_load_is_cancelled_while_it_waits_for_a_server() {
    prepare();
    type Trouble = fn(&Request) -> Option<Vec<u8>>;
    let troubles: [Trouble; 4] = [
        |_| Some(faulty(4, Vec::new)),
        |request| is_for_data(request).then(|| faulty(4, Vec::new)),
        |_| Some(response(429, "retry-after: 20\r\n", b"")),
        |request| is_for_data(request).then(|| response(429, "retry-after: 20\r\n", b"")),
    ];
    for trouble in troubles {
        let (file, targets) =
            (bytes_of(&model(0, 2, 5000), "a.pt"), Arc::new(Mutex::new(Vec::new())));
        let seen = targets.clone();
        let url = serve(move |request| {
            seen.lock().unwrap().push(request.range());
            trouble(request).unwrap_or_else(|| ranged(request, ETAG, &file))
        });
        let mut reports = 0;
        let stop = move |_| {
            reports += 1;
            if reports < 5 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let load = Load::new(url + "/a.pt").progress(stop);
        assert_fails(StateDict::read(load), ErrorKind::Cancelled, "cancelled");
        let ranges = targets.lock().unwrap();
        assert_eq!(HashSet::<&_>::from_iter(&*ranges).len(), ranges.len(), "one was made again");
    }
}

#[test]
fn no_password_or_signature_reaches_an_error() -> Outcome {
    prepare();
    let server = serve(|_| response(403, "", b"secret"));
    let url = server.replace("://", "://me:secret@") + "/a.pt?sig=secret";
    assert_fails(Checkpoint::open(&url), ErrorKind::Io, "access is denied");
    assert_fails(model(0, 1, 1).save(&url), ErrorKind::InvalidInput, "only be read");
    assert_fails(Checkpoint::open("s3://id:secret@bucket/a"), ErrorKind::InvalidInput, "variables");
    assert_fails(Checkpoint::open("ftp://me:secret@host/a"), ErrorKind::InvalidInput, "`ftp`");
    assert!(!format!("{:?} {:?}", Load::new(&url), Save::new(&url)).contains("secret"));
    assert!(
        !String::from_utf8_lossy(&command(&["inspect", &url]).output()?.stderr).contains("secret")
    );
    Ok(())
}
