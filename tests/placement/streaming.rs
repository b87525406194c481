use std::cell::Cell;
use std::time::{Duration, Instant};

use paramtree::ErrorKind::{Format, OutOfMemory, Unfilled};
use paramtree::ndarray::Array1;
use paramtree::{Device, DeviceResident, Error, Load, Param, Placement, Prefetch, Result, Tensor};

use crate::gpu::{self, Outcome};
use crate::{Layer, device, layers, lazy_layers, refused};

#[derive(DeviceResident)]
struct Model {
    h: Vec<Layer>,
    head: Param<u8>,
}

/// Layer 0 is on the device, 1 on the host, 2 half on the host, and the rest on disk.
fn stream_a_mixed_model(target: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let stored = Model { h: layers(12), head: Param::zeros(vec![1])? };
    std::collections::BTreeMap::from([("module", stored)]).save(&path)?;
    let load = Load::new(&path).strip_prefix("module.");

    let placement = Placement::new().offload("").assign("h.0", target)?;
    let placement = placement.assign("h.1", "cpu")?.assign("h.2.bias", "cpu")?;
    let mut model = Model { h: lazy_layers(12), head: Param::default() };
    target.set_memory_limit(Some(3 * 1024));
    model.place(&placement)?.load(&load)?;
    model.h[2].bias.view_mut()?.fill(99);
    assert!(
        model.head.is_lazy() && model.h[5].on_device(target, |layer| layer.devices())??.is_empty()
    );

    model.h[5].to_cpu()?.to_chx()?;
    refused(model.h[5].copy_to(target)?.bias.to_bytes(), Unfilled, &["`Prefetch::layers`"]);

    let prefetch = Prefetch::new(target)?;
    for _pass in 0..2 {
        let mut seen = Vec::new();
        for layer in prefetch.layers(&model.h)? {
            let layer = layer?;
            assert_eq!(layer.devices()?, [target]);
            seen.push((layer.weight.to_bytes()?[767], layer.bias.to_bytes()?[0]));
        }
        assert_eq!(seen, Vec::from_iter((0..12).map(|n| (n, if n == 2 { 99 } else { n }))));
    }
    let tail = prefetch.layers(model.h[8..].iter().rev())?;
    assert_eq!(
        tail.map(|layer| Ok(layer?.bias.to_bytes()?[0])).collect::<Result<Vec<_>>>()?,
        [11, 10, 9, 8]
    );
    assert_eq!(prefetch.layers([&model.head])?.next().unwrap()?.to_bytes()?, [0]);
    assert!(model.h[5].weight.is_lazy() && model.h[1].device() == Device::CPU);
    assert_eq!(target.allocated_bytes(), 1024);

    model.h[5].place(&Placement::new().assign("", target)?)?;
    refused(model.h[5].bias.to_bytes(), Unfilled, &["load a checkpoint"]);
    target.set_memory_limit(None);
    Ok(())
}

#[test]
fn layers_come_from_the_host_and_the_disk_within_the_window() {
    stream_a_mixed_model(device("native:71")).unwrap();
    gpu::test(|_| stream_a_mixed_model(device("cuda:0")));
}

#[test]
fn the_next_values_arrive_while_this_one_is_held() -> Result<()> {
    let (model, target) = (layers(9), device("native:72"));
    let pulled = Cell::new(0);
    let counted = model.iter().inspect(|_| pulled.set(pulled.get() + 1));
    let mut stream = Prefetch::new(target)?.window(3).layers(counted)?;
    assert_eq!(pulled.get(), 0);
    let first = stream.next().unwrap()?;
    let give_up = Instant::now() + Duration::from_secs(60);
    while target.allocated_bytes() < 3 * 1024 {
        assert!(Instant::now() < give_up, "nothing was fetched ahead");
        std::thread::yield_now();
    }
    drop(stream);
    assert_eq!((pulled.get(), target.allocated_bytes()), (3, 1024));
    drop(first);
    Ok(())
}

#[test]
fn reused_memory_holds_the_new_layer_and_is_never_that_of_a_kept_one() -> Result<()> {
    let model: Vec<_> =
        (0..12).map(|n| Tensor::from(Array1::<u8>::from_elem(3 << 20, n))).collect();
    let mut kept = Vec::new();
    for (n, layer) in Prefetch::new("native:76")?.layers(&model)?.enumerate() {
        let layer = layer?;
        assert!(layer.to_bytes()? == model[n].to_bytes()?, "layer {n}");
        kept.extend((n == 6).then_some(layer));
    }
    assert!(kept[0].to_bytes()? == model[6].to_bytes()?);
    Ok(())
}

#[test]
fn an_error_comes_at_its_place_in_the_order() -> Result<()> {
    device("native:73").set_memory_limit(Some(4096));
    let batch = |len| Ok(Tensor::from(Array1::<u8>::zeros(len)));
    let source = [batch(1), Err(Error::other("bad row")), batch(2), batch(5000), batch(3)];
    let stream = Prefetch::new("native:73")?.window(4).try_values(source)?;
    let mut seen: Vec<_> = stream.map(|batch| batch.map(|batch| batch.len())).collect();
    refused(seen.remove(3), OutOfMemory, &["value 3", "native:73"]);
    assert_eq!(seen.remove(1).unwrap_err().to_string(), "bad row");
    assert_eq!(seen.into_iter().collect::<Result<Vec<_>>>()?, [1, 2, 3]);
    Ok(())
}

#[test]
fn an_endless_source_stops_with_its_iterator() -> Result<()> {
    let endless = (0_u32..).map(|n| Tensor::from(Array1::from_elem(1, n)));
    let taken =
        Prefetch::new("native:74")?.values(endless)?.take(3).map(|batch| Ok(batch?.view()?[0]));
    assert_eq!(taken.collect::<Result<Vec<_>>>()?, [0, 1, 2]);
    assert_eq!(device("native:74").allocated_bytes(), 0);
    Ok(())
}

#[test]
fn a_layer_that_cannot_be_read_is_named() -> Outcome {
    let (mut model, prefetch) = (lazy_layers(2), Prefetch::new("cpu")?);
    refused(prefetch.layers(&model)?.next().unwrap(), Unfilled, &["layer 0", "`weight`", "lazy"]);

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    layers(2).save(&path)?;
    model.place(&Placement::new().offload(""))?;
    refused(prefetch.layers(&model)?.next().unwrap(), Unfilled, &["no load"]);
    model.load(&path)?;
    let file = std::fs::File::options().write(true).open(&path)?;
    file.set_len(file.metadata()?.len() - 1)?;
    let mut stream = prefetch.layers(&model)?;
    refused(stream.next().unwrap(), Format, &["layer 0", "truncated"]);
    refused(stream.next().unwrap(), Format, &["layer 1", "truncated"]);
    Ok(())
}

#[test]
#[should_panic = "on paramtree-prefetch"]
fn a_panic_on_the_worker_reaches_the_consumer() {
    struct Broken;

    impl DeviceResident for Broken {
        fn walk(&self, _: &mut paramtree::Walker<'_>) -> Result<()> {
            Ok(())
        }

        fn walk_mut(&mut self, _: &mut paramtree::WalkerMut<'_>) -> Result<()> {
            panic!("on {}", std::thread::current().name().unwrap_or_default())
        }
    }

    let _ = Prefetch::new("cpu").unwrap().values([Broken]).unwrap().next();
}

#[test]
fn leaves_without_a_shape_stay_on_disk_too() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    layers(2).save(&path)?;
    let mut model = vec![Layer { weight: Param::default(), bias: Param::default() }; 2];
    model.place(&Placement::from_json(r#"{"0": "cpu", "1": "disk"}"#)?)?.load(&path)?;
    assert_eq!([model[0].weight.is_lazy(), model[1].weight.is_lazy()], [false, true]);

    let last = Prefetch::new("cpu")?.layers(&model)?.last().unwrap()?;
    assert_eq!(last.bias.to_bytes()?, [1; 10]);
    Ok(())
}

#[test]
fn a_value_that_the_consumer_has_locked_is_an_error_and_no_deadlock() -> Result<()> {
    let node = paramtree::Shared::new(layers(1));
    let _guard = node.read();
    let first = Prefetch::new("native:75")?.values([node.clone()])?.next().unwrap();
    refused(first, paramtree::ErrorKind::InvalidTree, &["locked"]);
    Ok(())
}
