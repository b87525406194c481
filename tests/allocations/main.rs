//! Counts of heap allocations guard the speed on many small tensors. This has its own binary, for its own allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paramtree::{DeviceResident, Param, Prefetch, Shared, Tensor};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

/// A size that only one test asks for, and how often any thread has.
const LAYER: usize = 391 * 256;
static LAYERS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size());
        LAYERS.fetch_add(usize::from(layout.size() == LAYER), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had the pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const LEAVES: usize = 2000;

#[derive(DeviceResident)]
struct Block {
    weight: Param,
    #[resident(transient)]
    experts: BTreeMap<String, Option<Box<Param>>>,
    #[resident(persistent)]
    calls: u64,
}

fn leaf() -> Param {
    Param::zeros(vec![1, 2, 3, 4]).unwrap()
}

/// The most allocations of a reading walk, a changing walk, and a move to where the tree is.
fn allocations(tree: &mut impl DeviceResident) -> usize {
    let mut elements = 0;
    let mut count = |len| {
        elements += len;
        Ok(())
    };
    let start = ALLOCATIONS.get();
    tree.for_each_leaf(|_, leaf| count(leaf.len())).unwrap();
    let read = ALLOCATIONS.get();
    tree.for_each_leaf_mut(|_, leaf| count(leaf.len())).unwrap();
    let changed = ALLOCATIONS.get();
    tree.to_cpu().unwrap();
    let moved = ALLOCATIONS.get();
    assert_eq!(elements, 2 * LEAVES * 24);
    (read - start).max(changed - read).max(moved - changed)
}

#[test]
fn a_walk_of_a_plain_tree_allocates_nothing() {
    let experts = || [("first".to_owned(), Some(Box::new(leaf())))].into();
    let block = |_| Block { weight: leaf(), experts: experts(), calls: 0 };
    assert_eq!(allocations(&mut (0..LEAVES / 2).map(block).collect::<Vec<_>>()), 0);
}

#[test]
fn a_hash_map_is_sorted_in_one_allocation() {
    let mut tree: HashMap<_, _> = (0..LEAVES).map(|key| (key, leaf())).collect();
    // A changing walk first looks for `Shared` nodes, so it sorts twice.
    assert_eq!(allocations(&mut tree), 2);
}

#[test]
fn ties_are_noted_in_tables_that_double() {
    let mut tree: Vec<_> = (0..LEAVES).map(|_| Shared::new(leaf())).collect();
    let count = allocations(&mut tree);
    assert!(count <= 4 * LEAVES.ilog2() as usize, "{count} allocations");
}

#[test]
fn a_stream_allocates_one_window_of_layers() {
    let model = vec![Tensor::<u8, _>::zeros(LAYER).unwrap(); 20];
    let before = LAYERS.load(Relaxed);
    let stream = Prefetch::new("native:2").unwrap().window(3).layers(&model).unwrap();
    assert_eq!(stream.map(|layer| layer.unwrap().len()).sum::<usize>(), 20 * LAYER);
    assert_eq!(LAYERS.load(Relaxed) - before, 3);
}

/// The allocations that `work` makes on this thread, and their bytes, for each leaf.
#[cfg(target_os = "linux")]
fn per_leaf<T>(work: impl FnOnce() -> paramtree::Result<T>) -> (f64, usize) {
    let before = (ALLOCATIONS.get(), BYTES.get());
    work().unwrap();
    ((ALLOCATIONS.get() - before.0) as f64 / LEAVES as f64, (BYTES.get() - before.1) / LEAVES)
}

#[test]
#[cfg(target_os = "linux")] // Elsewhere the tensors' own memory comes from the heap too.
fn small_tensors_cost_little_bookkeeping() {
    // Each thread has costs of its own, which would make the count depend on the machine.
    paramtree::Tuning::new().threads(1).apply();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("small.safetensors");
    let mut tree: Vec<_> = (0..LEAVES).map(|_| Param::<f32, _>::zeros((32, 32)).unwrap()).collect();
    for (work, (allocations, bytes), most) in [
        ("move", per_leaf(|| tree.to_device("native:1")), (1.1, 300)),
        ("save", per_leaf(|| tree.save(&path)), (1.15, 880)),
        ("load", per_leaf(|| tree.load(&path)), (3.1, 1200)),
        ("read", per_leaf(|| paramtree::StateDict::read(&path)), (3.1, 900)),
    ] {
        assert!(allocations <= most.0 && bytes <= most.1, "{work}: {allocations} of {bytes} bytes");
    }
}

#[test]
fn a_transposed_tensor_is_not_held_twice() -> paramtree::Result<()> {
    use paramtree::{AnyTensor, DType, Load, StateDict, ndarray::Array2};
    let matrix = Array2::from_shape_fn((1501, 2003), |(row, column)| (row * 2003 + column) as f32);
    let folder = tempfile::tempdir()?;
    vec![Tensor::from(matrix.clone())].save(&folder)?;
    for dtype in [DType::F32, DType::F64] {
        let mut model = StateDict::from_iter([("0", AnyTensor::lazy(dtype, &[2003, 1501]))]);
        let before = BYTES.get();
        model.load(Load::new(&folder).transpose("0"))?;
        // On Linux the tensor's own memory is not the allocator's.
        let own = if cfg!(target_os = "linux") { 0 } else { model["0"].byte_len() };
        assert!(BYTES.get() - before < own + (4 << 20), "{}", BYTES.get() - before);
        assert!(model.cast(DType::F32)?["0"].view::<f32>()? == matrix.t().into_dyn());
    }
    Ok(())
}
