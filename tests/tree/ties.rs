//! `Shared` nodes on one thread: ties, cycles and locks.

use paramtree::{Device, DeviceResident, ErrorKind, Shared};

use crate::common::*;

#[test]
fn a_tie_is_moved_once_and_holds() {
    let embed = Shared::new(weight_of_bytes(4096));
    let (mut net, device) = ((embed.clone(), embed.clone()), own_device());
    assert_eq!(paths(&mut net), ["0"]);
    net.to_device(device).unwrap();
    assert_eq!(device.allocated_bytes(), 4096);
    assert!(net.0.ptr_eq(&net.1) && net.0.ptr_eq(&embed));
    assert_eq!(embed.read().device(), device);
}

#[test]
fn a_tie_holds_through_a_save_and_a_load() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tied.safetensors");
    let net = tied();
    net.head.write().view_mut().unwrap().fill(9.0);
    net.save(&file).unwrap();
    let bytes = std::fs::read(&file).unwrap();
    assert_eq!(safetensors::SafeTensors::deserialize(&bytes).unwrap().len(), 3);

    let mut loaded = tied();
    loaded.load(&file).unwrap();
    assert!(loaded.embed.ptr_eq(&loaded.head));
    assert_eq!(snapshot(&loaded), snapshot(&net));
}

#[test]
fn sharing_an_allocation_is_not_a_tie() {
    let mut pair = vec![weight(1.0); 2];
    assert_eq!(paths(&mut pair), ["0", "1"]);
    pair.to_device(own_device()).unwrap()[0].view_mut().unwrap().fill(2.0);
    assert_eq!(first(&pair[1]), 1.0);
}

#[test]
fn a_tie_is_saved_if_any_of_its_paths_is() {
    #[derive(DeviceResident)]
    struct Net {
        #[resident(transient)]
        cached: Shared<Linear>,
        kept: Shared<Linear>,
    }
    let layer = Shared::new(linear(1.0));
    let net = Net { cached: layer.clone(), kept: layer };
    assert_eq!(saved_keys(&net), ["kept.bias", "kept.weight"]);
}

#[test]
fn paths_that_disagree_on_keep_on_host_are_an_error() {
    #[derive(DeviceResident)]
    struct Net {
        moved: Shared<Weight>,
        #[resident(keep_on_host)]
        kept: Shared<Weight>,
    }
    let Tied { embed, head, .. } = tied();
    let mut net = Net { moved: embed, kept: head };
    let words = ["`moved`", "`kept`", "keep_on_host"];
    assert_fails(net.to_device(own_device()), ErrorKind::InvalidTree, &words);
    assert_eq!(net.devices().unwrap(), [Device::CPU]);
}

#[derive(DeviceResident, Clone, Debug, serde::Serialize)]
struct Cell {
    weight: Weight,
    #[resident(shared)]
    next: Option<Shared<Cell>>,
}

fn ring() -> Shared<Cell> {
    let start = Shared::new(Cell { weight: weight(1.0), next: None });
    start.write().next = Some(Shared::new(Cell { weight: weight(2.0), next: Some(start.clone()) }));
    start
}

fn next(cell: &Shared<Cell>) -> Shared<Cell> {
    cell.read().next.clone().unwrap()
}

#[test]
fn a_cycle_is_only_a_tie() {
    let (mut ring, device) = (ring(), own_device());
    assert_eq!(paths(&mut ring), ["weight", "next.weight"]);
    assert_eq!(ring.to_device(device).unwrap().devices().unwrap(), [device]);
    assert_eq!(saved_keys(&ring), ["next.weight", "weight"]);

    let mut copy = ring.deep_clone().unwrap();
    assert!(next(&next(&copy)).ptr_eq(&copy) && !next(&copy).ptr_eq(&next(&ring)));
    next(&ring).write().weight = weight(5.0);
    copy.load(ring.state_dict().unwrap()).unwrap();
    assert_eq!(first(&next(&copy).read().weight), 5.0);
}

#[test]
fn printing_or_serializing_a_cycle_ends() {
    assert!(format!("{:?}", ring()).contains("Shared(..)"));
    let error = serde_json::to_string(&ring()).unwrap_err();
    assert!(error.to_string().contains("contains itself"), "{error}");
}

#[test]
fn a_node_that_this_thread_writes_is_an_error_and_no_deadlock() {
    let mut net = tied();
    let (handle, state) = (net.embed.clone(), net.state_dict().unwrap());
    let guard = handle.write();
    for result in [
        net.for_each_leaf(|_, _| Ok(())),
        net.for_each_leaf_mut(|_, _| Ok(())),
        net.to_device(own_device()).map(drop),
        net.deep_clone().map(drop),
        net.devices().map(drop),
        net.state_dict().map(drop),
        net.load(state).map(drop),
    ] {
        assert_fails(result, ErrorKind::InvalidTree, &["`embed`", "locked"]);
    }
    assert_fails(handle.try_read(), ErrorKind::InvalidTree, &["locked"]);
    assert_eq!(net.device(), Device::CPU);
    drop(guard);
    assert_eq!(snapshot(&net), snapshot(&tied()));
}

#[test]
fn a_node_that_this_thread_reads_can_be_read_but_not_moved() {
    let mut net = (weight(1.0), Shared::new(weight(2.0)));
    let handle = net.1.clone();
    let _guard = handle.read();
    assert_fails(net.to_device(own_device()), ErrorKind::InvalidTree, &["`1`", "locked"]);
    assert_eq!(net.devices().unwrap(), [Device::CPU]);
    assert_eq!(snapshot(&net.deep_clone().unwrap()), snapshot(&net));
}

#[test]
fn a_visitor_that_reaches_for_the_node_it_is_in_gets_an_error() {
    let mut net = tied();
    let handle = net.head.clone();
    let result = net.for_each_leaf_mut(|_, _| handle.try_read().map(drop));
    assert_fails(result, ErrorKind::InvalidTree, &["`embed`", "locked"]);
}
