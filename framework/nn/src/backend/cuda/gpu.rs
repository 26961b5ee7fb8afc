//! A CUDA device's memory, and what is kept for the device as long as the process lives.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor, bail};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::driver::Driver;
use crate::backend::replace_storage;

pub use super::work::{MemoryUse, Properties};

/// Kernels count elements in 31 bits, with room for the spare threads of a block.
const MAX_ELEMENTS: usize = 2_000_000_000;

/// Pictures of ever new sizes would otherwise leave tables without end.
const MAX_TABLES: usize = 1024;

/// A CUDA device.
pub struct Gpu {
    pub(super) device: Device,
    pub(super) driver: Driver,

    operations: AtomicU64,
    tables: Mutex<FxHashMap<Vec<u32>, Tensor>>,
    /// Zeros for kernels to count their blocks in.
    pub(super) arrivals: OnceLock<Tensor>,
    pub(super) inbox: Mutex<Inbox>,
}

/// The numbers that kernels have left for the host.
#[derive(Default)]
pub(super) struct Inbox {
    /// The page that is being filled, and how many of its slots are used.
    pub page: Option<Arc<Page>>,
    pub used: usize,
    /// The first that has been fetched and not yet reported.
    pub fault: Option<String>,
}

#[derive(Debug)]
pub(super) struct Page {
    pub slots: Tensor,
    pub fetched: OnceLock<Vec<f64>>,
}

impl Gpu {
    /// The same for every call with one `device`.
    pub fn of(device: &Device) -> Result<&'static Self> {
        static ALL: RwLock<Vec<&Gpu>> = RwLock::new(Vec::new());
        let find =
            |all: &[&'static Self]| all.iter().copied().find(|gpu| gpu.device.same_device(device));
        if let Some(gpu) = find(&ALL.read()) {
            return Ok(gpu);
        }
        let mut all = ALL.write();
        if let Some(gpu) = find(&all) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self {
            device: device.clone(),
            driver: Driver::new(device)?,
            operations: AtomicU64::new(0),
            tables: Mutex::default(),
            arrivals: OnceLock::new(),
            inbox: Mutex::default(),
        }));
        all.push(gpu);
        Ok(gpu)
    }

    /// What kind it is.
    pub fn properties(&self) -> Properties {
        self.driver.properties()
    }

    /// What it has, and what this process takes of that.
    pub fn memory(&self) -> Result<MemoryUse> {
        self.driver.memory()
    }

    /// Times each of this crate's kernels and products from now on.
    pub fn start_timing(&self) -> Result<()> {
        self.driver.take_times(true).map(drop)
    }

    /// Waits for the launches since [`Self::start_timing`], and returns the name and the milliseconds of each.
    pub fn stop_timing(&self) -> Result<Vec<(String, f32)>> {
        self.driver.take_times(false)
    }

    /// The floating-point operations that this crate's products have asked of it so far.
    pub fn operations(&self) -> u64 {
        self.operations.load(Ordering::Relaxed)
    }

    pub(crate) fn count_multiply_adds(&self, count: usize) {
        self.operations.fetch_add(2 * count as u64, Ordering::Relaxed);
    }

    /// Small constants for a kernel, which are uploaded only the first time.
    pub(crate) fn table(&self, words: Vec<u32>) -> Result<Tensor> {
        let mut tables = self.tables.lock();
        if let Some(table) = tables.get(&words) {
            return Ok(table.clone());
        }
        if tables.len() == MAX_TABLES {
            tables.clear();
        }
        let table = Tensor::new(&words[..], &self.device)?;
        tables.insert(words, table.clone());
        Ok(table)
    }
}

pub(super) fn check_size(shape: &Shape) -> Result<()> {
    if shape.elem_count() > MAX_ELEMENTS {
        bail!(
            "a tensor of {:?} has more than the 2 billion elements that layers take on CUDA; \
             use a smaller micro batch",
            shape.dims()
        )
    }
    Ok(())
}

fn wrap(storage: Storage, shape: Shape) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// A tensor that holds anything.
pub(crate) fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    check_size(&shape)?;
    Ok(wrap(allocate(shape.elem_count(), dtype, device)?, shape))
}

pub(crate) fn allocate(len: usize, dtype: DType, device: &Device) -> Result<Storage> {
    Gpu::of(device)?.driver.allocate(len, dtype)
}

pub(crate) fn empty_like(like: &Tensor) -> Result<Tensor> {
    empty(like.shape(), like.dtype(), like.device())
}

/// The memory of a fresh tensor, of which no view may be used afterwards.
pub(crate) fn into_storage(tensor: Tensor) -> Result<Storage> {
    replace_storage(&tensor, nothing(tensor.device())?)
}

/// The storage of a tensor that has been released.
pub(crate) fn nothing(device: &Device) -> Result<Storage> {
    Gpu::of(device)?.driver.nothing()
}

/// Copies the bytes of one contiguous tensor into another on its device, until one of them ends.
pub(crate) fn copy_bytes(from: &Tensor, to: &Tensor) -> Result<()> {
    Gpu::of(to.device())?.driver.copy_bytes(from, to)
}

/// Waits for the values of a large, contiguous f32 tensor.
pub(crate) fn download(tensor: &Tensor) -> Result<Vec<f32>> {
    Gpu::of(tensor.device())?.driver.download_pinned(tensor)
}

/// A contiguous tensor on a CUDA `device`. The host does not wait for the copy, if one is needed.
pub(crate) fn bring(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let tensor = tensor.detach().contiguous()?;
    if tensor.device().same_device(device) {
        return Ok(tensor);
    }
    if tensor.elem_count() == 0 {
        return empty(tensor.shape(), tensor.dtype(), device);
    }
    let driver = &Gpu::of(device)?.driver;
    if tensor.device().is_cpu() {
        return Ok(wrap(driver.upload(&tensor)?, tensor.shape().clone()));
    }
    let peer = &Gpu::of(tensor.device())?.driver;
    let copy = empty(tensor.shape(), tensor.dtype(), device)?;
    driver.follow(peer)?;
    driver.copy_from_peer(&copy, peer, &tensor)?;
    // Candle's `to_device` leaves this out, so its source may be changed or freed while it is being read.
    peer.follow(driver)?;
    Ok(copy)
}
