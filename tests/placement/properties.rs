//! Random trees.

use paramtree::ndarray::Ix1;
use paramtree::{Device, DeviceResident, Location, Param, Placement, Planner, Shared};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::device;

type Weight = Shared<Param<u8, Ix1>>;

#[derive(DeviceResident, Clone, Debug)]
#[resident(unsplit)]
struct Block(#[resident(shared)] Vec<Weight>);

/// Blocks of weights, each of which is an earlier one with the chance `tied`.
fn trees(tied: f64) -> impl Strategy<Value = Vec<Block>> {
    let weight = (0..2000_usize, any::<Index>(), prop::bool::weighted(tied));
    vec(vec(weight, 1..4), 1..10).prop_map(|blocks| {
        let mut made: Vec<Weight> = Vec::new();
        let mut weight = |(len, earlier, is_tied): (usize, Index, bool)| {
            let earlier = (is_tied && !made.is_empty()).then(|| earlier.get(&made).clone());
            made.push(earlier.unwrap_or_else(|| Shared::new(Param::lazy(len))));
            made[made.len() - 1].clone()
        };
        blocks
            .into_iter()
            .map(|block| Block(block.into_iter().map(&mut weight).collect()))
            .collect()
    })
}

fn budgets(first: usize) -> impl Strategy<Value = Vec<(Device, u64)>> {
    let devices = move || (first..).map(|n| device(&format!("native:{n}")));
    vec(1..20_000_u64, 1..4).prop_map(move |bytes| devices().zip(bytes).collect())
}

/// Each block's budget, by its place in the list.
fn homes(placement: &Placement, tree: &[Block], budgets: &[(Device, u64)]) -> Vec<Option<usize>> {
    let home = |(n, block): (usize, &Block)| {
        let at = placement.locate(format!("{n}.0")).unwrap();
        assert!((0..block.0.len()).all(|leaf| placement.locate(format!("{n}.{leaf}")) == Some(at)));
        budgets.iter().position(|&(device, _)| at == Location::Device(device))
    };
    tree.iter().enumerate().map(home).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(400) })]

    #[test]
    fn plans_keep_ties_and_order_and_fit_in_real_memory(
        (has_ties, tree) in prop_oneof![(Just(false), trees(0.0)), (Just(true), trees(0.125))],
        budgets in budgets(60),
    ) {
        budgets.iter().for_each(|&(device, bytes)| device.set_memory_limit(Some(bytes)));
        let mut stored = tree.deep_clone()?;
        stored.for_each_leaf_mut(|_, mut leaf| {
            leaf.assign(paramtree::AnyTensor::zeros(leaf.dtype(), leaf.shape())?)
        })?;

        let planner = Planner::new(&budgets).allow_disk();
        for placement in [planner.fit(&tree)?, planner.balance(&tree)?] {
            let homes = homes(&placement, &tree, &budgets);
            prop_assert!(has_ties || homes.iter().flatten().is_sorted(), "{homes:?}");
            prop_assert_eq!(Placement::fit(&tree, &budgets).is_ok(), !homes.contains(&None));
            // `place` refuses a split tie, and the limits refuse a byte too many.
            tree.deep_clone()?.place(&placement)?.load(stored.state_dict()?)?;
        }
    }

    #[test]
    fn no_ordered_split_is_better_balanced(tree in trees(0.0), budgets in budgets(1)) {
        let size = |block: &Block| {
            block.0.iter().map(|w| w.read().len().next_multiple_of(256)).sum::<usize>()
        };
        let fullest = |homes: &[usize]| {
            let share = |(at, &(_, bytes)): (usize, &(Device, u64))| {
                let there = tree.iter().zip(homes).filter(|(_, home)| **home == at);
                there.map(|(block, _)| size(block)).sum::<usize>() as f64 / bytes as f64
            };
            budgets.iter().enumerate().map(share).fold(0.0, f64::max)
        };
        let cuts = (0..=tree.len()).flat_map(|a| (a..=tree.len()).map(move |b| (a, b)));
        let splits = cuts.map(|(a, b)| {
            (0..tree.len()).map(|n| usize::from(n >= a) + usize::from(n >= b)).collect()
        });
        let splits = splits.filter(|homes: &Vec<usize>| homes.iter().all(|&at| at < budgets.len()));
        let best = splits.map(|homes| fullest(&homes)).fold(f64::INFINITY, f64::min);
        let ours = Placement::balance(&tree, &budgets).ok().map(|placement| {
            fullest(&homes(&placement, &tree, &budgets).into_iter().flatten().collect::<Vec<_>>())
        });
        prop_assert_eq!(ours, (best <= 1.0).then_some(best));
    }
}
