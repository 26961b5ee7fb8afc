//! The driver of a build without the `cuda` feature, in which no tensor is on such a device.

use candle_core::{DType, Device, Error, Result, Storage, Tensor};

use super::work::{Grid, KernelName, MemoryUse, Product, Properties, Stream};

pub(crate) fn device_count() -> usize {
    0
}

pub(crate) fn open(_: usize) -> Result<Device> {
    Err(Error::NotCompiledWithCudaSupport)
}

pub(crate) fn set_tf32(_: bool) -> bool {
    false
}

pub(super) fn address(_: &Tensor) -> u64 {
    0
}

pub(super) enum Driver {}

impl Driver {
    pub fn new(_: &Device) -> Result<Self> {
        Err(Error::NotCompiledWithCudaSupport)
    }

    pub fn properties(&self) -> Properties {
        match *self {}
    }

    pub fn memory(&self) -> Result<MemoryUse> {
        match *self {}
    }

    pub fn take_times(&self, _: bool) -> Result<Vec<(String, f32)>> {
        match *self {}
    }

    pub fn allocate(&self, _: usize, _: DType) -> Result<Storage> {
        match *self {}
    }

    pub fn nothing(&self) -> Result<Storage> {
        match *self {}
    }

    pub fn launch(&self, _: Stream, _: KernelName, _: Grid, _: &[&[u8]]) -> Result<()> {
        match *self {}
    }

    pub fn multiply(&self, _: &Product) -> Result<()> {
        match *self {}
    }

    pub fn upload(&self, _: &Tensor) -> Result<Storage> {
        match *self {}
    }

    pub fn download(&self, _: &Tensor) -> Result<Vec<f64>> {
        match *self {}
    }

    pub fn download_pinned(&self, _: &Tensor) -> Result<Vec<f32>> {
        match *self {}
    }

    pub fn copy_bytes(&self, _: &Tensor, _: &Tensor) -> Result<()> {
        match *self {}
    }

    pub fn follow(&self, _: &Self) -> Result<()> {
        match *self {}
    }

    pub fn copy_from_peer(&self, _: &Tensor, _: &Self, _: &Tensor) -> Result<()> {
        match *self {}
    }
}
