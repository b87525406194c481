//! What only wgpu devices have: bindings, the user's own device, and their limits.

use paramtree::ndarray::{Array, Ix1, array};
use paramtree::{
    AnyTensor, DType, Device, DeviceResident, ErrorKind, Param, Tensor, Vendor, WgpuContext,
    get_device, list_devices, wgpu,
};

use crate::gpu::{Outcome, Setup};
use crate::machine::{has_wgpu, on};
use crate::model::{Net, assert_intact, contents, noise};

/// Opens a device as a program with its own renderer would.
fn open(required_limits: wgpu::Limits) -> Outcome<(wgpu::Device, wgpu::Queue)> {
    let adapter =
        pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    Ok(pollster::block_on(adapter.request_device(&descriptor))?)
}

fn adopt(limits: wgpu::Limits) -> Outcome<WgpuContext> {
    let (device, queue) = open(limits)?;
    Ok(WgpuContext::adopt(&device, &queue)?)
}

/// Submits `value -= grad` for every parameter, and does not wait.
fn descend(tree: &mut impl DeviceResident, gpu: &WgpuContext) -> paramtree::Result<()> {
    const SHADER: &str = "
        @group(0) @binding(0) var<storage, read_write> value: array<f32>;
        @group(0) @binding(1) var<storage, read> grad: array<f32>;
        @compute @workgroup_size(1)
        fn main() { for (var i = 0u; i < arrayLength(&value); i++) { value[i] -= grad[i]; } }";
    let device = gpu.device();
    let source = wgpu::ShaderSource::Wgsl(SHADER.into());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    tree.for_each_leaf_mut(|_, mut leaf| {
        let (mut value, Some(grad)) = leaf.value_and_grad() else { return Ok(()) };
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[
                wgpu::BindGroupEntry { binding: 0, resource: value.wgpu_mut()?.binding()? },
                wgpu::BindGroupEntry { binding: 1, resource: grad.wgpu()?.binding()? },
            ],
        });
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        gpu.queue().submit([encoder.finish()]);
        Ok(())
    })
}

#[test]
fn a_shader_writes_a_value_and_reads_its_gradient_from_the_same_move() {
    on("wgpu:0", |device| {
        for gpu in [WgpuContext::of(device)?, adopt(Default::default())?] {
            let mut params: Vec<Param<f32, Ix1>> = vec![array![5.0, 7.0].into(); 2];
            params[1].set_grad(array![1.0, 2.0])?;
            params.to_device(gpu.name())?;
            let (first, second) = (params[0].wgpu()?, params[1].wgpu()?);
            assert_eq!((second.buffer(), second.offset(), second.size()), (first.buffer(), 256, 8));

            descend(&mut params, &gpu)?;
            let (own, earlier) = (params[1].wgpu_mut()?.buffer().clone(), params[1].clone());
            assert_eq!(*earlier.wgpu()?.buffer(), own);
            descend(&mut params, &gpu)?;
            assert_eq!(params[0].to_array()?, array![5.0, 7.0]);
            assert_eq!(params[1].to_array()?, array![3.0, 3.0]);
            assert_eq!(earlier.to_array()?, array![4.0, 5.0]);

            drop(earlier);
            let own = params[1].wgpu()?.buffer().clone();
            assert_eq!(*params[1].wgpu_mut()?.buffer(), own);
        }
        Ok(())
    });
}

#[test]
fn an_odd_length_binds_as_whole_words() {
    on("wgpu:0", |device| {
        let net = Net::on(device)?;
        let slice = net.mask.wgpu()?;
        let wgpu::BindingResource::Buffer(binding) = slice.binding()? else { panic!("no buffer") };
        assert_eq!((slice.size(), binding.size.map(u64::from)), (3, Some(4)));
        assert_eq!(net.nothing.wgpu().unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(Net::new().bias.wgpu().unwrap_err().kind(), ErrorKind::WrongDevice);
        assert_eq!(WgpuContext::of("cpu").unwrap_err().kind(), ErrorKind::WrongDevice);
        Ok(())
    });
}

#[test]
fn the_users_device_gets_one_name_and_takes_part_in_moves() {
    on("wgpu:0", |first| {
        let (device, queue) = open(Default::default())?;
        let name = WgpuContext::adopt(&device, &queue)?.name();
        assert_ne!(name, first);
        assert_eq!(WgpuContext::adopt(&device, &queue)?.name(), name);
        assert_eq!(*WgpuContext::of(name.to_string())?.device(), device);
        assert!(list_devices()?.iter().any(|info| info.device() == name));

        let mut net = Net::on(first)?;
        assert_intact(net.to_device(name)?, name);
        assert_intact(net.to_device(first)?, first);

        let strange = WgpuContext::adopt(&device, WgpuContext::of(first)?.queue());
        assert_eq!(strange.unwrap_err().kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn a_devices_limits_bound_slabs_tensors_and_bindings() {
    on("wgpu:0", |_| {
        let gpu = adopt(wgpu::Limits {
            max_buffer_size: 1 << 16,
            max_storage_buffer_binding_size: 1 << 15,
            ..Default::default()
        })?;
        let mut tensors = vec![noise(DType::U8, 30_001)?; 9];
        tensors.push(noise(DType::U8, 1 << 16)?);
        let before = contents(&tensors)?;
        assert!(contents(tensors.to_device(gpu.name())?)? == before);
        assert!(tensors[8].wgpu()?.binding().is_ok());
        let error = tensors[9].wgpu()?.binding().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Limit);
        assert!(error.to_string().contains("32.0 KiB"), "{error}");

        let error = Net::new().to_device(gpu.name()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Limit);
        assert!(error.to_string().contains("`weight`"), "{error}");
        Ok(())
    });
}

#[test]
fn a_tensor_past_the_adapters_own_limit_is_refused_before_any_allocation() {
    on("wgpu:0", |device| {
        let limit = WgpuContext::of(device)?.device().limits().max_buffer_size;
        let mut lazy = AnyTensor::lazy(DType::F32, &[usize::try_from(limit / 4 + 1)?]);
        let filled = paramtree::init::fill(lazy.to_device(device)?, |_, _| {
            Some(paramtree::init::Init::constant(0.0))
        });
        assert_eq!(filled.unwrap_err().kind(), ErrorKind::Limit);
        Ok(())
    });
}

#[test]
fn an_upload_larger_than_the_staging_allowance_arrives_whole() {
    on("wgpu:0", |device| {
        let values = Array::from_iter(0..10_u64 << 20);
        let mut tensor = Tensor::from(values.clone());
        assert!(tensor.to_device(device)?.to_array()?.as_slice() == values.as_slice());
        Ok(())
    });
}

#[test]
fn threads_share_a_device() {
    on("wgpu:0", |device| {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    (0..5).for_each(|_| assert_intact(&Net::on(device).unwrap(), device))
                });
            }
        });
        Ok(())
    });
}

#[test]
fn a_destroyed_buffer_or_device_is_an_error_that_changes_nothing() {
    on("wgpu:0", |device| {
        let mut net = Net::on(device)?;
        net.weight.wgpu()?.buffer().destroy();
        assert_eq!(net.to_cpu().err().unwrap().kind(), ErrorKind::Driver);
        assert_eq!(net.devices()?, [device]);

        let gpu = adopt(Default::default())?;
        let (stranded, mut net) = (Net::on(gpu.name())?, Net::new());
        gpu.device().destroy();
        assert_eq!(stranded.bias.to_array().unwrap_err().kind(), ErrorKind::Driver);
        assert_eq!(net.to_device(gpu.name()).err().unwrap().kind(), ErrorKind::Driver);
        assert_intact(&net, Device::CPU);
        Ok(())
    });
}

#[test]
fn a_lost_device_is_opened_again() {
    on("wgpu:0", |device| {
        let stranded = Net::on(device)?;
        WgpuContext::of(device)?.device().destroy();
        assert_intact(&Net::on(device)?, device);
        assert_eq!(stranded.bias.to_array().unwrap_err().kind(), ErrorKind::Driver);
        Ok(())
    });
}

#[test]
fn mps_is_the_metal_adapter_or_says_that_there_is_none() {
    on("wgpu:0", |device| {
        assert_eq!(device.vendor()?, (Vendor::Wgpu, 0));
        if WgpuContext::of(device)?.device().adapter_info().backend == wgpu::Backend::Metal {
            assert!(get_device("mps")?.shares_memory_with(device));
        } else {
            let error = Net::new().to_device("mps").err().unwrap();
            assert_eq!(error.kind(), ErrorKind::DeviceUnavailable);
            assert!(error.to_string().contains("Metal"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn auto_never_picks_a_software_adapter() {
    Setup::new().no_devices().run(|_| {
        if has_wgpu() {
            let gpu = WgpuContext::of("wgpu:0")?;
            let software = gpu.device().adapter_info().device_type == wgpu::DeviceType::Cpu;
            assert_eq!(gpu.name().info()?.is_software(), software);
            assert_eq!(get_device("auto")?, if software { Device::CPU } else { gpu.name() });
        }
        Ok(())
    });
}

#[test]
fn with_no_adapter_the_error_says_so() {
    Setup::new().env("WGPU_BACKEND", "gl").run(|_| {
        let error = get_device("wgpu:0").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceUnavailable);
        assert!(error.to_string().contains("finds no Vulkan"), "{error}");
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_program_on_the_cpu_and_cuda_never_starts_wgpu() {
    let has_started = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("libvulkan");
    Setup::new().alone().run(|_| {
        Net::new().to_device("auto")?.to_device("cuda:0")?.to_cpu()?;
        assert!(!has_started());
        assert!(!has_wgpu() || has_started());
        Ok(())
    });
}
