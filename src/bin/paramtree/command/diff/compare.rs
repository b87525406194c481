//! Comparing two checkpoints, a chunk at a time.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use paramtree::{DType, Format, Result};
use serde::Serialize;

use crate::contents::Contents;
use crate::contents::numbers::Number;
use crate::contents::value::{Json, matches};
use crate::terminal::progress::ProgressBar;

/// `a` and `b` are close if `|a - b| <= absolute + relative * |b|`, as in NumPy.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub absolute: f64,
    pub relative: f64,
}

impl Tolerance {
    /// Nothing but itself is close to a NaN or an infinity.
    fn allows(self, distance: f64, b: Number) -> bool {
        distance == 0.0
            || (distance.is_finite()
                && distance <= self.absolute + self.relative * b.to_f64().abs())
    }
}

#[derive(Default, Serialize)]
pub struct Comparison<'a> {
    pub equal: bool,
    /// Tensors that have one key and one shape in both.
    pub compared: u64,
    /// The largest in any of them, whether or not it is within the tolerance.
    pub largest_difference: Option<Number>,
    pub only_in_a: Vec<&'a str>,
    pub only_in_b: Vec<&'a str>,
    pub shapes: Vec<Pair<'a, &'a [usize]>>,
    pub dtypes: Vec<Pair<'a, DType>>,
    pub values: Vec<Pair<'a, Json<'a>>>,
    /// Where two PyTorch files hold their keys in different containers.
    pub nesting: Vec<Pair<'a, &'static str>>,
    /// Those with elements beyond the tolerance, the worst first.
    pub tensors: Vec<Mismatch<'a>>,
    /// The type of each key that both have and that one cannot read. `equal` leaves these out.
    pub skipped: BTreeMap<&'a str, &'a str>,
}

#[derive(Serialize)]
pub struct Pair<'a, T> {
    pub key: &'a str,
    pub a: T,
    pub b: T,
}

#[derive(Serialize)]
pub struct Mismatch<'a> {
    pub key: &'a str,
    pub elements: u64,
    pub differing: u64,
    /// The largest among the elements that differ, where it is, and the two numbers.
    pub difference: Number,
    pub index: Vec<usize>,
    pub a: Number,
    pub b: Number,
}

impl<'a> Comparison<'a> {
    /// Without a tolerance the dtypes must be the same too.
    pub fn new(a: &'a Contents, b: &'a Contents, tolerance: Option<Tolerance>) -> Result<Self> {
        let limits = tolerance.unwrap_or(Tolerance { absolute: 0.0, relative: 0.0 });
        let mut this = Self::default();
        let mut common = Vec::new();
        for stored in a.outline().tensors() {
            let (key, ours) = (stored.key, stored.tensor);
            let Some(theirs) = b.dict.get(key) else {
                this.only_in_a.push(key);
                continue;
            };
            if ours.dtype() != theirs.dtype() {
                this.dtypes.push(Pair { key, a: ours.dtype(), b: theirs.dtype() });
            }
            if ours.shape() == theirs.shape() {
                common.push(key);
            } else {
                this.shapes.push(Pair { key, a: ours.shape(), b: theirs.shape() });
            }
        }
        let theirs = b.outline().tensors().into_iter().map(|stored| stored.key);
        this.only_in_b.extend(theirs.filter(|key| !a.dict.contains_key(key)));
        this.add_values(a, b, limits);
        this.add_skipped(a, b);
        this.add_nesting(a, b);

        this.compared = common.len() as u64;
        // Keys that are tied on both sides have one answer, however many there are.
        let firsts = [a, b].map(|side| side.dict.ties().collect::<BTreeMap<_, _>>());
        let mut alike = IndexMap::<_, Vec<_>>::new();
        for key in common {
            let pair = firsts.each_ref().map(|firsts| *firsts.get(key).unwrap_or(&key));
            alike.entry(pair).or_default().push(key);
        }
        let total = alike.values().map(|keys| a.dict[keys[0]].byte_len() as u64).sum();
        let mut bar = ProgressBar::new("comparing", total);
        for keys in alike.values() {
            this.add_tensor(keys, [a, b], limits, &mut bar)?;
        }
        this.tensors.sort_by(|x, y| y.difference.to_f64().total_cmp(&x.difference.to_f64()));

        this.equal = this.only_in_a.is_empty()
            && this.only_in_b.is_empty()
            && this.shapes.is_empty()
            && this.values.is_empty()
            && this.nesting.is_empty()
            && this.tensors.is_empty()
            && (this.dtypes.is_empty() || tolerance.is_some());
        Ok(this)
    }

    fn add_values(&mut self, a: &'a Contents, b: &'a Contents, tolerance: Tolerance) {
        let close = |a: Number, b| tolerance.allows(a.distance(b), b);
        let mut theirs: BTreeMap<_, _> = b.dict.plain_values().collect();
        for (key, a) in a.dict.plain_values() {
            match theirs.remove(key) {
                None => self.only_in_a.push(key),
                Some(b) if matches(a, b, &close) => {}
                Some(b) => self.values.push(Pair { key, a: Json(a), b: Json(b) }),
            }
        }
        self.only_in_b.extend(theirs.into_keys());
        // Other tools store no settings, so one that a side lacks is no difference.
        let settings = (a.settings.iter())
            .filter_map(|(key, a)| Some(Pair { key, a: Json(a), b: Json(b.settings.get(key)?) }));
        self.values.extend(settings.filter(|pair| !matches(pair.a.0, pair.b.0, &close)));
    }

    /// Other formats have only flat keys, so a copy in one of those is equal all the same.
    fn add_nesting(&mut self, a: &'a Contents, b: &'a Contents) {
        if [a, b]
            .iter()
            .all(|it| matches!(it.checkpoint.format(), Format::Torch | Format::TorchLegacy))
        {
            let sides = [a, b].map(|side| side.dict.containers().collect::<BTreeMap<_, _>>());
            for &key in sides.iter().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
                let [a, b] =
                    sides.each_ref().map(|side| side.get(key).copied().unwrap_or("flat keys"));
                self.nesting.extend((a != b).then_some(Pair { key, a, b }));
            }
        }
    }

    fn add_skipped(&mut self, a: &'a Contents, b: &'a Contents) {
        for (ours, theirs, only) in [(b, a, &mut self.only_in_b), (a, b, &mut self.only_in_a)] {
            let listed: BTreeSet<_> = only.iter().copied().collect();
            let values: BTreeSet<_> = theirs.dict.plain_values().map(|(key, _)| key).collect();
            for (key, kind) in &ours.skipped {
                if theirs.skipped.contains_key(key)
                    || theirs.dict.contains_key(key)
                    || values.contains(key.as_str())
                {
                    self.skipped.insert(key, kind);
                } else if !listed.contains(&**key) {
                    only.push(key);
                }
            }
        }
    }

    fn add_tensor(
        &mut self,
        keys: &[&'a str],
        [a, b]: [&Contents; 2],
        tolerance: Tolerance,
        bar: &mut ProgressBar,
    ) -> Result<()> {
        // The sign of a distance is never set, so a NaN ranks above all else.
        let exceeds = |x: f64, y: f64| x.total_cmp(&y).is_gt();
        let (key, tensor) = (keys[0], &a.dict[keys[0]]);
        let mut largest = self.largest_difference.map_or(0.0, Number::to_f64);
        let mut worst: Option<(f64, usize, Number, Number)> = None;
        let (mut differing, mut start) = (0, 0);
        for (ours, theirs) in a.chunks(key, tensor)?.zip(b.chunks(key, &b.dict[key])?) {
            let (ours, theirs) = (ours?, theirs?);
            for at in 0..ours.len() {
                let (a, b) = (ours.get(at), theirs.get(at));
                let distance = a.distance(b);
                if exceeds(distance, largest) {
                    largest = distance;
                }
                if !tolerance.allows(distance, b) {
                    differing += 1;
                    if worst.is_none_or(|(known, ..)| exceeds(distance, known)) {
                        worst = Some((distance, start + at, a, b));
                    }
                }
            }
            start += ours.len();
            bar.advance(ours.len() * tensor.dtype().size() / tensor.dtype().block_len());
        }

        self.largest_difference = Some(Number::Float(largest));
        if let Some((distance, at, a, b)) = worst {
            self.tensors.extend(keys.iter().map(|key| Mismatch {
                key,
                elements: tensor.len() as u64,
                differing,
                difference: Number::Float(distance),
                index: unravel(at, tensor.shape()),
                a,
                b,
            }));
        }
        Ok(())
    }
}

/// The index of the element that is at `place` in C order.
fn unravel(mut place: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for axis in index.iter_mut().rev() {
        (place, *axis) = (place / *axis, place % *axis);
    }
    index
}
