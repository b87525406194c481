//! One suite for every kind of device, and then what only backends and wgpu have.

mod card;
mod careless;
mod computing;
#[path = "../support/gpu.rs"]
mod gpu;
mod holding;
mod machine;
mod model;
mod suite;
#[cfg(feature = "wgpu")]
mod wgpu;

/// Runs each case of the suite on each device.
macro_rules! on_each_device {
    ($cases:tt $($(#[$only:meta])* $module:ident: $spec:literal,)*) => {$(
        $(#[$only])*
        mod $module {
            on_each_device!(@cases $spec $cases);
        }
    )*};
    (@cases $spec:literal [$($case:ident)*]) => {$(
        #[test]
        fn $case() {
            crate::machine::on($spec, crate::suite::$case);
        }
    )*};
}

on_each_device! {
    [
        every_dtype_and_length_keeps_its_bits
        a_tensor_of_many_chunks_keeps_its_bits
        moves_reach_every_other_device_and_come_back
        a_tie_moves_once_and_stays_a_tie
        gradients_move_with_their_parameters
        a_copy_is_independent_and_tied_within_itself
        a_move_past_the_memory_limit_changes_nothing
        a_failure_on_another_device_undoes_this_ones_part
        a_cancelled_move_changes_nothing
        a_load_fills_a_lazy_tree_where_it_is
        a_failed_load_changes_nothing
        packed_trees_and_loads_in_place_take_no_more_memory
        a_save_is_the_same_file_as_from_the_cpu
        initialisers_give_the_values_of_the_cpu
        placement_fills_this_device_first
        views_never_transfer
        assign_spares_neighbours_and_clones
        keeping_one_tensor_of_each_batch_holds_little
        keeping_the_labels_of_prefetched_batches_holds_little
        keeping_the_labels_of_lists_of_samples_holds_little
        keeping_the_labels_of_loaded_samples_holds_little
        the_room_of_dropped_tensors_counts_as_room_under_a_limit
        threads_that_drop_and_fill_at_once_keep_their_values
        a_placed_tree_holds_no_more_than_its_plan
        placing_clones_keeps_them_shared
        with_no_room_to_repack_a_plan_moves_nothing
    ]
    on_native: "native:1",
    on_intel64: "@intel64",
    on_pinned: "pinned",
    on_cuda: "cuda:0",
    on_a_backend: "npu:0",
    #[cfg(feature = "wgpu")]
    on_wgpu: "wgpu:0",
}

#[test]
#[cfg(not(feature = "wgpu"))]
fn without_the_feature_wgpu_devices_name_it() {
    for spec in ["wgpu:0", "mps"] {
        let error = paramtree::get_device(spec).unwrap_err();
        assert_eq!(error.kind(), paramtree::ErrorKind::DeviceUnavailable);
        assert!(error.to_string().contains("`wgpu` feature"), "{error}");
    }
}
