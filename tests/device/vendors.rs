//! The registry is process-wide, so each test has a process of its own.

use std::sync::Mutex;

use paramtree::ErrorKind::{DeviceUnavailable, InvalidInput, WrongDevice};
use paramtree::backend::{self, Backend, DeviceMemory};
use paramtree::ndarray::array;
use paramtree::{DeviceInfo, DeviceResident, Result, Vendor, get_device, list_devices};

use crate::gpu::{self, Setup};
use crate::{device, on, refused};

struct Cards(Vendor, usize);

struct Block(Mutex<Vec<u8>>);

impl Backend for Cards {
    fn vendor(&self) -> Vendor {
        self.0
    }

    fn device_count(&self) -> Result<usize> {
        Ok(self.1)
    }

    fn info(&self, index: usize) -> Result<DeviceInfo> {
        Ok(DeviceInfo::new(format!("{} #{index}", self.0)).with_memory(2000, 1000))
    }

    fn allocate(&self, _: usize, len: usize) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(Block(Mutex::new(vec![0xAB; len]))))
    }
}

impl DeviceMemory for Block {
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.lock().unwrap()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.0.lock().unwrap()[offset..][..out.len()]);
        Ok(())
    }
}

#[test]
fn vendors_of_one_type_get_consecutive_indices_that_never_change() {
    use Vendor::*;
    Setup::new().gpus(2).strict().alone().run(|_| {
        let mut expected = vec![("cuda:0", Nvidia, 0), ("cuda:1", Nvidia, 1)];
        for (vendor, names) in [
            (Hygon, &["cuda:2", "cuda:3"][..]),
            (Cambricon, &["mlu:0", "mlu:1"]),
            (MetaX, &["cuda:4"]),
            (Iluvatar, &["cuda:5"]),
            (Kunlun, &["cuda:6"]),
            (Qy, &["cuda:7"]),
            (Ascend, &["npu:0"]),
            (MooreThreads, &["musa:0"]),
        ] {
            backend::register(Cards(vendor, names.len()))?;
            expected.extend(names.iter().enumerate().map(|(index, &name)| (name, vendor, index)));
            for &(name, vendor, index) in &expected {
                assert_eq!(
                    (device(name).vendor()?, vendor.device(index)?),
                    ((vendor, index), device(name))
                );
            }
        }
        let listed = list_devices()?;
        let info = listed.iter().find(|info| info.device() == device("cuda:3")).unwrap();
        assert_eq!(
            (info.name(), info.vendor(), info.free_bytes()),
            ("Hygon #1", Some(Hygon), Some(1000))
        );
        refused(backend::register(Cards(Hygon, 1)), InvalidInput, "Hygon");
        refused(backend::register(Cards(Nvidia, 1)), InvalidInput, "NVIDIA");
        refused(Hygon.device(2), DeviceUnavailable, "Hygon");
        refused(get_device("mlu:2"), DeviceUnavailable, "index is too high");

        refused(on("cuda:1").view(), WrongDevice, "use `cuda(&stream)`");
        refused(on("cuda:2").view(), WrongDevice, "use `backend_memory()`");

        let mut tensor = on("cuda:1");
        for stop in ["cuda:2", "@cupy:2", "mlu:1", "cuda:0", "pinned", "npu:0", "cpu"] {
            assert_eq!(tensor.to_device(stop)?.to_array()?, array![1.0, 2.0, 3.0], "{stop}");
        }
        Ok(())
    });
}

#[test]
fn with_no_nvidia_driver_another_vendor_is_cuda_0() {
    gpu::without_driver(|| {
        backend::register(Cards(Vendor::MetaX, 1))?;
        assert_eq!(get_device("auto")?.vendor()?, (Vendor::MetaX, 0));
        assert_eq!(on("cuda").to_array()?, array![1.0, 2.0, 3.0]);
        Ok(())
    });
}
