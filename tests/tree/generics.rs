//! The derive asks no more of a parameter than the fields need.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;

use paramtree::ndarray::{Dimension, Ix1};
use paramtree::{DeviceResident, Element, Param, Shared, Tensor};
use smallvec::SmallVec;

use crate::common::*;

/// Implements nothing.
struct Opaque;

#[test]
fn elements_dimensions_markers_and_skipped_parameters_need_not_be_resident() {
    #[derive(DeviceResident)]
    struct Layer<T: Element, D, M, S, const N: usize = 2>
    where
        D: Dimension,
    {
        weights: [Param<T, D>; N],
        buffer: Option<Tensor<T, D>>,
        marker: PhantomData<M>,
        #[resident(skip)]
        _extra: S,
    }
    let mut layer: Layer<f32, Ix1, Opaque, Opaque> = Layer {
        weights: [weight(1.0), weight(2.0)],
        buffer: Some(weight(3.0).into()),
        marker: PhantomData,
        _extra: Opaque,
    };
    assert_eq!(paths(&mut layer), ["weights.0", "weights.1", "buffer"]);
}

#[test]
fn children_keys_ties_and_values_get_the_bounds_that_they_need() {
    #[derive(DeviceResident)]
    struct Net<L, K, V, I: Iterator> {
        tied: Shared<L>,
        by_key: HashMap<K, L>,
        #[resident(persistent)]
        state: Vec<V>,
        item: I::Item,
    }
    let mut net: Net<_, _, u8, std::iter::Once<Weight>> = Net {
        tied: Shared::new(weight(1.0)),
        by_key: [('k', weight(2.0))].into(),
        state: Vec::new(),
        item: weight(3.0),
    };
    assert_eq!(paths(&mut net), ["tied", "by_key.k", "item"]);
}

#[test]
fn borrows_with_several_lifetimes_and_trait_objects_are_walked() {
    trait Layer<T>: DeviceResident {}
    impl Layer<f32> for Weight {}

    #[derive(DeviceResident)]
    struct View<'a, 'b, L: ?Sized, T> {
        left: Option<&'a mut L>,
        right: Option<&'b mut L>,
        borrowed: &'a mut dyn Layer<T>,
        boxed: Box<dyn Layer<T> + Send + 'b>,
    }
    let (left, right) = (&mut [weight(1.0)][..], &mut [weight(2.0)][..]);
    let mut view = View {
        left: Some(left),
        right: Some(right),
        borrowed: &mut weight(3.0),
        boxed: Box::new(weight(4.0)),
    };
    assert_eq!(paths(&mut view), ["left.0", "right.0", "borrowed", "boxed"]);
}

#[test]
fn the_last_field_may_have_no_size() {
    #[derive(DeviceResident)]
    struct Tail<T: ?Sized> {
        tail: T,
    }
    let mut boxed: Box<Tail<[Weight]>> = Box::new(Tail { tail: [weight(1.0)] });
    assert_eq!(paths(&mut boxed), ["tail.0"]);
}

#[test]
fn a_generic_type_may_hold_itself_in_any_container() {
    #[derive(DeviceResident, Clone)]
    enum Node<L, K> {
        Leaf(L),
        Boxed(Box<Self>),
        List(Vec<(L, Node<L, K>)>),
        Small(Box<SmallVec<[Self; 1]>>),
        Map(BTreeMap<K, Node<L, K>>),
        Tied(#[resident(shared)] Shared<Self>),
    }
    let mut node = Node::Tied(Shared::new(Node::Leaf(weight(1.0))));
    node = Node::Map([("k", node)].into());
    node = Node::Small(Box::new([node].into()));
    node = Node::List(vec![(weight(2.0), node)]);
    node = Node::Boxed(Box::new(node));
    assert_eq!(paths(&mut node), ["0.0", "0.1.0.k"]);
    let device = own_device();
    assert_eq!(node.copy_to(device).unwrap().devices().unwrap(), [device]);
}

#[test]
fn a_namesake_from_another_module_is_not_taken_for_recursion() {
    mod other {
        #[derive(paramtree::DeviceResident)]
        pub struct Layer<T>(pub T);
    }
    #[derive(DeviceResident)]
    struct Layer<T>(Vec<other::Layer<T>>);

    assert_eq!(paths(&mut Layer(vec![other::Layer(weight(1.0))])), ["0"]);
}

#[test]
fn bound_lets_generic_types_hold_each_other() {
    #[derive(DeviceResident)]
    #[resident(bound = "L: DeviceResident")]
    struct Stage<L> {
        blocks: Vec<Block<L>>,
    }
    #[derive(DeviceResident)]
    struct Block<L> {
        layer: L,
        inner: Option<Stage<L>>,
    }
    let stage = |inner| Stage { blocks: vec![Block { layer: weight(1.0), inner }] };
    let expected = ["blocks.0.layer", "blocks.0.inner.blocks.0.layer"];
    assert_eq!(paths(&mut stage(Some(stage(None)))), expected);
}

#[test]
fn a_parameter_named_like_a_setting_is_walked() {
    #[derive(DeviceResident)]
    struct Layer<Device> {
        inner: Option<Device>,
    }
    assert_eq!(paths(&mut Layer { inner: Some(weight(1.0)) }), ["inner"]);
}

#[test]
fn constant_arguments_serde_bounds_and_packed_settings_derive() {
    const WIDTH: usize = 4;

    #[derive(DeviceResident, Clone, Default)]
    struct Sized<const N: usize>(Weight);

    #[derive(DeviceResident, Clone, Default)]
    struct Mlp<const N: usize> {
        up: Sized<N>,
        down: Option<Sized<WIDTH>>,
    }

    #[derive(DeviceResident)]
    struct Borrowed<'a, T: serde::Deserialize<'a>>(T, PhantomData<&'a str>);

    #[derive(DeviceResident)]
    #[repr(C, packed)]
    struct Packed(u8, u32, char);

    let tree = (Mlp::<2>::default(), Borrowed(weight(1.0), PhantomData), Packed(1, 2, 'a'));
    assert_eq!(saved_keys(&tree), ["0.up", "1.0"]);
    assert_eq!(tree.state_dict().unwrap().settings().len(), 2);
}
