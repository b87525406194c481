//! Other threads that use a tree's `Shared` nodes while it is loaded.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use paramtree::ndarray::array;
use paramtree::{DeviceResident, ErrorKind, Load, Shared, StateDict, Tensor};

type Model = Shared<Vec<Tensor>>;

fn model() -> Model {
    Shared::new(vec![array![0.0].into_dyn().into()])
}

/// A load of `[7.0]`, during whose first read another thread runs `meanwhile` to its end.
fn load_with(model: &Model, meanwhile: impl FnOnce(Model) + Send + 'static) -> Load {
    let stored = StateDict::from_iter([("0", Tensor::from(array![7.0_f64]))]);
    let mut turn = Some((model.clone(), meanwhile));
    Load::new(stored).progress(move |_| {
        if let Some((model, meanwhile)) = turn.take() {
            let (done, wait) = mpsc::channel();
            thread::spawn(move || {
                meanwhile(model);
                done.send(())
            });
            wait.recv_timeout(Duration::from_secs(60)).expect("the other thread got through");
        }
        ControlFlow::Continue(())
    })
}

fn first(model: &Model) -> f32 {
    model.read()[0].to_array().unwrap()[0]
}

#[test]
fn a_reader_sees_the_old_weights_until_the_commit() {
    let mut model = model();
    model.load(load_with(&model, |model| assert_eq!(first(&model), 0.0))).unwrap();
    assert_eq!(first(&model), 7.0);
}

#[test]
fn a_move_during_the_load_decides_where_the_weights_go() {
    let mut model = model();
    model
        .load(load_with(&model, |mut model| assert!(model.to_device("native:1").is_ok())))
        .unwrap();
    assert_eq!((first(&model), model.device().to_string()), (7.0, "native:1".into()));
}

#[test]
fn a_tree_that_stops_fitting_during_the_load_is_refused_whole() {
    let grow = |model: Model| model.write().push(array![1.0].into_dyn().into());
    let reshape = |model: Model| model.write()[0] = array![0.0, 1.0].into_dyn().into();
    for change in [grow, reshape] {
        let mut model = model();
        let error = model.load(load_with(&model, change)).unwrap_err();
        assert_eq!((error.kind(), first(&model)), (ErrorKind::Mismatch, 0.0), "{error}");
    }
}

#[test]
fn a_field_that_changes_its_type_during_the_load_is_refused_whole() {
    #[derive(DeviceResident, Clone)]
    enum Note {
        Count(#[resident(persistent)] u32),
        Text(#[resident(persistent)] String),
    }

    let mut tree = (model(), Shared::new(Note::Count(0)));
    let stored = (vec![Tensor::from(array![7.0])], Note::Count(3)).state_dict().unwrap();
    let note = tree.1.clone();
    let load = Load::new(stored).progress(move |_| {
        *note.write() = Note::Text("changed".into());
        ControlFlow::Continue(())
    });
    let error = tree.load(load).unwrap_err();
    assert_eq!((error.kind(), first(&tree.0)), (ErrorKind::Mismatch, 0.0), "{error}");
}
