//! Wherever the user's code panics, each leaf stays whole, no node stays locked, and nothing leaks.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use paramtree::{DeviceResident, Flow, KeyPath, Leaf, LeafMut, Result, Save, ToDeviceVisitor};
use paramtree::{Value, ValueMut, Visitor, VisitorMut, Walker, WalkerMut};

use crate::gpu::{self, Outcome};
use crate::random::for_seeds;
use crate::sample::{Node, Recipe};

thread_local! {
    /// The calls of [`tick`] that are left before one panics.
    static FUSE: Cell<Option<u32>> = const { Cell::new(None) };
}

struct OnPurpose;

fn tick() {
    if FUSE.replace(FUSE.get().and_then(|left| left.checked_sub(1))) == Some(0) {
        // Unlike `panic!`, this prints nothing.
        resume_unwind(Box::new(OnPurpose));
    }
}

/// Runs `work` on a fresh tree with the first tick panicking, then the second, and so on.
fn panic_at_each_tick(recipe: Recipe, work: impl Fn(&mut Vec<Node>) -> Result<()>) -> Outcome {
    for healthy in 0.. {
        let mut sample = recipe.filled()?;
        FUSE.set(Some(healthy));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut sample.tree)));
        FUSE.set(None);
        sample.assert_whole();
        sample.with_tree(sample.tree.deep_clone()?).assert_whole();
        // Another thread would wait for ever on a node that stayed locked.
        thread::scope(|scope| scope.spawn(|| sample.tree.to_cpu().map(drop)).join().unwrap())?;
        match outcome {
            Err(payload) => assert!(payload.is::<OnPurpose>(), "another panic followed"),
            Ok(result) => {
                assert!(healthy > 0, "nothing ticked");
                return Ok(result?);
            }
        }
    }
    unreachable!()
}

/// Ticks in every hook, and passes each on.
struct Ticking<V>(V);

macro_rules! hooks {
    ($($hook:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $hook(&mut self, $($argument: $type),*) -> Result<$result> {
            tick();
            self.0.$hook($($argument),*)
        }
    )*};
}

impl<V: Visitor> Visitor for Ticking<V> {
    hooks! {
        visit(path: &KeyPath, leaf: Leaf<'_>) -> ();
        enter(path: &KeyPath) -> Flow;
        leave(path: &KeyPath) -> ();
        visit_tie(path: &KeyPath, first: &KeyPath) -> ();
        visit_value(path: &KeyPath, value: Value<'_>) -> ();
    }
}

impl<V: VisitorMut> VisitorMut for Ticking<V> {
    hooks! {
        prepare(tree: &dyn DeviceResident) -> ();
        visit(path: &KeyPath, leaf: LeafMut<'_>) -> ();
        enter(path: &KeyPath) -> Flow;
        leave(path: &KeyPath) -> ();
        visit_tie(path: &KeyPath, first: &KeyPath) -> ();
        visit_value(path: &KeyPath, value: ValueMut<'_>) -> ();
        finish() -> ();
    }
}

struct Reading;

impl Visitor for Reading {
    fn visit(&mut self, _: &KeyPath, leaf: Leaf<'_>) -> Result<()> {
        leaf.to_bytes().map(drop)
    }
}

#[test]
fn a_panic_in_any_hook_of_a_visitor() {
    gpu::test(|_| {
        for_seeds(5, |seed| {
            let (recipe, mover) = (Recipe::small(seed), || ToDeviceVisitor::new("cuda:0"));
            panic_at_each_tick(recipe, |tree| tree.accept(&mut Ticking(Reading)))?;
            panic_at_each_tick(recipe, |tree| tree.accept_mut(&mut Ticking(mover()?)))?;
            panic_at_each_tick(recipe, |tree| tree.accept_mut(&mut Ticking(mover()?.incremental())))
        })
    });
}

/// A part of a tree whose hand-written methods tick.
struct Trap;

impl DeviceResident for Trap {
    fn walk(&self, _: &mut Walker<'_>) -> Result<()> {
        tick();
        Ok(())
    }

    fn walk_mut(&mut self, _: &mut WalkerMut<'_>) -> Result<()> {
        tick();
        Ok(())
    }
}

impl Clone for Trap {
    fn clone(&self) -> Self {
        tick();
        Self
    }
}

#[test]
fn a_panic_in_a_hand_written_walk_or_clone() {
    gpu::test(|_| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        for_seeds(5, |seed| {
            panic_at_each_tick(Recipe::small(seed), |tree| {
                let mut trapped: Vec<_> = tree.iter_mut().map(|part| (part, Trap)).collect();
                trapped.to_device("cuda:0")?.save(Save::new(&path).sync(false))?;
                trapped.load(&path)?;
                trapped.on_device("native:1", |_| tick())?;
                (tree.clone(), Trap, tree.clone()).copy_to("native:2").map(drop)
            })
        })
    });
}
