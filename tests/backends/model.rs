//! The model that the tests move, and a way to tell that it has not changed.

use paramtree::ndarray::{Array, Ix1, Ix2, array};
use paramtree::{AnyTensor, DType, Device, DeviceResident, Param, Result, Shared, Tensor};

#[derive(DeviceResident, Clone)]
pub struct Net {
    #[resident(shared)]
    pub embed: Shared<Param<f32, Ix2>>,
    /// Large enough for an allocation of its own.
    pub weight: Param<f32, Ix2>,
    pub bias: Param<f32, Ix1>,
    pub mask: Tensor<bool, Ix1>,
    pub nothing: Tensor<i64, Ix1>,
    #[resident(shared)]
    pub head: Shared<Param<f32, Ix2>>,
}

impl Net {
    pub fn new() -> Self {
        let ramp = |shape| Array::from_shape_fn(shape, |(row, col)| (row * 1000 + col) as f32);
        let embed = Shared::new(Param::from(ramp((50, 7))));
        Self {
            head: embed.clone(),
            embed,
            weight: ramp((600, 501)).into(),
            bias: array![1.0, -2.0, 3.0].into(),
            mask: array![true, false, true].into(),
            nothing: Array::zeros(0).into(),
        }
    }

    pub fn lazy() -> Self {
        let embed = Shared::new(Param::lazy((50, 7)));
        Self {
            head: embed.clone(),
            embed,
            weight: Param::lazy((600, 501)),
            bias: Param::lazy(3),
            mask: Tensor::lazy(3),
            nothing: Tensor::lazy(0),
        }
    }

    pub fn on(device: Device) -> Result<Self> {
        Self::new().copy_to(device)
    }

    /// Whether a write to `embed` shows in `head`.
    pub fn is_tied(&self) -> Result<bool> {
        self.embed.write().assign(Array::from_elem((50, 7), 0.25))?;
        Ok(self.head.read().to_array()?.iter().all(|&value| value == 0.25))
    }
}

/// The bytes of each distinct leaf.
pub fn contents(tree: &impl DeviceResident) -> Result<Vec<Vec<u8>>> {
    let mut all = Vec::new();
    tree.for_each_leaf(|_, leaf| leaf.to_bytes().map(|bytes| all.push(bytes)))?;
    Ok(all)
}

/// Checks that all of `net` is on `device`, with the values of a new one.
#[track_caller]
pub fn assert_intact(net: &Net, device: Device) {
    assert_eq!(net.devices().unwrap(), [device]);
    assert!(contents(net).unwrap() == contents(&Net::new()).unwrap(), "wrong values on {device}");
}

/// Bits with no pattern that a wrong offset could hide in. NaNs with payloads are among them.
pub fn noise(dtype: DType, len: usize) -> Result<AnyTensor> {
    let mask = if dtype == DType::Bool { 1 } else { 0xff };
    let mut state = len as u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8 & mask
    };
    AnyTensor::from_bytes(
        dtype,
        &[len * dtype.block_len()],
        &(0..len * dtype.size()).map(next).collect::<Vec<_>>(),
    )
}
