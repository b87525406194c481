//! Broadcasts and means, and how they fail.

use paramtree::distributed::Group;
use paramtree::half::bf16;
use paramtree::mpi::topology::{Color, Communicator, SimpleCommunicator};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, ErrorKind, Param, StateDict};

use crate::gpu::Outcome;
use crate::{Net, as_rank, assert_fails, launch, net, on_ranks};

pub fn check_broadcast(group: &Group, device: &str) -> Outcome {
    let (root, own) = (group.size() - 1, net(group.rank() as u32));
    let mut lazy = if group.rank() == root {
        own.clone()
    } else {
        Net { biases: vec![Param::default(); 3], ..Net::default() }
    };
    let (mut shared, mut packed) = (own.clone(), own.clone());
    packed.to_device(device)?.pack()?;
    for model in [&mut lazy, &mut shared, &mut packed] {
        group.broadcast(model.to_device(device)?, root)?;
        assert_eq!(*model, net(root as u32));
    }
    assert!(own == net(group.rank() as u32) && packed.embed.is_packed());
    Ok(())
}

pub fn check_average(group: &Group, device: &str) -> Outcome {
    let (rank, ranks) = (group.rank() as f32, group.size() as f32);
    // Packed on no rank, on all, and on one.
    for packs in [false, true, rank == 0.0] {
        let mut model = (net(0), Param::<bf16, Ix1>::zeros(5)?, Param::<f32, Ix1>::zeros(1)?);
        model.to_device(device)?.2.set_trainable(false);
        if packs {
            model.pack()?;
        }
        model.0.embed.set_grad(net(0).embed.view()?.mapv(|it| it + rank * 2.0))?;
        if rank == 0.0 {
            model.0.biases[0].set_grad(Array1::from_elem(7, ranks))?;
        }
        // In bf16, 256 + 1 is 256.
        model.1.set_grad(Array1::from_elem(
            5,
            bf16::from_f32(if rank == 0.0 { 256.0 } else { 1.0 }),
        ))?;
        model.2.set_grad(Array1::from_elem(1, rank))?;
        group.average_gradients(&mut model)?;

        assert!(model.0.embed.grad() == Some(&net(ranks as u32 - 1).embed));
        assert_eq!(model.0.biases[0].grad().unwrap().to_array()?, Array1::from_elem(7, 1.0));
        assert_eq!(model.1.grad().unwrap().to_array()?[4], bf16::from_f32((255.0 + ranks) / ranks));
        assert_eq!(
            (model.2.grad().unwrap().to_array()?[0], model.0.embed.is_packed()),
            (rank, packs)
        );
    }
    Ok(())
}

#[test]
fn a_broadcast_fills_lazy_shared_and_packed_trees() {
    on_ranks(&[1, 3], |group, _| check_broadcast(group, ["cpu", "native:1"][group.rank() % 2]));
}

#[test]
fn gradients_get_their_mean_in_f32() {
    on_ranks(&[1, 3], |group, _| check_average(group, "cpu"));
}

#[test]
fn every_rank_ends_with_the_same_bits() {
    on_ranks(&[3], |group, _| {
        let mut model = (Param::<f32, Ix1>::zeros(5 << 20)?, Param::<f64, Ix1>::zeros(2)?);
        let noise = |n: usize| (n * (group.rank() + 2)) as f32 * 0.37;
        model.0.set_grad(Array1::from_shape_fn(5 << 20, noise))?;
        model.1.set_grad(Array1::from_elem(2, group.rank() as f64))?;
        group.average_gradients(&mut model)?;
        let own = model.0.take_grad().unwrap();
        let mut first = own.clone();
        group.broadcast(&mut first, 0)?;
        assert!(
            own.to_bytes()? == first.to_bytes()?
                && (own.view()?[(5 << 20) - 1] / noise((5 << 20) - 1)
                    - 3.0 / (group.rank() + 2) as f32)
                    .abs()
                    < 1e-5
        );
        assert_eq!(model.1.grad().unwrap().view()?[1], 1.0);
        Ok(())
    });
}

#[test]
fn a_mismatch_is_an_error_on_all_that_names_the_rank() {
    on_ranks(&[3], |group, _| {
        let mut model = net(group.rank() as u32);
        if group.rank() == 2 {
            model.biases[0] = Param::zeros(8)?;
        }
        let before = model.clone();
        assert_fails(
            group.average_gradients(&mut model),
            ErrorKind::Mismatch,
            &["rank 2", "`biases.0` as f32[8]", "f32[7]"],
        );
        assert_fails(
            group.broadcast(&mut model, 0),
            ErrorKind::Mismatch,
            &["rank 2", "`biases.0`"],
        );
        assert_fails(
            group.broadcast(&mut model, group.rank()),
            ErrorKind::Mismatch,
            &["rank 1", "root 1"],
        );
        assert_fails(group.broadcast(&mut model, 3), ErrorKind::InvalidInput, &["no rank 3"]);
        assert_fails(
            group.broadcast(&mut Net::default(), 1),
            ErrorKind::Unfilled,
            &["rank 1", "`embed`"],
        );
        let called = if group.rank() == 1 {
            group.broadcast(&mut (), 0)
        } else {
            group.average_gradients(&mut ())
        };
        assert_fails(called, ErrorKind::Mismatch, &["rank 1", "`broadcast`"]);
        assert_eq!(model, before);
        Ok(group.broadcast(&mut StateDict::new(), 0)?)
    });
}

#[test]
fn a_rank_that_leaves_or_panics_hangs_no_other() {
    if let Some((group, folder)) = as_rank() {
        if group.rank() == 1 {
            return assert!(!folder.ends_with("panics"));
        }
        let left = || {
            assert_fails(
                group.broadcast(&mut net(0), 0),
                ErrorKind::Cancelled,
                &["rank 1 has left"],
            )
        };
        return (0..2).for_each(|_| left());
    }
    crate::succeed(&mut launch(3, "leaves".as_ref()));
    let status = launch(3, "panics".as_ref()).output().unwrap().status;
    assert!(!status.success() && status.code() != Some(124), "{status}");
}

#[test]
fn a_rank_that_drops_one_group_while_the_others_use_another_hangs_none() {
    on_ranks(&[2], |_, _| {
        let (first, second) = (Group::world()?, Group::world()?);
        if first.rank() == 0 {
            assert_fails(
                first.broadcast(&mut net(0), 0),
                ErrorKind::Cancelled,
                &["rank 1 has left"],
            );
        }
        drop(second);
        Ok(())
    });
}

#[test]
fn a_rank_that_fails_ends_a_job_that_waits_in_a_call_of_its_own() {
    if let Some((group, _)) = as_rank() {
        if group.rank() == 1 {
            drop(group);
            std::process::exit(1);
        }
        return paramtree::mpi::traits::CommunicatorCollectives::barrier(
            &paramtree::mpi::topology::SimpleCommunicator::world(),
        );
    }
    let status = launch(2, "none".as_ref()).output().unwrap().status;
    assert!(!status.success() && status.code() != Some(124), "{status}");
}

#[test]
fn a_communicator_of_the_users_makes_a_group() {
    on_ranks(&[4], |world, _| {
        let half =
            SimpleCommunicator::world().split_by_color(Color::with_value(world.rank() as i32 % 2));
        let (group, mut model) = (Group::new(&half.unwrap())?, net(world.rank() as u32));
        group.broadcast(&mut model, 1)?;
        assert_eq!((group.size(), model.step), (2, 2 + world.rank() as u32 % 2));
        Ok(())
    });
}
