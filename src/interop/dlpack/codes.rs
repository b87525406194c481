//! The protocol's numbers for dtypes and devices.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};

use crate::device::{Device, DeviceType, Vendor};
use crate::dtype::DType;
use crate::error::{Result, bail, err};

pub(super) fn from_dtype(dtype: DType) -> Result<DLDataType> {
    let code = match dtype {
        DType::F64 | DType::F32 | DType::F16 => Code::FLOAT,
        DType::BF16 => Code::BFLOAT,
        DType::F8E4M3 => Code::FLOAT8_E4M3FN,
        DType::F8E5M2 => Code::FLOAT8_E5M2,
        DType::I64 | DType::I32 | DType::I16 | DType::I8 => Code::INT,
        DType::U64 | DType::U32 | DType::U16 | DType::U8 => Code::UINT,
        DType::Bool => Code::BOOL,
        DType::C64 | DType::C128 => Code::COMPLEX,
        DType::F8E8M0 => Code::FLOAT8_E8M0FNU,
        DType::F8E4M3Fnuz => Code::FLOAT8_E4M3FNUZ,
        DType::F8E5M2Fnuz => Code::FLOAT8_E5M2FNUZ,
        _ => bail!(Mismatch, "{dtype} elements are packed; share the tensor's `blocks::<u8>()`"),
    };
    Ok(DLDataType::scalar(code, 8 * dtype.size() as u8))
}

pub(super) fn to_dtype(theirs: DLDataType) -> Result<DType> {
    DType::ALL
        .iter()
        .copied()
        .find(|&ours| from_dtype(ours).is_ok_and(|it| it == theirs))
        .ok_or_else(|| {
            let DLDataType { code: Code(code), bits, lanes } = theirs;
            err!(
                Mismatch,
                "no dtype matches DLPack's type code {code}, {bits} bits, {lanes} lane(s)"
            )
        })
}

/// Pinned memory goes out as the CPU's, which more consumers accept.
pub(super) fn from_device(device: Device) -> Result<DLDevice> {
    if device.is_host() {
        return Ok(DLDevice::CPU);
    }
    match device.cuda_index().map(|_| device.vendor()).transpose()? {
        Some((Vendor::Nvidia, ordinal)) => Ok(DLDevice::cuda(ordinal as i32)),
        _ => bail!(
            WrongDevice,
            "DLPack shares host memory and NVIDIA's, not that of {device}; call `to_cpu()` first"
        ),
    }
}

pub(super) fn to_device(theirs: DLDevice) -> Result<Device> {
    match (theirs.device_type, u128::try_from(theirs.device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(Device::CPU),
        (DLDeviceType::CUDA, Ok(ordinal)) => Device::checked(DeviceType::Cuda, ordinal),
        (DLDeviceType(code), _) => bail!(
            WrongDevice,
            "the DLPack tensor is on device {} of type {code}, which is neither the CPU nor CUDA",
            theirs.device_id
        ),
    }
}
