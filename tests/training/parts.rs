//! Choosing leaves, walking several trees, and gradients.

use std::panic::{AssertUnwindSafe, catch_unwind};

use paramtree::half::bf16;
use paramtree::{DType, DeviceResident, Error, ErrorKind, Filter, Param, StateDict};

use crate::gpu::Gpu;
use crate::{Outcome, assert_fails, keys, net, vector};

#[test]
fn a_filter_chooses_by_role_and_by_any_path_of_a_tie() -> Outcome {
    let mut model = net(2);
    model.part_mut("head.*")?.set_trainable(false)?;
    assert!(!model.embed.is_trainable());
    assert_eq!(
        keys(&model.part(Filter::trainable().except("*.bias"))?),
        ["layers.0.weight", "layers.1.weight"]
    );

    assert_eq!(keys(&(model.part("embed")?,)), ["0.embed", "0.head.weight"]);
    assert_eq!(model.part("step")?.state_dict()?.plain_values().len(), 1);
    assert_fails(model.part(Filter::all().except("bias")), ErrorKind::Mismatch, "`bias`");
    Ok(())
}

#[test]
fn a_part_is_saved_loaded_and_moved_alone() -> Outcome {
    let (mut model, mut bytes) = (net(2), Vec::new());
    model.layers[1].weight.view_mut()?.fill(7.0);
    model.part("layers.1.*")?.save_to(&mut bytes, "a.pt")?;
    let mut other = net(2);
    other
        .part_mut("layers.1.*")?
        .to_device("native:1")?
        .load(paramtree::Checkpoint::from_bytes(bytes)?)?;
    assert_eq!((&other, other.devices()?.len()), (&model, 2));
    Ok(())
}

#[test]
fn state_zips_with_its_model_though_a_layer_is_frozen() -> Outcome {
    let mut model = net(2);
    model.part_mut("layers.0.*")?.set_trainable(false)?;
    let (mut state, mut met) = (model.zeros_like_parameters()?, Vec::new());
    model.zip_leaves(&state, |path, _, _| {
        met.push(path.to_string());
        Ok(())
    })?;
    state.zip_leaves_mut(&model, |path, _, _| {
        met.push(path.to_string());
        Ok(())
    })?;
    assert_eq!(met, ["embed", "layers.1.weight"].repeat(2));

    state.remove("embed");
    assert_fails(model.zip_leaves(&state, |_, _, _| Ok(())), ErrorKind::Mismatch, "`embed`");
    let half = Param::<bf16>::zeros(vec![3])?.zeros_like_parameters_as(DType::F32)?;
    assert_eq!(half[""].view::<f32>()?.len(), 3);
    Ok(())
}

#[test]
fn many_trees_are_written_in_place_and_are_whole_after_an_error_or_a_panic() -> Outcome {
    let mut model = net(2);
    let (mut first, mut second) = (model.zeros_like_parameters()?, net(2));
    second.pack()?;
    let address = |dict: &StateDict| dict["embed"].view::<f32>().unwrap().as_ptr();
    let before = address(&first);
    model.zip_many_mut([&mut first, &mut second], |_, leaf, [mut a, mut b]| {
        a.view_mut::<f32>()?.assign(&leaf.view()?);
        b.view_mut::<f32>().map(|mut it| it.fill(1.0))
    })?;
    assert_eq!((&first["embed"], address(&first)), (&**model.embed, before));
    assert_eq!((second.embed.view()?.sum(), second.mean.view()?.sum()), (2.0, 6.0));

    let failed = model.zip_many_mut([&mut first], |_, _, _| Err(Error::other("stop")));
    assert_fails(failed, ErrorKind::Other, "`embed`: stop");
    assert!(
        catch_unwind(AssertUnwindSafe(|| model.zip_many_mut([&mut first], |_, _, _| panic!())))
            .is_err()
    );
    assert!(address(&first) == before && second.embed.is_packed());
    Ok(())
}

#[test]
fn gradients_add_up_and_are_zeroed_where_they_lie() -> Outcome {
    let (gpu, mut model) = (Gpu::open(), net(1));
    for _ in 0..2 {
        model.embed.grad_or_zeros()?.view_mut()?.scaled_add(1.0, &vector(2.0));
    }
    let (address, kept) =
        (model.embed.grad().unwrap().view()?.as_ptr(), model.embed.grad().unwrap().to_array()?);
    model.zero_grads()?;
    let grad = model.embed.grad().unwrap().view()?;
    assert_eq!((kept, grad.sum(), grad.as_ptr()), (vector(4.0), 0.0, address));
    assert!(model.layers[0].weight.grad().is_none());

    model.embed.set_grad(vector(1.0))?;
    let clone = model.clone();
    model.zero_grads()?;
    assert_eq!(clone.embed.grad().unwrap().view()?.sum(), 2.0);

    model.embed.set_grad(vector(1.0))?;
    let used = model.to_device("cuda:0")?.device().allocated_bytes();
    model.zero_grads()?;
    assert_eq!(
        (model.embed.grad().unwrap().to_array()?, model.device().allocated_bytes()),
        (vector(0.0), used)
    );
    drop((model, gpu));
    Ok(())
}
