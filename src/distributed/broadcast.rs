//! Giving every rank the tensors and the values of one.

use std::collections::HashMap;

use super::Group;
use super::exchange::Operation;
use super::lend::{Which, lend};
use crate::dtype::{DType, Shape};
use crate::error::{Error, Quoted, Result, bail};
use crate::tensor::AnyTensor;
use crate::tree::{self, DeviceResident, Inventory, Item, Patch, saved_keys};
use crate::value::Plain;

/// What the root tells the others first: the form of each leaf, and the text of each value.
type Outline = (Vec<(DType, Shape)>, Vec<String>);

pub(super) fn broadcast(group: &Group, tree: &mut impl DeviceResident, root: usize) -> Result<()> {
    let is_root = group.rank() == root;
    let list = || {
        if root >= group.size() {
            bail!(InvalidInput, "there is no rank {root} among {}", group.size());
        }
        let (hold, mut all) =
            (tree::hold(tree)?, Inventory::take(tree, |_, value| Plain::from_serialize(&value))?);
        all.leaves.retain(|leaf| saved_keys(&leaf.names).next().is_some());
        all.values.retain(|(names, _)| saved_keys(names).next().is_some());
        for leaf in all.leaves.iter().filter(|leaf| is_root || leaf.tensor.is_offloaded()) {
            leaf.tensor.buffer().map_err(|error| error.at(leaf.path()))?;
        }
        let paths = all
            .leaves
            .iter()
            .map(Item::path)
            .chain(all.values.iter().map(|(names, _)| &*names[0].path));
        let settings =
            all.declared.settings.iter().map(|(key, it)| format!("{} = {it}", Quoted(key)));
        let lines =
            [format!("the root {root}")].into_iter().chain(paths.map(|it| Quoted(it).to_string()));
        let lines = lines.chain(settings).collect();
        Ok(((hold, all), lines))
    };
    let (_hold, Inventory { leaves, values, .. }) = group.agree_to("broadcast", list())?;

    let forms = leaves.iter().map(|leaf| (leaf.tensor.dtype(), leaf.tensor.shape().into()));
    let own: Outline = (forms.collect(), values.iter().map(|(_, value)| value.to_text()).collect());
    let outline = group.share(root, serde_json::to_vec(&own).unwrap_or_default());
    let ids: Vec<_> = leaves.iter().map(|leaf| leaf.id).collect();
    let prepare = || {
        let (forms, texts): Outline = serde_json::from_slice(&outline).map_err(Error::other)?;
        let paths = values.iter().map(|(names, _)| names[0].path.clone());
        let values = paths.zip(&texts).map(|(path, text)| Ok((path, Plain::from_text(text)?)));
        let values = values.take_while(|_| !is_root).collect::<Result<HashMap<_, _>>>()?;
        Ok((make_room(if is_root { &[] } else { &leaves }, &forms, root)?, values))
    };
    let (room, values) = group.agree(prepare())?;
    drop(leaves);
    let ready = room.apply_loaded(tree, &Default::default(), |path, mut field| {
        values.get(path.as_str()).map_or(Ok(()), |value| field.set(value))
    });
    lend(tree, &ids, Which::Values, |buffers| {
        group.exchange(group.agree(ready.and(buffers))?, Operation::Broadcast(root))
    })
}

/// New memory for the leaves that are lazy, or that a clone shares.
fn make_room(leaves: &[Item], forms: &[(DType, Shape)], root: usize) -> Result<Patch> {
    let (mut ids, mut models) = (Vec::new(), Vec::new());
    for (leaf, (dtype, shape)) in leaves.iter().zip(forms) {
        let (own, path) = (&leaf.tensor, Quoted(leaf.path()));
        if !own.accepts(shape) || (own.dtype() != *dtype && !own.takes_any_dtype()) {
            let (own_dtype, own_shape) = (own.dtype(), own.shape());
            bail!(
                Mismatch,
                "it has {path} as {own_dtype}{own_shape:?}, where rank {root} has {dtype}{shape:?}"
            );
        }
        // The tree and this list each have a handle.
        if !own.buffer().is_ok_and(|buffer| buffer.handles() == 2 && buffer.is_writable()) {
            let mut model = AnyTensor::lazy(*dtype, shape);
            model.arrive(leaf.device_to_fill(), None);
            ids.push(leaf.id);
            models.push(model);
        }
    }
    Ok(Patch::new(ids, AnyTensor::zeros_like(&Vec::from_iter(&models))?))
}
