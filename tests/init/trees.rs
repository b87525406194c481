//! Which leaves of a tree are filled, and where.

use paramtree::half::f16;
use paramtree::init::{self, Init};
use paramtree::ndarray::{Array2, Ix1, Ix2, array};
use paramtree::{Device, DeviceResident, ErrorKind, KeyPath, Leaf, Param, Shared, Tensor};

use crate::gpu::{self, Fault};
use crate::{Outcome, seeded};

const WEIGHTS: Init = Init::normal(0.0, 0.02);

#[derive(DeviceResident, Clone)]
struct Linear {
    weight: Param<f32, Ix2>,
    bias: Param<f32, Ix1>,
}

#[derive(DeviceResident, Clone)]
struct Net {
    #[resident(shared)]
    embed: Shared<Param<f32, Ix2>>,
    blocks: Vec<Linear>,
    #[resident(shared)]
    head: Shared<Param<f32, Ix2>>,
    steps: Tensor<i64, Ix1>,
}

fn net(blocks: usize) -> Net {
    let embed = Shared::new(Param::lazy((10, 4)));
    let block = Linear { weight: Param::lazy((4, 4)), bias: Param::lazy(4) };
    Net { head: embed.clone(), embed, blocks: vec![block; blocks], steps: Tensor::lazy(1) }
}

fn usual(path: &KeyPath, leaf: Leaf<'_>) -> Option<Init> {
    let random = leaf.dtype().is_float() && path.name() != "bias";
    Some(if random { WEIGHTS } else { Init::constant(0.0) })
}

/// What the first call after `seed` gives a leaf. It leaves that seed as if it had just been set.
fn drawn_at(seed: u64, path: &str, shape: (usize, usize)) -> Outcome<Array2<f32>> {
    paramtree::manual_seed_all(seed);
    let drawn = WEIGHTS.tensor(path, shape)?.to_array()?;
    paramtree::manual_seed_all(seed);
    Ok(drawn)
}

fn lazy_paths(tree: &impl DeviceResident) -> Outcome<Vec<String>> {
    let mut paths = Vec::new();
    tree.for_each_leaf(|path, leaf| {
        paths.extend(leaf.is_lazy().then(|| path.to_string()));
        Ok(())
    })?;
    Ok(paths)
}

#[test]
fn each_leaf_gets_its_own_rule_and_the_values_of_its_path_whatever_else_the_tree_holds() -> Outcome
{
    let _turn = seeded(1);
    for mut net in [net(2), net(5)] {
        init::fill(&mut net, usual)?;
        assert_eq!(net.blocks[1].weight.view()?, drawn_at(1, "blocks.1.weight", (4, 4))?);
        assert_ne!(net.blocks[1].weight.view()?, net.blocks[0].weight.view()?);
        assert_eq!(net.blocks[1].bias.view()?, array![0.0, 0.0, 0.0, 0.0]);
        assert_eq!(net.steps.view()?, array![0]);
    }
    Ok(())
}

#[test]
fn fill_asks_only_about_lazy_leaves_and_none_leaves_one_lazy() -> Outcome {
    let _turn = seeded(4);
    let mut net = net(1);
    net.blocks[0].bias.assign(array![1.0, 2.0, 3.0, 4.0])?;
    let mut asked = Vec::new();
    init::fill(&mut net, |path, leaf| {
        asked.push(path.to_string());
        leaf.is_trainable().then_some(WEIGHTS)
    })?;
    assert_eq!(asked, ["embed", "blocks.0.weight", "steps"]);
    assert_eq!(lazy_paths(&net)?, ["steps"]);
    assert_eq!(net.blocks[0].bias.view()?, array![1.0, 2.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn refill_replaces_values_but_not_gradients_or_clones() -> Outcome {
    let mut param = Param::from(array![1.0_f32, 2.0]);
    param.set_grad(array![3.0, 4.0])?;
    let clone = param.clone();
    init::refill(&mut param, |_, _| Some(Init::constant(9.0)))?;
    assert_eq!(param.view()?, array![9.0, 9.0]);
    assert_eq!(param.grad().unwrap().view()?, array![3.0, 4.0]);
    assert_eq!(clone.view()?, array![1.0, 2.0]);
    Ok(())
}

#[test]
fn a_tie_is_filled_once_by_its_first_path_with_an_answer() -> Outcome {
    let _turn = seeded(2);
    for (answered, key) in [(&["embed", "head"][..], "embed"), (&["head"], "head")] {
        let mut net = net(0);
        init::fill(&mut net, |path, _| answered.contains(&path.as_str()).then_some(WEIGHTS))?;
        assert_eq!(net.embed.read().view()?, drawn_at(2, key, (10, 4))?);
        assert_eq!(net.head.read().view()?.as_ptr(), net.embed.read().view()?.as_ptr());
    }
    Ok(())
}

#[test]
fn a_rule_that_does_not_suit_a_leaf_names_it_and_fills_nothing() -> Outcome {
    let _turn = seeded(5);
    let mut net = net(1);
    let all = lazy_paths(&net)?;
    for (init, start) in [
        (WEIGHTS, "`steps`: random values need a float"),
        (Init::xavier_normal(1.0), "`blocks.0.bias`: a fan needs two or more axes"),
    ] {
        let error = init::fill(&mut net, |_, _| Some(init)).unwrap_err();
        assert!(error.to_string().starts_with(start), "{error}");
    }
    net.blocks[0].bias = Param::default();
    let error = init::fill(&mut net, usual).unwrap_err();
    assert!(error.to_string().starts_with("`blocks.0.bias`: a tensor made by `default()`"));
    assert_eq!(lazy_paths(&net)?, all);
    Ok(())
}

#[test]
fn an_overflow_or_a_full_device_fills_nothing_and_frees_all() -> Outcome {
    let _turn = seeded(6);
    let device: Device = "native:21".parse()?;
    let mut pair = (Tensor::<f32, _>::lazy(1000), Tensor::<f16, _>::lazy(1000)).copy_to(device)?;
    let error = init::fill(&mut pair, |_, _| Some(Init::normal(0.0, 1e6))).unwrap_err();
    assert!(error.to_string().starts_with("`1`: ") && error.to_string().ends_with("fit in f16"));

    device.set_memory_limit(Some(5000));
    assert_eq!(init::fill(&mut pair, usual).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((lazy_paths(&pair)?.len(), device.allocated_bytes()), (2, 0));
    Ok(())
}

#[test]
fn a_split_tree_is_filled_where_each_leaf_is() {
    gpu::test(|_| {
        let _turn = seeded(3);
        let mut net = net(2);
        net.blocks[0].to_device("@cupy:0")?;
        net.blocks[1].to_device("native:1")?;
        init::fill(&mut net, usual)?;
        for (n, spec) in ["@cupy:0", "native:1"].into_iter().enumerate() {
            let weight = &net.blocks[n].weight;
            assert_eq!(weight.device(), spec.parse()?);
            assert_eq!(weight.to_array()?, drawn_at(3, &format!("blocks.{n}.weight"), (4, 4))?);
        }
        Ok(())
    });
}

#[test]
fn many_small_leaves_reach_the_gpu_in_one_allocation_and_one_copy() {
    gpu::Setup::new().strict().run(|gpu| {
        let _turn = seeded(7);
        let mut net = net(500);
        net.to_device("cuda:0")?;
        let (result, counts) = gpu.counting(|| init::fill(&mut net, usual));
        result?;
        assert_eq!((counts.allocs, counts.copies(), counts.pageable_bytes), (1, 1, 0));
        Ok(())
    });
}

#[test]
fn a_gpu_model_is_never_whole_on_the_host() {
    gpu::Setup::new().strict().alone().run(|gpu| {
        paramtree::Tuning::new().chunk_bytes(1 << 20).ring_buffers(4).apply();
        let mut layers = vec![Param::<f32, _>::lazy((2048, 1024)); 8].copy_to("cuda:0")?;
        // With this limit, making any tensor on the CPU would fail.
        Device::CPU.set_memory_limit(Some(0));
        let (result, counts) =
            gpu.counting(|| init::fill(&mut layers, |_, _| Some(Init::constant(0.5))));
        result?;
        assert_eq!((counts.uploaded_bytes, counts.pageable_bytes), (64 << 20, 0));
        assert!(gpu.counter("pinned_bytes_peak") <= 4 << 20);
        assert_eq!(layers[7].to_array()?[[2047, 1023]], 0.5);
        Ok(())
    });
}

#[test]
fn failing_each_allocation_and_copy_in_turn_fills_nothing() {
    gpu::Setup::new().strict().run(|gpu| {
        for fault in [Fault::Alloc, Fault::Copy] {
            let mut layers = vec![Param::<f32, _>::lazy(1 << 18); 3].copy_to("cuda:0")?;
            let mut fill = || init::fill(&mut layers, |_, _| Some(Init::constant(1.0))).is_ok();
            let failures =
                (1..).take_while(|&nth| gpu.failing(fault, nth, &mut fill) == (false, true));
            // Had a failed call filled a leaf, the later ones would have had less to fail on.
            assert_eq!(failures.count(), 3, "{fault:?}");
            assert!(lazy_paths(&layers)?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn a_leaf_that_is_placed_on_disk_is_left_to_its_checkpoint() -> Outcome {
    let _turn = seeded(8);
    let mut layers = vec![Param::<f32, _>::lazy(4); 2];
    layers.place(&serde_json::from_str(r#"{"0": "cpu", "1": "disk"}"#)?)?;
    init::fill(&mut layers, usual)?;
    assert_eq!(lazy_paths(&layers)?, ["1"]);
    Ok(())
}
