//! Loading through a reader that is written outside the library.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use paramtree::ndarray::Array1;
use paramtree::{Checkpoint, DeviceResident, ErrorKind, Load, ReadAt, Source, StateDict, Tensor};

type Requests = Arc<Mutex<Vec<Range<u64>>>>;

/// Stands for a server. It notes each request, and fails those that reach past `fails_after`.
struct Counting {
    bytes: Vec<u8>,
    request_bytes: usize,
    gap_bytes: u64,
    fails_after: u64,
    requests: Requests,
}

impl ReadAt for Counting {
    fn size(&self) -> io::Result<u64> {
        Ok(self.bytes.len() as u64)
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let end = offset + out.len() as u64;
        if end > self.fails_after {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        self.requests.lock().unwrap().push(offset..end);
        out.copy_from_slice(&self.bytes[offset as usize..end as usize]);
        Ok(())
    }

    fn request_bytes(&self) -> usize {
        self.request_bytes
    }

    fn gap_bytes(&self) -> u64 {
        self.gap_bytes
    }
}

fn layers(count: usize, len: usize) -> Vec<Tensor> {
    let layer = |n| Array1::from_iter((0..len).map(|at| (n * len + at) as f32)).into_dyn().into();
    (0..count).map(layer).collect()
}

fn serving(model: &impl DeviceResident, name: &str) -> Counting {
    let folder = tempfile::tempdir().unwrap();
    model.save(folder.path().join(name)).unwrap();
    let bytes = std::fs::read(folder.path().join(name)).unwrap();
    Counting {
        bytes,
        request_bytes: 0,
        gap_bytes: 0,
        fails_after: u64::MAX,
        requests: Arc::default(),
    }
}

/// What `load` gives, and the requests that it makes once the checkpoint is open.
fn read(reader: Counting, load: impl Fn(Load) -> Load) -> (StateDict, Vec<Range<u64>>) {
    let requests = reader.requests.clone();
    let checkpoint = Checkpoint::from_reader("served", reader).unwrap();
    requests.lock().unwrap().clear();
    let dict = StateDict::read(load(checkpoint.into())).unwrap();
    (dict, requests.lock().unwrap().clone())
}

fn assert_holds(dict: &StateDict, model: &[Tensor]) {
    for (key, tensor) in dict {
        let own = &model[key.parse::<usize>().unwrap()];
        assert_eq!(tensor.view::<f32>().unwrap(), own.view().unwrap(), "{key}");
    }
}

#[test]
fn every_format_loads_through_a_reader() {
    let model = layers(5, 1000);
    for name in ["model.safetensors", "model.pt", "model.npz"] {
        let mut loaded = vec![Tensor::<f32>::default(); 5];
        loaded.load(Checkpoint::from_reader(name, serving(&model, name)).unwrap()).unwrap();
        assert_holds(&loaded.state_dict().unwrap(), &model);
    }
}

#[test]
fn opening_reads_only_the_front_of_a_safetensors_file() {
    let reader = serving(&layers(4, 1 << 18), "model.safetensors");
    let requests = reader.requests.clone();
    Checkpoint::from_reader("served", reader).unwrap();
    let requests = requests.lock().unwrap();
    assert!(requests.len() <= 4 && requests.iter().all(|it| it.end <= 64 << 10), "{requests:?}");
}

#[test]
fn the_reader_decides_the_size_of_requests() {
    // 4 MiB in one tensor, and in many.
    for model in [layers(1, 1 << 20), layers(1024, 1024)] {
        for (request_bytes, expected) in [(0, 16), (1 << 20, 4), (usize::MAX, 1)] {
            let reader = Counting { request_bytes, ..serving(&model, "model.safetensors") };
            let (dict, requests) = read(reader, |load| load);
            assert_eq!((dict.len(), requests.len()), (model.len(), expected), "{request_bytes}");
            assert_holds(&dict, &model);
        }
    }
}

#[test]
fn the_reader_decides_which_gaps_are_read_over() {
    let model = layers(10, 1024);
    for (gap_bytes, expected) in [(4095, 5), (4096, 1), (u64::MAX, 1)] {
        let reader = Counting { gap_bytes, ..serving(&model, "model.safetensors") };
        let (dict, requests) =
            read(reader, |load| ["0", "2", "4", "6", "8"].into_iter().fold(load, Load::only));
        assert_eq!((dict.len(), requests.len()), (5, expected), "{gap_bytes}");
        assert_holds(&dict, &model);
    }
}

#[test]
fn a_slice_asks_for_its_own_bytes() {
    let reader = serving(&layers(1, 1 << 20), "model.safetensors");
    let (dict, requests) =
        read(reader, |load| load.source("0", Source::key("0").slice(0, 100..200)));
    assert_eq!(dict["0"].view::<f32>().unwrap()[0], 100.0);
    assert_eq!(requests.iter().map(|it| it.end - it.start).collect::<Vec<_>>(), [400]);
}

#[test]
fn a_failing_reader_is_named_and_changes_nothing() {
    let reader =
        Counting { fails_after: 1 << 20, ..serving(&layers(2, 1 << 18), "model.safetensors") };
    let mut model = vec![Tensor::<f32>::zeros(vec![1 << 18]).unwrap(); 2];
    let error = model.load(Checkpoint::from_reader("served", reader).unwrap()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert!(error.to_string().contains("cannot read served: connection reset"), "{error}");
    assert!(model.iter().all(|layer| layer.view().unwrap().iter().all(|&x| x == 0.0)));
}

#[test]
fn a_reader_takes_a_limit() {
    let open = |limit| {
        let reader = serving(&layers(1, 1024), "model.safetensors");
        Checkpoint::options().limit(limit).open_reader("served", reader).unwrap()
    };
    assert_eq!(open(4095).read("0").unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(open(4096).read("0").unwrap().shape(), [1024]);
}

/// Holds each request for tensors until `wanted` are under way, and notes the most that ever were.
struct Slow {
    inner: Counting,
    wanted: usize,
    now_and_most: Arc<(Mutex<[usize; 2]>, Condvar)>,
}

impl ReadAt for Slow {
    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        if out.len() >= 256 << 10 {
            let (counts, changed) = &*self.now_and_most;
            let mut held = counts.lock().unwrap();
            *held = [held[0] + 1, held[1].max(held[0] + 1)];
            changed.notify_all();
            let patience = Duration::from_secs(20);
            drop(changed.wait_timeout_while(held, patience, |[_, most]| *most < self.wanted));
            std::thread::yield_now();
            counts.lock().unwrap()[0] -= 1;
        }
        self.inner.read_at(offset, out)
    }

    fn requests_in_flight(&self) -> Option<usize> {
        Some(self.wanted)
    }
}

#[test]
fn the_reader_decides_how_many_requests_are_in_flight() {
    let model = layers(80, 1 << 18);
    for wanted in [1, 70] {
        let (inner, now_and_most) = (serving(&model, "m.safetensors"), Arc::default());
        let reader = Slow { inner, wanted, now_and_most: Arc::clone(&now_and_most) };
        StateDict::read(Checkpoint::from_reader("m.safetensors", reader).unwrap()).unwrap();
        assert_eq!(*now_and_most.0.lock().unwrap(), [0, wanted]);
    }
}

#[test]
fn tensors_that_share_a_chunk_and_lie_apart_are_fetched_side_by_side() {
    let model = layers(20, 1 << 16);
    let (inner, now_and_most) = (serving(&model, "m.safetensors"), Arc::default());
    let reader = Slow { inner, wanted: 4, now_and_most: Arc::clone(&now_and_most) };
    let load = Load::new(Checkpoint::from_reader("m.safetensors", reader).unwrap());
    let dict = StateDict::read(load.only("{0..9}")).unwrap();
    assert!((0..10).all(|n| dict[&*n.to_string()] == *model[n]));
    assert_eq!(*now_and_most.0.lock().unwrap(), [0, 4]);
}
