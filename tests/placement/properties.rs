//! Seeded random trees.

use paramtree::ndarray::Ix1;
use paramtree::{Device, DeviceResident, Location, Param, Placement, Planner, Result, Shared};

use crate::device;

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}

type Weight = Shared<Param<u8, Ix1>>;

#[derive(DeviceResident, Clone)]
#[resident(unsplit)]
struct Block(#[resident(shared)] Vec<Weight>);

fn tree(random: &mut Random, with_ties: bool) -> Vec<Block> {
    let mut made: Vec<Weight> = Vec::new();
    let mut weight = |random: &mut Random| {
        let tied = with_ties && !made.is_empty() && random.below(8) == 0;
        made.push(if tied {
            made[random.below(made.len())].clone()
        } else {
            Shared::new(Param::lazy(random.below(2000)))
        });
        made[made.len() - 1].clone()
    };
    (0..1 + random.below(9))
        .map(|_| Block((0..1 + random.below(3)).map(|_| weight(random)).collect()))
        .collect()
}

fn budgets(random: &mut Random, first: usize) -> Vec<(Device, u64)> {
    (0..1 + random.below(3))
        .map(|n| (device(&format!("native:{}", first + n)), 1 + random.below(20_000) as u64))
        .collect()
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

#[test]
fn plans_keep_ties_and_order_and_fit_in_real_memory() -> Result<()> {
    for seed in 0..400 {
        let random = &mut Random(seed);
        let with_ties = seed % 2 == 0;
        let (tree, budgets) = (tree(random, with_ties), budgets(random, 60));
        budgets.iter().for_each(|&(device, bytes)| device.set_memory_limit(Some(bytes)));
        let mut stored = tree.deep_clone()?;
        stored.for_each_leaf_mut(|_, mut leaf| {
            leaf.assign(paramtree::AnyTensor::zeros(leaf.dtype(), leaf.shape())?)
        })?;

        let planner = Planner::new(&budgets).allow_disk();
        for placement in [planner.fit(&tree)?, planner.balance(&tree)?] {
            let homes = homes(&placement, &tree, &budgets);
            assert!(with_ties || homes.iter().flatten().is_sorted(), "seed {seed}: {homes:?}");
            assert_eq!(
                Placement::fit(&tree, &budgets).is_ok(),
                !homes.contains(&None),
                "seed {seed}"
            );
            // `place` refuses a split tie, and the limits refuse a byte too many.
            tree.deep_clone()?.place(&placement)?.load(stored.state_dict()?)?;
        }
    }
    Ok(())
}

#[test]
fn no_ordered_split_is_better_balanced() {
    let mut compared = 0;
    for seed in 0..400 {
        let random = &mut Random(seed);
        let (tree, budgets) = (tree(random, false), budgets(random, 1));
        let size = |block: &Block| {
            block.0.iter().map(|w| w.read().len().next_multiple_of(256)).sum::<usize>()
        };
        let fullest = |homes: &[usize]| {
            let used = |at| {
                tree.iter()
                    .zip(homes)
                    .filter(|(_, home)| **home == at)
                    .map(|(b, _)| size(b))
                    .sum::<usize>()
            };
            budgets
                .iter()
                .enumerate()
                .map(|(at, &(_, bytes))| used(at) as f64 / bytes as f64)
                .fold(0.0, f64::max)
        };
        let cuts = (0..=tree.len()).flat_map(|a| (a..=tree.len()).map(move |b| (a, b)));
        let splits = cuts.map(|(a, b)| {
            (0..tree.len()).map(|n| usize::from(n >= a) + usize::from(n >= b)).collect()
        });
        let splits = splits.filter(|homes: &Vec<usize>| homes.iter().all(|&at| at < budgets.len()));
        let best = splits.map(|homes| fullest(&homes)).fold(f64::INFINITY, f64::min);
        match Placement::balance(&tree, &budgets) {
            Ok(placement) => {
                let ours: Vec<usize> =
                    homes(&placement, &tree, &budgets).into_iter().flatten().collect();
                assert_eq!(fullest(&ours), best, "seed {seed}");
                compared += 1;
            }
            Err(_) => assert!(best > 1.0, "seed {seed}"),
        }
    }
    assert!(compared > 100);
}
