//! Loading and launching kernels.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};

use parking_lot::Mutex;

use super::{ERROR_NOT_FOUND, Out};
use crate::machine::{current_device, machine};
use crate::memory::number_of;
use crate::model::MODEL;
use crate::ptx::{self, Kernel, Launch};

/// What a kernel may have without asking for more.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;

struct Module {
    text: String,
    device: usize,
    /// Those that have been asked for. Their addresses are their handles, so they are never freed.
    functions: Mutex<HashMap<String, &'static Function>>,
}

struct Function {
    kernel: Kernel,
    device: usize,
    max_dynamic_shared_bytes: Mutex<usize>,
}

fn text_at(start: *const c_char) -> String {
    // SAFETY: the callers are given C strings.
    unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned()
}

fn check_limits(function: &Function, launch: &Launch) {
    let Launch { grid, block, dynamic_shared_bytes, .. } = *launch;
    let name = &function.kernel.name;
    let fits = (1..=i32::MAX as u32).contains(&grid[0])
        && grid[1..].iter().all(|len| (1..=65_535).contains(len))
        && (1..=function.kernel.max_threads).contains(&block.iter().product())
        && block[2] <= 64;
    if !fits {
        fault!("{name} cannot be launched as {grid:?} blocks of {block:?} threads")
    }
    if dynamic_shared_bytes > *function.max_dynamic_shared_bytes.lock() {
        fault!("{name} has not asked to use {dynamic_shared_bytes} bytes of shared memory")
    }
    if function.device != current_device() {
        fault!("{name} was loaded for another device")
    }
}

export! {
    fn cuModuleLoadData(module: Out<Box<Module>>, image: *const c_char) {
        let text = text_at(image);
        module.write(Box::new(Module { text, device: current_device(), functions: Mutex::default() }));
    }

    fn cuModuleLoad() {
        fault!("only modules of PTX text are known")
    }

    fn cuModuleUnload(module: Box<Module>) {
        drop(module);
    }

    fn cuModuleGetFunction(function: Out<&Function>, module: &Module, name: *const c_char) {
        let name = text_at(name);
        let mut functions = module.functions.lock();
        if !functions.contains_key(&name) {
            let Some(kernel) = Kernel::find(&module.text, &name) else { return ERROR_NOT_FOUND };
            let room = DEFAULT_SHARED_BYTES - kernel.static_shared_bytes;
            let loaded =
                Function { kernel, device: module.device, max_dynamic_shared_bytes: room.into() };
            functions.insert(name.clone(), Box::leak(Box::new(loaded)));
        }
        function.write(functions[&name]);
    }

    fn cuFuncSetAttribute(function: &Function, number: i32, value: i32) {
        let total = value as usize + function.kernel.static_shared_bytes;
        if number != MAX_DYNAMIC_SHARED_SIZE_BYTES || total > MODEL.shared_bytes {
            fault!("function attribute {number} is unknown, or cannot be {value}")
        }
        *function.max_dynamic_shared_bytes.lock() = value as usize;
    }

    fn cuLaunchKernel(
        function: &Function,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        dynamic_shared_bytes: u32,
        stream: usize,
        arguments: *const *const u8,
        extra: usize,
    ) {
        let kernel = &function.kernel;
        if extra != 0 {
            fault!("extra launch options are unknown")
        }
        let mut parameters = Vec::new();
        for (position, place) in kernel.parameters.iter().enumerate() {
            // SAFETY: the caller gives a pointer to a value for each of the kernel's parameters.
            let value = unsafe { std::slice::from_raw_parts(*arguments.add(position), place.len()) };
            parameters.resize(place.start, 0);
            parameters.extend_from_slice(value);
        }
        let launch = Launch {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared_bytes: dynamic_shared_bytes as usize,
            parameters,
        };
        check_limits(function, &launch);
        let blocks: u64 = launch.grid.iter().map(|&len| u64::from(len)).product();
        let threads: u32 = launch.block.iter().product();
        let mut machine = machine();
        let words = launch.parameters.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let buffers: HashMap<_, _> =
            words.filter_map(|word| Some((number_of(word), machine.memory.size_at(word)?))).collect();
        let largest = buffers.values().max().unwrap_or(&0);
        let operation = machine.launch(stream, &kernel.name);
        let mut details = format!("blocks={blocks} threads={threads} largest_buffer={largest}");
        if !machine.is_dry_run {
            ptx::run(kernel, launch, &mut machine.memory, &operation);
        } else if machine.is_traced() {
            // A single number may decide what later kernels do, as the gradient of a loss does.
            if *largest <= size_of::<f32>() {
                ptx::run(kernel, launch.clone(), &mut machine.memory, &operation);
            }
            let traffic = ptx::sample(kernel, launch, &mut machine.memory, &operation);
            details += &format!(" bytes={}", traffic.bytes(blocks as usize, buffers.values().sum()));
        }
        machine.note(&kernel.name, &details);
    }
}
