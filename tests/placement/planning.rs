use paramtree::ErrorKind::{InvalidInput, Mismatch, OutOfMemory, Unfilled};
use paramtree::init::{self, Init};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{
    ByteSize, Device, DeviceResident, Location, Param, Placement, Planner, Result, Shared, Tensor,
};

use crate::gpu::{Fault, Setup};
use crate::{Layer, device, layers, lazy_layers, refused, rules};

fn budgets<const N: usize>(bytes: [u64; N]) -> Vec<(Device, u64)> {
    (1..).zip(bytes).map(|(n, bytes)| (device(&format!("native:{n}")), bytes)).collect()
}

#[test]
fn fit_fills_in_order_and_balance_evens_out() -> Result<()> {
    let (tree, roomy) = (lazy_layers(4), budgets([3072, 9216]));
    assert_eq!(
        rules(&Placement::fit(&tree, &roomy)?),
        "0=native:1 1=native:1 2=native:1 3=native:2"
    );
    assert_eq!(
        rules(&Placement::balance(&tree, &roomy)?),
        "0=native:1 1=native:2 2=native:2 3=native:2"
    );
    assert_eq!(rules(&Placement::fit(&tree, &budgets([4096]))?), "=native:1");
    let table = Placement::fit(&lazy_layers(2), &budgets([1024, 1024]))?.to_string();
    let expected = "prefix   location     size\n0        native:1  1.0 KiB\n1        native:2  1.0 KiB\n\
                    (total)  native:1  1.0 KiB\n(total)  native:2  1.0 KiB";
    assert_eq!(table, expected);
    Ok(())
}

#[test]
fn gradients_count_and_host_leaves_stay() -> Result<()> {
    #[derive(DeviceResident)]
    struct Model {
        #[resident(keep_on_host)]
        table: Tensor<u8, Ix1>,
        weight: Param<u8, Ix1>,
    }
    let mut model = Model { table: Tensor::zeros(512)?, weight: Param::zeros(1)? };
    model.weight.set_grad(Array1::zeros(1))?;
    let with =
        |first, cpu| Placement::fit(&model, &[(device("native:1"), first), (Device::CPU, cpu)]);
    assert_eq!(rules(&with(512, 512)?), "table=cpu weight=native:1");
    assert_eq!(rules(&with(511, 1024)?), "=cpu");
    refused(with(511, 1023), OutOfMemory, &["(1 bytes) short"]);
    refused(with(512, 511), OutOfMemory, &["keep_on_host"]);
    model.place(&Placement::new().assign("", "native:1")?)?;
    assert_eq!([model.table.device(), model.weight.device()], [Device::CPU, device("native:1")]);
    Ok(())
}

#[test]
fn what_does_not_fit_gives_the_shortfall_and_the_largest_piece() {
    let tree = (Param::<u8, _>::lazy(256), lazy_layers(3));
    refused(
        Placement::fit(&tree, &budgets([1500, 1500])),
        OutOfMemory,
        &["548 bytes", "`1.0`", "1.0 KiB"],
    );
    refused(Placement::balance(&tree, &budgets([1500, 1500])), OutOfMemory, &["548 bytes"]);
    refused(Placement::fit(&tree, &[]), InvalidInput, &["budget"]);
    refused(
        Placement::fit(&tree, &[(device("cuda:0"), 1), (device("@cupy:0"), 1)]),
        InvalidInput,
        &["one memory"],
    );
    refused(Placement::fit(&[Param::<u8>::default()], &budgets([1])), Unfilled, &["`0`"]);
    refused(Planner::new(&budgets([9999])).unsplit("h.*").fit(&tree), Mismatch, &["`h.*`"]);
    let endless = vec![Param::<f64, _>::lazy((usize::MAX, 2)); 2];
    refused(Placement::balance(&endless, &budgets([1 << 40])), OutOfMemory, &["short"]);
}

#[test]
fn a_tie_binds_the_unsplit_nodes_that_hold_it() -> Result<()> {
    let tie = Shared::new(Param::<u8, Ix1>::lazy(256));
    let own = || Shared::new(Param::lazy(256));
    let tree = vec![[tie.clone(), own()], [own(), own()], [own(), tie]];
    let placement = Planner::new(&budgets([1024, 1024])).unsplit("*").fit(&tree)?;
    assert_eq!(rules(&placement), "0=native:1 2=native:1 1=native:2");
    Ok(())
}

#[test]
fn room_is_kept_only_if_something_is_streamed() -> Result<()> {
    let planner = Planner::new(&[(device("native:1"), 3072), (Device::CPU, 1024)])
        .allow_disk()
        .keep_room_for(2);
    assert_eq!(rules(&planner.fit(&lazy_layers(3))?), "=native:1");
    assert_eq!(rules(&planner.fit(&lazy_layers(4))?), "0=native:1 1=cpu 2=disk 3=disk");
    refused(planner.keep_room_for(4).fit(&lazy_layers(4)), OutOfMemory, &["4 streamed layers"]);
    Ok(())
}

#[test]
fn a_large_piece_stays_if_that_takes_less_room_than_streaming_it() -> Result<()> {
    let tree = (lazy_layers(8), Param::<u8, _>::lazy(5 * 1024));
    let plan = |kib: u64| {
        let planner = Planner::new(&[(Device::CPU, kib * 1024)]).allow_disk().keep_room_for(2);
        let placement = planner.fit(&tree)?;
        assert_eq!(placement.locate("1"), Some(Location::Device(Device::CPU)));
        Ok((0..8).filter(|n| placement.locate(format!("0.{n}")) == Some(Location::Disk)).count())
    };
    assert_eq!([plan(7)?, plan(8)?, plan(12)?, plan(13)?], [8, 7, 3, 0]);
    refused(plan(6), OutOfMemory, &["2 streamed layers"]);
    Ok(())
}

#[test]
fn budgets_can_be_free_memory_less_headroom() -> Result<()> {
    device("native:51").set_memory_limit(Some(4096));
    let _in_use = layers(1).copy_to("native:51")?;
    let plan = |headroom| {
        Planner::from_free_memory(["native:51"], headroom)?.allow_disk().fit(&lazy_layers(3))
    };
    assert_eq!(rules(&plan(0)?), "=native:51");
    assert_eq!(rules(&plan(1)?), "0=native:51 1=native:51 2=disk");
    Ok(())
}

#[test]
fn a_lazy_model_is_planned_placed_and_loaded_straight_to_its_devices() {
    Setup::new().gpus(2).strict().run(|gpu| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        layers(5).save(&path)?;
        let mut model = lazy_layers(5);
        let planner =
            Planner::new(&[(device("cuda:0"), 2048), (device("cuda:1"), 2048)]).allow_disk();
        let placement = planner.fit(&model)?;
        let (loaded, counts) = gpu.counting(|| model.place(&placement)?.load(&path));
        loaded?;
        assert_eq!((counts.uploads, counts.copies()), (2, 2));
        assert_eq!([device("cuda:0"), device("cuda:1")].map(Device::allocated_bytes), [2048; 2]);
        assert_eq!(model[3].bias.to_bytes()?, [3; 10]);
        refused(model[4].bias.view(), Unfilled, &["disk"]);
        Ok(())
    });
}

#[test]
fn place_is_one_all_or_nothing_move() {
    Setup::new().gpus(2).strict().run(|gpu| {
        let placement = Placement::new().assign("", 0)?.assign("1", 1)?.assign("2", "native:52")?;
        let mut model: Vec<Layer> = layers(3);
        for (fault, nth) in
            [(Fault::Alloc, 1), (Fault::Alloc, 2), (Fault::Copy, 1), (Fault::Copy, 2)]
        {
            let (failed, fired) = gpu.failing(fault, nth, || model.place(&placement).is_err());
            assert!(failed && fired);
            assert_eq!(
                (model.devices()?, device("native:52").allocated_bytes()),
                (vec![Device::CPU], 0)
            );
        }
        model.place(&placement)?;
        assert_eq!(model.devices()?, ["@cupy:0", "@cupy:1", "native:52"].map(device));
        Ok(())
    });
}

#[test]
fn copies_to_different_gpus_are_in_flight_together() {
    // Alone, so that the ring is empty and the only waits are one for each GPU at the end.
    Setup::new().gpus(2).strict().alone().run(|gpu| {
        let placement = Placement::new().assign("0", 0)?.assign("1", 1)?;
        let mut model = layers(2);
        let (placed, counts) = gpu.counting(|| model.place(&placement).map(drop));
        placed?;
        assert_eq!((counts.uploads, counts.waits), (2, 2));
        Ok(())
    });
}

#[test]
fn what_stays_does_not_keep_the_room_of_what_left() -> Result<()> {
    let home = device("native:53");
    let mut model = layers(4);
    model[0].bias.set_grad(Array1::from_elem(10, 7))?;
    model.to_device(home)?;
    model.place(&Placement::fit(&model, &[(home, 1280), (Device::CPU, 1 << 20)])?)?;
    assert_eq!(home.allocated_bytes(), 1280);
    assert_eq!(model[0].bias.grad().unwrap().to_bytes()?, [7; 10]);

    // Assigning on the host needs no room.
    home.set_memory_limit(Some(1280));
    model[0].bias.assign(Array1::ones(10))
}

#[test]
fn a_plan_that_moves_nothing_still_gives_up_the_room_of_what_was_dropped() -> Result<()> {
    let home = device("native:57");
    let mut model = layers(4).copy_to(home)?;
    model.truncate(2);
    model.place(&Placement::fit(&model, &[(home, 2048)])?)?;
    assert_eq!(home.allocated_bytes(), 2048);
    Ok(())
}

#[test]
fn a_filled_model_cannot_be_placed_on_disk_and_stays_as_it_was() -> Result<()> {
    let home = device("native:54");
    let mut model = vec![Param::<u8, _>::zeros(1 << 20)?; 12].copy_to(home)?;
    let budgets = [(home, 4 << 20), (device("native:55"), 1 << 20)];
    let placement = Planner::new(&budgets).allow_disk().fit(&model)?;
    refused(model.place(&placement), InvalidInput, &["`5`", "`disk`", "native:54", "lazy"]);
    assert_eq!((model.devices()?, home.allocated_bytes()), (vec![home], 12 << 20));
    Ok(())
}

#[test]
fn a_plan_has_room_for_the_transient_leaves_that_cannot_go_to_disk() -> Result<()> {
    #[derive(DeviceResident, Clone)]
    #[resident(unsplit)]
    struct Block {
        weight: Param<u8, Ix1>,
        #[resident(transient)]
        mask: Tensor<u8, Ix1>,
    }

    let home = device("native:56");
    let mut model = vec![Block { weight: Param::lazy(768), mask: Tensor::zeros(256)? }; 8];
    model.to_device(home)?;
    let plan = |bytes| Planner::new(&[(home, bytes)]).allow_disk().fit(&model);
    refused(plan(2047), OutOfMemory, &["native:56", "`transient`"]);
    let placement = plan(4096)?;
    init::fill(model.place(&placement)?, |_, _| Some(Init::constant(1.0)))?;
    assert_eq!(home.allocated_bytes(), 2 * 768 + 8 * 256);
    Ok(())
}

#[test]
fn keys_sorted_as_text_are_planned_in_the_order_of_their_numbers() -> Result<()> {
    let keys = ["embed", "h.1.w", "h.10.b", "h.10.w", "h.2.w", "norm"];
    let tree: paramtree::StateDict =
        keys.into_iter().map(|key| (key, Tensor::<u8, _>::lazy(256))).collect();
    let placement = Placement::fit(&tree, &budgets([768, 768]))?;
    assert_eq!(
        rules(&placement),
        "embed=native:1 h.1=native:1 h.2=native:1 h.10=native:2 norm=native:2"
    );
    Ok(())
}

#[test]
fn sizes_parse_as_people_type_them() {
    for (text, bytes) in [
        ("10GiB", 10 << 30),
        ("500 MB", 500_000_000),
        (" 0.3gb ", 300_000_000),
        ("1.5 KiB", 1536),
        ("24G", 24_000_000_000),
        ("2Gi", 2 << 30),
        (".5kB", 500),
        ("4096", 4096),
        ("1_000 B", 1000),
        ("0", 0),
    ] {
        assert_eq!(text.parse::<ByteSize>().unwrap().bytes(), bytes, "{text}");
    }
    for text in
        ["", "GB", "-1GB", "1,5GB", "1.500", "1e9", "1 000 MB", "20EiB", "1.2.3GB", "5iB", "1.+5GB"]
    {
        refused(text.parse::<ByteSize>(), InvalidInput, &["not a size"]);
    }
}
