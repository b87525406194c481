//! Which tensors a save's dtype narrows.

use std::path::Path;
use std::sync::mpsc;

use paramtree::ndarray::{Array1, ArrayD, Ix1, arr1};
use paramtree::{
    AnyTensor, DType, DeviceResident, ErrorKind, Param, Result, Role, Save, StateDict, Tensor,
    convert,
};
use tempfile::tempdir;

use crate::common::*;
use crate::warnings::warnings;

/// Keys of published checkpoints, with their ranks.
const PARAMETERS: &[(&str, usize)] = &[
    ("model.layers.0.self_attn.v_proj.weight", 2),
    ("h.0.attn.c_attn.bias", 1),
    ("blocks.0.attn.v.weight", 2),
    ("params.LayerNorm_0.scale", 1),
    ("logit_scale", 0),
    ("stages.0.layer_scale_1", 1),
    ("transformer_blocks.0.scale_shift_table", 2),
    ("embeddings.mask_token", 3),
    ("time_embedding.linear_1.weight", 2),
    ("momentum_encoder.conv1.weight", 4),
    ("dense/kernel:0", 2),
];

const BUFFERS: &[(&str, usize)] = &[
    ("step", 1),
    ("state.0.sum", 2),
    ("optG.state.12.prev", 2),
    ("alphas_cumprod", 1),
    ("betas", 1),
    ("fc.fake_quant.scale", 1),
    ("trainer.global_step", 0),
    ("best_loss", 0),
    ("rotary_emb.inv_freq", 1),
    ("rotary_emb.cos_cached", 2),
    ("freqs_cos", 2),
    ("rope.freqs", 1),
    ("mlp.up_proj.weight_scale_inv", 2),
    ("mlp.up_proj.weight_scale", 2),
    ("mlp.up_proj.weight_scale_2", 0),
    ("mlp.up_proj.input_scale", 1),
    ("attn.k_scale", 1),
    ("fc.scale_weight", 1),
    ("fc.scales", 2),
    ("fc.biases", 2),
    ("fc.SCB", 1),
    ("fc.weight.absmax", 1),
    ("fc.weight.nested_quant_map", 1),
    ("bn1.running_var", 1),
    ("bn/moving_variance:0", 1),
    ("batch_stats.BatchNorm_0.mean", 1),
    ("h.0.attn.bias", 4),
    ("h.0.attn.masked_bias", 0),
    ("state.0.exp_avg_sq", 2),
    ("exp_avg.fc.weight", 2),
    ("state.3.momentum_buffer", 2),
    ("optimizer.slots.0", 2),
    ("opt_state.0.nu.dense.kernel", 2),
];

/// A tensor of a number that neither f16 nor bf16 holds exactly.
fn inexact(rank: usize) -> AnyTensor {
    ArrayD::from_elem(vec![2; rank], 1001.1_f32).into()
}

fn dict(keys: &[(&str, usize)]) -> StateDict {
    keys.iter().map(|&(key, rank)| (key, inexact(rank))).collect()
}

/// The keys that the checkpoint has in `dtype`, sorted.
fn keys_in(dtype: DType, path: impl AsRef<Path>) -> Vec<String> {
    let saved = tensors_of(&StateDict::read(path.as_ref()).unwrap());
    saved.into_iter().filter(|(_, tensor)| tensor.0 == dtype).map(|(key, _)| key).collect()
}

fn sorted(keys: &[(&str, usize)]) -> Vec<String> {
    tensors_of(&dict(keys)).into_keys().collect()
}

#[test]
fn the_guess_knows_the_keys_of_published_checkpoints() {
    for (keys, role) in [(PARAMETERS, Role::Parameter), (BUFFERS, Role::Buffer)] {
        for &(key, rank) in keys {
            assert_eq!(Role::guess(key, DType::F32, rank), role, "{key}");
            assert_eq!(Role::guess(key, DType::I32, rank), Role::Buffer, "{key}");
        }
    }
}

#[test]
fn a_file_or_a_tree_with_no_param_is_narrowed_by_the_guess() -> Outcome {
    let (folder, tree) = (tempdir()?, dict(&[PARAMETERS, BUFFERS].concat()));
    let [whole, saved, converted] = ["a.pt", "b.pt", "c.pt"].map(|name| folder.path().join(name));
    tree.save(&whole)?;
    tree.save(Save::new(&saved).dtype(DType::BF16))?;
    convert(&whole, Save::new(&converted).dtype(DType::BF16))?;
    for path in [saved, converted] {
        assert_eq!(keys_in(DType::BF16, &path), sorted(PARAMETERS));
        let back = StateDict::read(&path)?;
        for &(key, rank) in BUFFERS {
            assert_eq!(back[key].to_bytes()?, inexact(rank).to_bytes()?, "{key}");
        }
    }
    Ok(())
}

#[derive(DeviceResident, Clone)]
struct Layer {
    weight: Param<f32, Ix1>,
    table: Tensor<f32, Ix1>,
}

fn layer(value: f32) -> Layer {
    Layer { weight: arr1(&[value]).into(), table: arr1(&[value]).into() }
}

#[test]
fn a_tree_that_has_params_is_taken_at_its_word() -> Outcome {
    #[derive(DeviceResident)]
    struct Net {
        layer: Layer,
        mask: Param<f32, Ix1>,
        weight_scale_inv: Param<f32, Ix1>,
    }
    let Layer { weight, .. } = layer(1.0);
    let net = Net { layer: layer(1.0), mask: weight.clone(), weight_scale_inv: weight };
    let folder = tempdir()?;
    net.save(Save::new(&folder).dtype(DType::F16))?;
    assert_eq!(keys_in(DType::F16, &folder), ["layer.weight", "mask"]);
    Ok(())
}

#[test]
fn optimizer_state_is_left_alone_even_if_it_is_made_of_params() -> Outcome {
    #[derive(DeviceResident)]
    struct Moments {
        mean: Layer,
        variance: Layer,
    }
    #[derive(DeviceResident)]
    struct Trainer {
        model: Layer,
        average: Layer,
        state: Moments,
        adam: [Layer; 2],
        slots: StateDict,
    }
    let (model, tiny) = (layer(1.0), || layer(1e-12));
    let trainer = Trainer {
        average: model.clone(),
        state: Moments { mean: tiny(), variance: tiny() },
        adam: [tiny(), tiny()],
        slots: model.zeros_like_parameters()?,
        model,
    };
    let folder = tempdir()?;
    trainer.save(Save::new(&folder).dtype(DType::F16))?;
    assert_eq!(keys_in(DType::F16, &folder), ["average.weight", "model.weight"]);
    Ok(())
}

#[test]
fn a_tensors_neighbours_reveal_moments_and_scales() -> Outcome {
    let keys = ["l1.W.m", "l1.W.v", "attn.v", "norm.scale", "w1.scale"].map(|key| (key, 1));
    let mut tree = dict(&keys);
    tree.insert("w1.weight", patterned(DType::I8, &[2, 2]));
    let folder = tempdir()?;
    tree.save(Save::new(&folder).dtype(DType::BF16))?;
    assert_eq!(keys_in(DType::BF16, &folder), ["attn.v", "norm.scale"]);
    Ok(())
}

#[test]
fn every_float_is_widened() -> Outcome {
    let folder = tempdir()?;
    dict(BUFFERS).save(Save::new(&folder).dtype(DType::F64))?;
    assert_eq!(keys_in(DType::F64, &folder), sorted(BUFFERS));

    // NumPy has no bf16, and f16 would not hold it.
    let tree =
        ["weight", "inv_freq"].map(|key| (key, AnyTensor::zeros(DType::BF16, &[2]).unwrap()));
    let path = folder.path().join("other.npz");
    StateDict::from_iter(tree).save(Save::new(&path).dtype(DType::F16))?;
    assert_eq!([DType::F16, DType::F32].map(|it| keys_in(it, &path)), [["weight"], ["inv_freq"]]);
    Ok(())
}

#[test]
fn the_callback_or_else_the_log_tells_what_was_kept() -> Outcome {
    let (folder, tree) = (tempdir()?, [layer(1.0), layer(2.0)]);
    let save = Save::new(&folder).dtype(DType::BF16);
    let (sender, kept) = mpsc::channel();
    let asking =
        save.clone().on_kept(move |key, dtype| sender.send(format!("{key} {dtype}")).unwrap());
    let (outcome, logged) = warnings(|| tree.save(asking));
    outcome?;
    assert!(kept.try_iter().eq(["0.table f32", "1.table f32"]) && logged.is_empty());

    let (outcome, logged) = warnings(|| tree.save(save));
    outcome?;
    assert!(matches!(&logged[..], [line] if line.contains("2 of") && line.contains("`0.table`")));
    Ok(())
}

#[test]
fn a_pattern_chooses_otherwise_and_the_last_one_decides() -> Outcome {
    let (folder, tree) = (tempdir()?, [layer(1.0), layer(2.0)]);
    let save = Save::new(&folder).dtype_for("*.table", DType::F16).dtype(DType::BF16);
    tree.save(save.clone().dtype_for("1.*", DType::F32).dtype_for("1.weight", DType::F64))?;
    let found = [DType::BF16, DType::F16, DType::F64, DType::F32].map(|it| keys_in(it, &folder));
    assert_eq!(found, [["0.weight"], ["0.table"], ["1.weight"], ["1.table"]]);

    assert_fails(
        tree.save(save.clone().dtype_for("table", DType::F16)),
        ErrorKind::Mismatch,
        "`table`",
    );
    assert_fails(tree.save(save.dtype_for("*", DType::I8)), ErrorKind::InvalidInput, "i8");
    Ok(())
}

#[test]
fn a_tensor_that_would_become_all_zeros_is_an_error() -> Outcome {
    // Longer than one piece of a save, and odd.
    const LEN: usize = (2 << 20) + 3;
    let folder = tempdir()?;
    let save = |values: &[(usize, f32)]| -> Result<()> {
        let mut weight = Array1::from_elem(LEN, -0.0);
        values.iter().for_each(|&(at, value)| weight[at] = value);
        let tree = StateDict::from_iter([("weight", weight)]);
        tree.save(Save::new(&folder).dtype(DType::F16).sync(false))
    };
    save(&[])?;
    save(&[(0, 1e-12), (LEN - 1, 1e-3)])?;
    let earlier = tensors_of(&StateDict::read(folder.path())?);
    for tiny in [(0, 1e-12), (LEN - 1, -1e-12)] {
        assert_fails(save(&[tiny]), ErrorKind::Mismatch, "`weight`: all of its f32 values");
    }
    assert!(tensors_of(&StateDict::read(folder.path())?) == earlier);
    Ok(())
}

#[test]
fn a_state_dict_remembers_what_is_no_parameter() -> Outcome {
    #[derive(DeviceResident)]
    struct Run {
        w: Param<f32, Ix1>,
        seen: Tensor<f32, Ix1>,
        sq: StateDict,
    }

    let w = Param::from(arr1(&[1.0_f32, 2.0]));
    let mut sq = (&w,).zeros_like_parameters()?;
    sq.insert("0", arr1(&[1e-9_f32, 1.0]));
    let (folder, run) = (tempdir()?, Run { w, seen: arr1(&[1001.0]).into(), sq });
    let narrowed = |dict: &StateDict| -> Result<Vec<String>> {
        dict.save(Save::new(&folder).dtype(DType::F16))?;
        let saved = StateDict::scan(&folder)?.into_iter();
        Ok(saved.filter(|(_, it)| it.dtype() == DType::F16).map(|(key, _)| key).collect())
    };
    assert_eq!(narrowed(&run.state_dict()?)?, ["w"]);
    assert!(narrowed(&run.sq)?.is_empty());

    let keys = ["w", "w_m", "w_v", "m_state.w", "v_state.w"];
    assert_eq!(narrowed(&StateDict::from_iter(keys.map(|key| (key, arr1(&[1.0_f32])))))?, ["w"]);
    Ok(())
}
