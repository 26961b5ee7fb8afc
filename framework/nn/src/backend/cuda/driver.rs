//! All calls into NVIDIA's driver and cuBLAS.
//!
//! A device has one stream for all its computing, so nothing on it needs an event. Kernels get raw addresses,
//! and rely on the functions that launch them for their types and sizes.

#![allow(unsafe_code, reason = "it calls a C interface")]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CString, c_void};
use std::sync::{Arc, LazyLock};

use candle_core::backend::BackendDevice;
use candle_core::cuda::cudarc::cublas;
use candle_core::cuda::cudarc::cublas::sys::{cublasComputeType_t, cublasOperation_t};
use candle_core::cuda::cudarc::driver::sys::{self, CUdevice_attribute, CUmemPool_attribute};
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, result,
};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, DType, Device, Result, Storage, Tensor, bail,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::work::{Grid, KernelName, Matrices, MemoryUse, Product, Properties, Stream};

/// With more pinned memory under way than this, an upload waits for an earlier one.
const MAX_STAGING_BYTES: usize = 1 << 30;

/// What a kernel may use without asking for more.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// Zero also if the driver cannot start.
pub(crate) fn device_count() -> usize {
    CudaContext::device_count().map_or(0, |count| count as usize)
}

/// The same device for every call with one `ordinal`.
pub(crate) fn open(ordinal: usize) -> Result<Device> {
    static OPENED: LazyLock<Mutex<HashMap<usize, Device>>> = LazyLock::new(Mutex::default);
    let mut opened = OPENED.lock();
    if let Some(device) = opened.get(&ordinal) {
        return Ok(device.clone());
    }
    // `Device::new_cuda` would give each thread a stream of its own, with nothing to order them.
    let device = CudaDevice::new_with_stream(ordinal)?;
    check_driver(&device)?;
    // cuBLAS would otherwise add up the parts of a split product in the 16 bits of its result.
    let mode = cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle is live, and no other thread has it yet.
    unsafe { cublas::sys::cublasSetMathMode(*device.cublas_handle().handle(), mode) }
        .result()
        .w()?;
    // SAFETY: all its work is on that one stream, and our copies from elsewhere make their own events.
    unsafe { device.disable_event_tracking() };
    // By default the pool hands its free memory back at every wait, and must then map it again.
    let mut threshold = u64::MAX;
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let pool = pool_of(device.cuda_stream().context())?;
    // SAFETY: the attribute is a u64.
    unsafe { result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()) }.w()?;
    for other in opened.values() {
        allow_access(&device, other.as_cuda_device()?)?;
        allow_access(other.as_cuda_device()?, &device)?;
    }
    Ok(opened.entry(ordinal).or_insert(Device::Cuda(device)).clone())
}

/// Refuses by name what would otherwise fail at the first allocation or launch.
fn check_driver(device: &CudaDevice) -> Result<()> {
    if !device.cuda_stream().context().has_async_alloc() {
        bail!(
            "this GPU has no memory pools, which training needs; a virtual GPU may have them once its unified memory is turned on"
        )
    }
    let smallest = concat!(include_str!(concat!(env!("OUT_DIR"), "/dropout_f32.ptx")), "\0");
    // SAFETY: it is PTX that ends in a zero byte.
    match unsafe { result::module::load_data(smallest.as_ptr().cast()) } {
        // SAFETY: nothing of it has been used.
        Ok(module) => unsafe { result::module::unload(module) }.w(),
        Err(error) => bail!(
            "the driver cannot load this program's kernels ({error}); it must be no older than the CUDA toolkit that \
             built them, and the GPU no older than that build's CUDA_COMPUTE_CAP"
        ),
    }
}

fn pool_of(context: &CudaContext) -> Result<sys::CUmemoryPool> {
    // SAFETY: the device is that of a live context.
    unsafe { result::device::get_default_mem_pool(context.cu_device()) }.w()
}

/// Lets copies between two devices go directly, if they are wired for that.
fn allow_access(visitor: &CudaDevice, owner: &CudaDevice) -> Result<()> {
    const LOCATION_DEVICE: i32 = 1;
    const ACCESS_READ_WRITE: i32 = 3;
    let visitor = visitor.cuda_stream().context().cu_device();
    let owner = owner.cuda_stream();
    let mut is_wired = 0;
    // SAFETY: both devices are those of live contexts.
    unsafe { sys::cuDeviceCanAccessPeer(&mut is_wired, visitor, owner.context().cu_device()) }
        .result()
        .w()?;
    if is_wired == 0 {
        return Ok(());
    }
    let access = [LOCATION_DEVICE, visitor, ACCESS_READ_WRITE];
    // SAFETY: these are the fields of a `CUmemAccessDesc`, whose names differ between versions.
    unsafe { sys::cuMemPoolSetAccess(pool_of(owner.context())?, access.as_ptr().cast(), 1) }
        .result()
        .w()
}

/// Lets f32 products, ours and Candle's, round their operands to TF32. Returns the earlier setting.
pub(crate) fn set_tf32(is_allowed: bool) -> bool {
    let earlier = candle_core::cuda::gemm_reduced_precision_f32();
    candle_core::cuda::set_gemm_reduced_precision_f32(is_allowed);
    earlier
}

/// Expands the macro `$then` with the types that Candle's CPU and CUDA storage have in common.
macro_rules! with_storage_types {
    ($then:ident) => {
        $then!(U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3)
    };
}

/// Of the first element of a CUDA tensor.
pub(super) fn address(tensor: &Tensor) -> u64 {
    fn start<T>(slice: &CudaSlice<T>) -> u64 {
        slice.device_ptr(slice.stream()).0
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { unreachable!("operands are on one device") };
    macro_rules! start_of {
        ($($type:ident),*) => {
            match &storage.slice {
                $(CudaStorageSlice::$type(slice) => start(slice),)*
                _ => unreachable!("no kernel takes the types of fewer than eight bits"),
            }
        };
    }
    with_storage_types!(start_of) + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64
}

/// The handles are kept as addresses, since any thread may use them. They are never released.
#[derive(Default)]
struct Loaded {
    modules: FxHashMap<(&'static str, DType), usize>,
    /// By their modules and names.
    functions: FxHashMap<(usize, &'static str), usize>,
}

/// Pinned host memory, which the device can read while the host goes on. cudarc's own type for it
/// waits for the device at every use.
struct Staging {
    address: usize,
    len: usize,
    is_read: CudaEvent,
}

struct TimedLaunch {
    name: String,
    start: CudaEvent,
    end: CudaEvent,
}

pub(super) struct Driver {
    device: CudaDevice,
    stream: Arc<CudaStream>,
    /// Uploads have a stream of their own, so that they overlap the work on earlier batches.
    upload_stream: Arc<CudaStream>,
    exchange_stream: Arc<CudaStream>,
    properties: Properties,
    loaded: Mutex<Loaded>,
    /// From the least recently used.
    staging: Mutex<Vec<Staging>>,
    /// One product may be several kernels that share the workspace of cuBLAS's handle.
    product_lock: Mutex<()>,
    /// Present while kernels are timed.
    timed: Mutex<Option<Vec<TimedLaunch>>>,
}

impl Driver {
    pub fn new(device: &Device) -> Result<Self> {
        use CUdevice_attribute::*;
        let device = device.as_cuda_device()?.clone();
        let stream = device.cuda_stream();
        let attribute = |name| stream.context().attribute(name).map(|value| value as usize).w();
        let properties = Properties {
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            compute_capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            clock_hz: 1e3 * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? as f64,
        };
        Ok(Self {
            upload_stream: stream.context().new_stream().w()?,
            exchange_stream: stream.context().new_stream().w()?,
            device,
            stream,
            properties,
            loaded: Mutex::default(),
            staging: Mutex::default(),
            product_lock: Mutex::default(),
            timed: Mutex::default(),
        })
    }

    pub fn properties(&self) -> Properties {
        self.properties
    }

    pub fn stream(&self, stream: Stream) -> &CudaStream {
        match stream {
            Stream::Main => &self.stream,
            Stream::Exchanges => &self.exchange_stream,
        }
    }

    pub fn make_current(&self) -> Result<()> {
        self.stream.context().bind_to_thread().w()
    }

    pub fn memory(&self) -> Result<MemoryUse> {
        self.make_current()?;
        let pool = pool_of(self.stream.context())?;
        let bytes = |attribute| {
            let mut bytes = 0u64;
            // SAFETY: both attributes are a u64.
            unsafe { result::mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) }
                .w()
                .map(|()| bytes as usize)
        };
        let (_, total) = result::mem_get_info().w()?;
        Ok(MemoryUse {
            allocated: bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
            peak: bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            total,
        })
    }

    /// Waits for the launches since the previous call, and returns the name and the milliseconds of each if that call has asked
    /// to `go_on` timing.
    pub fn take_times(&self, go_on: bool) -> Result<Vec<(String, f32)>> {
        let timed = std::mem::replace(&mut *self.timed.lock(), go_on.then(Vec::new));
        let time = |TimedLaunch { name, start, end }| Ok((name, start.elapsed_ms(&end).w()?));
        timed.into_iter().flatten().map(time).collect()
    }

    fn timing(
        &self,
        stream: Stream,
        name: impl Fn() -> String,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.timed.lock().is_none() {
            return launch();
        }
        let event =
            || self.stream(stream).record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).w();
        let start = event()?;
        launch()?;
        let entry = TimedLaunch { name: name(), start, end: event()? };
        self.timed.lock().get_or_insert_default().push(entry);
        Ok(())
    }

    /// Room for `len` elements, which hold anything.
    pub fn allocate(&self, len: usize, dtype: DType) -> Result<Storage> {
        // SAFETY: any bits are a number, and the host only ever sees copies.
        unsafe { self.device.alloc_uninit(&len.into(), dtype) }.map(Storage::Cuda)
    }

    /// A storage without elements, of a type that no op takes.
    pub fn nothing(&self) -> Result<Storage> {
        let slice = CudaStorageSlice::F4(self.stream.null().w()?);
        Ok(Storage::Cuda(CudaStorage { slice, device: self.device.clone() }))
    }

    fn function(&self, kernel: KernelName, shared_bytes: usize) -> Result<sys::CUfunction> {
        let Loaded { modules, functions } = &mut *self.loaded.lock();

        let text = |text: &str| CString::new(text).expect("names and PTX have no zero bytes");
        let module = match modules.entry((kernel.source.name, kernel.dtype)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => {
                let ptx = text(kernel.source.ptx(kernel.dtype));
                // SAFETY: it is PTX that ends in a zero byte.
                *place
                    .insert(unsafe { result::module::load_data(ptx.as_ptr().cast()) }.w()? as usize)
            }
        };
        if let Some(&function) = functions.get(&(module, kernel.name)) {
            return Ok(function as _);
        }
        // SAFETY: modules are never unloaded.
        let function =
            unsafe { result::module::get_function(module as _, text(kernel.name)) }.w()?;
        if shared_bytes > DEFAULT_SHARED_BYTES {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            unsafe {
                result::function::set_function_attribute(function, limit, shared_bytes as i32)
            }
            .w()?;
        }
        functions.insert((module, kernel.name), function as usize);
        Ok(function)
    }

    /// `arguments` has the bytes of each of the kernel's parameters.
    pub fn launch(
        &self,
        stream: Stream,
        kernel: KernelName,
        grid: Grid,
        arguments: &[&[u8]],
    ) -> Result<()> {
        self.make_current()?;
        let function = self.function(kernel, grid.shared_bytes)?;
        let mut pointers: Vec<_> =
            arguments.iter().map(|bytes| bytes.as_ptr() as *mut c_void).collect();
        let dimensions = |[x, y]: [usize; 2]| (x as u32, y as u32, 1);
        // SAFETY: the driver only copies the arguments. Their tensors are freed on the main stream, which
        // waits for an exchange before that.
        let launch = || unsafe {
            result::launch_kernel(
                function,
                dimensions(grid.blocks),
                dimensions(grid.threads),
                grid.shared_bytes as u32,
                self.stream(stream).cu_stream(),
                &mut pointers,
            )
            .w()
        };
        self.timing(stream, || kernel.name.into(), launch)
    }

    pub fn multiply(&self, product: &Product) -> Result<()> {
        use cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
        let data_type = |matrices: &Matrices| match matrices.dtype {
            DType::F16 => CUDA_R_16F,
            DType::BF16 => CUDA_R_16BF,
            _ => CUDA_R_32F,
        };
        let operation = |matrices: &Matrices| match matrices.is_transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        };
        let Product { left, right, result, .. } = product;
        let is_tf32 = left.dtype == DType::F32 && candle_core::cuda::gemm_reduced_precision_f32();
        let compute_type = match is_tf32 {
            true => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            false => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let alpha = 1f32;
        let beta = f32::from(product.adds);
        self.make_current()?;
        let _alone = self.product_lock.lock();
        // cuBLAS is column-major, so it is asked for resultᵀ = rightᵀ · leftᵀ.
        // SAFETY: the matrices lie within tensors, which are freed on the handle's stream.
        let launch = || unsafe {
            cublas::result::gemm_strided_batched_ex(
                *self.device.cublas_handle().handle(),
                operation(right),
                operation(left),
                product.cols as i32,
                product.rows as i32,
                product.terms as i32,
                (&raw const alpha).cast(),
                right.address as _,
                data_type(right),
                right.leading as i32,
                right.batch_stride as i64,
                left.address as _,
                data_type(left),
                left.leading as i32,
                left.batch_stride as i64,
                (&raw const beta).cast(),
                result.address as _,
                data_type(result),
                result.leading as i32,
                result.batch_stride as i64,
                product.batch as i32,
                compute_type,
                cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
            .w()
        };
        let Product { batch, rows, terms, cols, .. } = product;
        self.timing(
            Stream::Main,
            || format!("{batch} products of {rows} x {terms} x {cols}"),
            launch,
        )
    }

    /// A buffer of at least `len` bytes that no upload is reading.
    fn take_staging(&self, len: usize) -> Result<Staging> {
        let len = len.next_power_of_two();
        let mut all = self.staging.lock();
        let is_ready = |staging: &Staging| staging.len == len && staging.is_read.is_complete();
        if let Some(position) = all.iter().position(is_ready) {
            return Ok(all.remove(position));
        }
        while all.iter().map(|staging| staging.len).sum::<usize>() > MAX_STAGING_BYTES {
            let oldest = all.remove(0);
            oldest.is_read.synchronize().w()?;
            if oldest.len == len {
                return Ok(oldest);
            }
            // SAFETY: it is idle, and its address is forgotten with it.
            unsafe { result::free_host(oldest.address as _) }.w()?;
        }
        let is_read = self.stream.context().new_event(None).w()?;
        // SAFETY: bytes are written before they are read.
        let address = unsafe { result::malloc_host(len, 0) }.w()? as usize;
        Ok(Staging { address, len, is_read })
    }

    /// Copies a contiguous CPU tensor that has elements, and returns before the copy is over.
    pub fn upload(&self, tensor: &Tensor) -> Result<Storage> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else { bail!("an upload starts on the CPU") };
        macro_rules! upload {
            ($($type:ident),*) => {
                match storage {
                    $(CpuStorage::$type(values) => CudaStorageSlice::$type(
                        self.upload_slice(&values[layout.start_offset()..][..tensor.elem_count()])?
                    ),)*
                    _ => bail!("a tensor of {:?} cannot go to a GPU", tensor.dtype()),
                }
            };
        }
        let slice = with_storage_types!(upload);
        Ok(Storage::Cuda(CudaStorage { slice, device: self.device.clone() }))
    }

    fn upload_slice<T: Copy>(&self, values: &[T]) -> Result<CudaSlice<T>> {
        let len = size_of_val(values);
        self.make_current()?;
        let staging = self.take_staging(len)?;
        let pinned = staging.address as *mut u8;
        let side = self.upload_stream.cu_stream();
        // SAFETY: the buffer is long enough and idle. The main stream, which uses and frees the new
        // memory, waits for the copy below.
        let slice = unsafe {
            pinned.copy_from_nonoverlapping(values.as_ptr().cast(), len);
            let address = result::malloc_async(side, len).w()?;
            result::memcpy_htod_async(address, std::slice::from_raw_parts(pinned, len), side)
                .w()?;
            self.stream.upgrade_device_ptr(address, values.len())
        };
        staging.is_read.record(&self.upload_stream).w()?;
        self.stream.wait(&staging.is_read).w()?;
        self.staging.lock().push(staging);
        Ok(slice)
    }

    /// Waits for a contiguous f64 tensor. Candle would fetch the whole storage behind it.
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let mut values = vec![0.; tensor.elem_count()];
        self.make_current()?;
        // SAFETY: the tensor is that long, and a copy into pageable memory is over when it returns.
        unsafe { result::memcpy_dtoh_async(&mut values, address(tensor), self.stream.cu_stream()) }
            .w()?;
        Ok(values)
    }

    /// Waits for a contiguous f32 tensor. Through pinned memory, a large one takes a fraction of the time.
    pub fn download_pinned(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let len = tensor.elem_count();
        self.make_current()?;
        let staging = self.take_staging(len * size_of::<f32>())?;
        // SAFETY: the buffer is long enough and idle, and is read only after the copy has ended.
        let values = unsafe {
            let pinned = std::slice::from_raw_parts_mut(staging.address as *mut f32, len);
            result::memcpy_dtoh_async(pinned, address(tensor), self.stream.cu_stream()).w()?;
            self.stream.synchronize().w()?;
            pinned.to_vec()
        };
        self.staging.lock().push(staging);
        Ok(values)
    }

    /// Copies between contiguous tensors on this device, until one of them ends.
    pub fn copy_bytes(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        let bytes = |tensor: &Tensor| tensor.elem_count() * tensor.dtype().size_in_bytes();
        let len = bytes(from).min(bytes(to));
        self.make_current()?;
        // SAFETY: both tensors are that long.
        unsafe {
            result::memcpy_dtod_async(address(to), address(from), len, self.stream.cu_stream())
        }
        .w()
    }

    /// Has the work that is asked of this device from now on wait for what `leader` has been asked so far.
    pub fn follow(&self, leader: &Self) -> Result<()> {
        self.stream.wait(&leader.stream.record_event(None).w()?).w()
    }

    /// Copies between contiguous tensors of one size and type, on this device's stream.
    pub fn copy_from_peer(&self, to: &Tensor, peer: &Self, from: &Tensor) -> Result<()> {
        self.make_current()?;
        // SAFETY: both tensors are that long.
        unsafe {
            result::memcpy_peer_async(
                self.stream.context().cu_ctx(),
                address(to),
                peer.stream.context().cu_ctx(),
                address(from),
                from.elem_count() * from.dtype().size_in_bytes(),
                self.stream.cu_stream(),
            )
        }
        .w()
    }
}
