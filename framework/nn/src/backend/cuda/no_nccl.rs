//! NCCL in a build without the `cuda` feature, in which no device can use it.

#![allow(missing_docs, reason = "nccl.rs has them")]

use candle_core::{Device, Error, Result, Tensor};

use crate::backend::flat::Exchange;

pub enum Nccl {}

pub enum InFlight {}

impl Nccl {
    pub fn identify(_: &Device) -> Option<[u8; 16]> {
        None
    }

    pub fn new_id() -> Result<Vec<u8>> {
        Err(Error::NotCompiledWithCudaSupport)
    }

    pub fn join(_: &[u8], _: usize, _: usize, _: &[Device]) -> Result<Self> {
        Err(Error::NotCompiledWithCudaSupport)
    }

    pub fn start(&self, _: Exchange, _: Vec<Tensor>) -> Result<InFlight> {
        match *self {}
    }
}

impl InFlight {
    pub fn finish(self) -> Result<Vec<Tensor>> {
        match self {}
    }
}
