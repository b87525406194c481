//! GPT-2 as a GGUF file, quantised and written by candle.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use candle_core::Device;
use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_core::safetensors::Load;
use safetensors::SafeTensors;

pub fn write(tensors: &SafeTensors, to: &Path) -> Result<()> {
    let mut quantised = Vec::new();
    for (key, view) in tensors.iter() {
        let dtype = if view.shape().len() == 2 { GgmlDType::Q4K } else { GgmlDType::F32 };
        quantised.push((key, QTensor::quantize(&view.load(&Device::Cpu)?, dtype)?));
    }
    let tensors: Vec<_> = quantised.iter().map(|(key, tensor)| (*key, tensor)).collect();
    Ok(gguf_file::write(&mut File::create(to)?, &[], &tensors)?)
}
