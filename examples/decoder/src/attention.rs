//! Causal attention with a key-value cache.

use anyhow::Result;
use paramtree::ndarray::{Array2, ArrayView2, ArrayViewMut1, Axis, s};

/// The keys and values of every token so far, in one layer. Later tokens never change them.
#[derive(Debug, Default)]
pub struct Cache(Option<[Array2<f32>; 2]>);

impl Cache {
    /// Adds the keys and values of new tokens, and mixes all the values for their queries.
    ///
    /// Heads lie side by side. Where the keys have fewer, neighbouring heads of the queries share one.
    pub fn attend(
        &mut self,
        [queries, keys, values]: [ArrayView2<f32>; 3],
        head_width: usize,
    ) -> Result<Array2<f32>> {
        let empty = || Array2::zeros((0, keys.ncols()));
        let [all_keys, all_values] = self.0.get_or_insert_with(|| [empty(), empty()]);
        let (earlier, sharing) = (all_keys.nrows(), queries.ncols() / keys.ncols());
        all_keys.append(Axis(0), keys)?;
        all_values.append(Axis(0), values)?;

        let mut mixed = Array2::zeros(queries.dim());
        let columns = |head: usize| s![.., head * head_width..(head + 1) * head_width];
        for head in 0..queries.ncols() / head_width {
            let (own, shared) = (columns(head), columns(head / sharing));
            let mut weights = queries.slice(own).dot(&all_keys.slice(shared).t());
            weights /= (head_width as f32).sqrt();
            for (index, mut row) in weights.rows_mut().into_iter().enumerate() {
                // A token sees itself and the tokens before it.
                row.slice_mut(s![earlier + index + 1..]).fill(f32::NEG_INFINITY);
                softmax(row);
            }
            mixed.slice_mut(own).assign(&weights.dot(&all_values.slice(shared)));
        }
        Ok(mixed)
    }
}

fn softmax(mut row: ArrayViewMut1<f32>) {
    // Subtracting the largest keeps `exp` from overflowing, and does not change the result.
    let largest = row.fold(f32::NEG_INFINITY, |a, &b| a.max(b));
    row.mapv_inplace(|x| (x - largest).exp());
    row /= row.sum();
}
