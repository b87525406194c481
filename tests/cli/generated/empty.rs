use paramtree::DeviceResident;

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model {}

impl Model {
    /// The model with its layers, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    pub fn lazy() -> Self {
        Self::default()
    }
}
