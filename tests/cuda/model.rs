//! Models to move about, and a way to compare them bit for bit.

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{AnyTensor, DType, Device, DeviceResident, Param, Result, Shared, Tensor};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Bytes that differ with the seed, and whose period divides no chunk size.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 1021;
    let byte =
        |n: usize| ((n + 1).wrapping_mul(0x9E37_79B9).wrapping_mul(2 * seed + 1) >> 19) as u8;
    let mut bytes = (0..PERIOD.min(len)).map(byte).collect::<Vec<_>>().repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

pub fn bytes(seed: usize, len: usize) -> Tensor<u8, Ix1> {
    Array1::from(noise(seed, len)).into()
}

/// Any bits, so NaNs of every kind too.
fn floats(seed: usize, len: usize) -> Result<Tensor<f32, Ix1>> {
    AnyTensor::from_bytes(DType::F32, &[len], &noise(seed, 4 * len))?.try_into()
}

/// Has a tensor of several chunks, a slab of small ones, an empty one, a tie and a gradient.
#[derive(DeviceResident, Clone)]
pub struct Net {
    #[resident(shared)]
    pub embed: Shared<Param<f32, Ix1>>,
    pub layers: Vec<Param<f32, Ix1>>,
    #[resident(shared)]
    pub head: Shared<Param<f32, Ix1>>,
    pub mask: Tensor<u8, Ix1>,
    #[resident(persistent)]
    pub step: u64,
}

impl Net {
    pub fn new(seed: usize) -> Result<Self> {
        let embed = Shared::new(floats(seed, 9 * MIB / 4 + 3)?.into());
        let layer = |len| floats(seed + len, len).map(Param::from);
        let mut layers =
            [1, 64, 0, 1000, MIB / 4, 77].map(layer).into_iter().collect::<Result<Vec<_>>>()?;
        layers[3].set_grad(floats(seed + 5, 1000)?)?;
        Ok(Self {
            head: embed.clone(),
            embed,
            layers,
            mask: bytes(seed + 7, 301),
            step: seed as u64,
        })
    }

    pub fn on(device: &str, seed: usize) -> Result<Self> {
        Self::new(seed)?.copy_to(device)
    }

    /// The same structure, with no memory.
    pub fn lazy_on(device: &str) -> Result<Self> {
        let embed = Shared::new(Param::default());
        let layers = vec![Param::default(); 6];
        Self { head: embed.clone(), embed, layers, mask: Tensor::default(), step: 0 }
            .copy_to(device)
    }
}

/// Every leaf's path, bytes and gradient. A lazy leaf has no bytes.
#[derive(PartialEq)]
pub struct Bits(Vec<(String, [Option<Vec<u8>>; 2])>);

impl Bits {
    pub fn of(tree: &impl DeviceResident) -> Result<Self> {
        let mut leaves = Vec::new();
        tree.for_each_leaf(|path, leaf| {
            let value = (!leaf.is_lazy()).then(|| leaf.to_bytes()).transpose()?;
            leaves.push((
                path.to_string(),
                [value, leaf.grad().map(AnyTensor::to_bytes).transpose()?],
            ));
            Ok(())
        })?;
        Ok(Self(leaves))
    }

    /// What a checkpoint holds of it.
    pub fn without_gradients(mut self) -> Self {
        self.0.iter_mut().for_each(|(_, [_, grad])| *grad = None);
        self
    }

    /// The bytes of all values and gradients.
    pub fn total(&self) -> u64 {
        self.0.iter().flat_map(|(_, both)| both).flatten().map(|bytes| bytes.len() as u64).sum()
    }
}

/// Prints checksums: the bytes would fill the screen.
impl std::fmt::Debug for Bits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sums = |both: &[Option<Vec<u8>>; 2]| {
            both.each_ref().map(|b| b.as_deref().map(crc32fast::hash))
        };
        f.debug_map().entries(self.0.iter().map(|(path, both)| (path, sums(both)))).finish()
    }
}

pub fn device(spec: &str) -> Device {
    spec.parse().unwrap()
}
