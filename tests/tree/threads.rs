//! `Shared` nodes between threads.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::thread;

use paramtree::{Device, DeviceResident, ErrorKind, LeafMut, Prefetch, Result, Save, Shared};
use paramtree::{StateDict, ToDeviceVisitor, Walker, WalkerMut};

use crate::common::*;

fn add_one(node: &Shared<Weight>) {
    node.write().view_mut().unwrap()[0] += 1.0;
}

#[test]
fn a_write_that_starts_during_a_move_lands_on_the_moved_tensor() {
    let (mut net, device) = (tied(), own_device());
    let (copying, wait_for_copying) = mpsc::channel();
    let (writing, wait_for_writing) = mpsc::channel::<()>();
    let head = net.head.clone();
    let writer = thread::spawn(move || {
        wait_for_copying.recv().unwrap();
        drop(writing);
        let mut guard = head.write();
        guard.view_mut().unwrap()[0] += 1.0;
        guard.device()
    });
    let mut visitor = ToDeviceVisitor::new(device).unwrap().progress(move |_| {
        // Both fail once the writer is on its way, which is all that this waits for.
        let _ = (copying.send(()), wait_for_writing.recv());
        ControlFlow::Continue(())
    });
    net.accept_mut(&mut visitor).unwrap();
    assert_eq!(writer.join().unwrap(), device);
    assert_eq!(first(&net.embed.read()), 2.0);
}

#[test]
fn no_write_is_lost_among_many_moves() {
    let (mut net, devices) = (tied(), [own_device(), Device::CPU]);
    let head = net.head.clone();
    let mut writes = 0.0;
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            for device in devices.repeat(200) {
                net.to_device(device).unwrap();
            }
        });
        // Above 2^24 an `f32` stops counting.
        while !mover.is_finished() && writes < 1e6 {
            add_one(&head);
            writes += 1.0;
        }
    });
    assert_eq!(first(&head.read()), 1.0 + writes);
}

#[test]
fn trees_that_hold_nodes_in_opposite_orders_move_whole_and_do_not_deadlock() {
    let forward: Vec<_> = (0..8).map(|_| Shared::new(weight(1.0))).collect();
    let backward = forward.iter().rev().cloned().collect();
    let round = Barrier::new(2);
    let work = |mut tree: Vec<Shared<Weight>>| {
        let devices = [own_device(), own_device()];
        let in_use = devices.repeat(100).into_iter().map(|device| {
            round.wait();
            let moved = tree.to_device(device).map(drop);
            round.wait();
            moved.and_then(|()| tree.devices()).map_or(0, |devices| devices.len())
        });
        in_use.collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| work(backward));
        assert_eq!(work(forward), [1; 200]);
        assert_eq!(other.join().unwrap(), [1; 200]);
    });
}

#[test]
fn a_move_waits_for_another_threads_guard() {
    let (mut net, device) = (tied(), own_device());
    let head = net.head.clone();
    let mut guard = head.write();
    thread::scope(|scope| {
        scope.spawn(|| net.to_device(device).map(drop).unwrap());
        guard.view_mut().unwrap().fill(4.0);
        drop(guard);
    });
    assert_eq!((first(&head.read()), head.read().device()), (4.0, device));
}

#[test]
fn deep_clones_on_several_threads_do_not_share_their_copies() {
    let net = tied();
    let clone_and_write = || {
        for _ in 0..200 {
            let copy = net.deep_clone().unwrap();
            add_one(&copy.embed);
            assert_eq!(first(&copy.head.read()), 2.0);
        }
    };
    thread::scope(|scope| {
        scope.spawn(clone_and_write);
        clone_and_write();
    });
    assert_eq!(first(&net.head.read()), 1.0);
}

#[test]
fn a_copy_takes_every_node_at_one_moment() {
    let nodes: Vec<_> = (0..32).map(|_| Shared::new(weight(0.0))).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("nodes.safetensors");
    let versions = |dict: StateDict| {
        let values = dict.iter().map(|(_, tensor)| tensor.view::<f32>().unwrap()[0] as u32);
        values.collect::<BTreeSet<_>>().len()
    };
    let (mut trained, done) = (nodes.clone(), AtomicBool::new(false));
    let mixed = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let step = |_: &_, mut leaf: LeafMut<'_>| leaf.view_mut().map(|mut it| it += 1_f32);
                trained.for_each_leaf_mut(step).unwrap();
            }
        });
        let copies = (0..100).flat_map(|_| {
            nodes.save(Save::new(&path).sync(false)).unwrap();
            [nodes.state_dict(), nodes.deep_clone().unwrap().state_dict(), StateDict::read(&path)]
        });
        let mixed = copies.map(|copy| copy.map(versions)).filter(|it| !matches!(it, Ok(1))).count();
        done.store(true, Relaxed);
        mixed
    });
    assert_eq!(mixed, 0);
}

#[test]
fn writers_that_are_seldom_idle_do_not_starve_a_copy() {
    let (nodes, done) =
        (Vec::from_iter((0..12).map(|_| Shared::new(weight(0.0)))), AtomicBool::new(false));
    let busy = Barrier::new(nodes.len() + 1);
    let pause = |micros| thread::sleep(std::time::Duration::from_micros(micros));
    thread::scope(|scope| {
        for (node, n) in nodes.iter().zip(0..) {
            let (done, busy) = (&done, &busy);
            scope.spawn(move || {
                busy.wait();
                while !done.load(Relaxed) {
                    let guard = node.write();
                    pause(10_000 + 700 * n);
                    drop(guard);
                    pause(500);
                }
            });
        }
        busy.wait();
        pause(30_000);
        let copy = nodes.state_dict();
        done.store(true, Relaxed);
        assert_eq!(copy.unwrap().len(), 12);
    });
}

#[test]
fn a_guard_that_is_held_across_a_prefetch_is_an_error_and_no_deadlock() {
    let (table, device) = (Shared::new(weight(1.0)), own_device());
    // The third value is taken from its source before the guard, and fetched after it.
    let (locked, wait_for_lock) = mpsc::channel::<()>();
    let values = [
        (Gated(None), Some(Shared::new(weight(0.0)))),
        (Gated(Some(wait_for_lock)), None),
        (Gated(None), Some(table.clone())),
        (Gated(None), Some(table.clone())),
    ];
    let mut stream = Prefetch::new(device).unwrap().window(3).values(values).unwrap();
    stream.next().unwrap().unwrap();
    let guard = table.read();
    drop(locked);
    stream.next().unwrap().unwrap();
    assert_fails(stream.next().unwrap(), ErrorKind::InvalidTree, &["value 2", "drop its guard"]);

    drop(guard);
    assert_eq!(stream.next().unwrap().unwrap().device(), device);
}

/// Its move waits until the channel is closed.
struct Gated(Option<mpsc::Receiver<()>>);

impl DeviceResident for Gated {
    fn walk(&self, _: &mut Walker<'_>) -> Result<()> {
        Ok(())
    }

    fn walk_mut(&mut self, _: &mut WalkerMut<'_>) -> Result<()> {
        self.0.iter().flatten().for_each(drop);
        Ok(())
    }
}
