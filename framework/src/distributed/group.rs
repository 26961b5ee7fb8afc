//! Exchanges of buffers between devices, within a process and between processes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use parking_lot::Mutex;

use super::{Instances, PendingExchange};
use crate::nn::flat::{Blend, Exchange};
use crate::nn::internal::device::{InFlight, Nccl, moved};
use crate::nn::internal::flat;
use crate::nn::sharding::Member;
use crate::{Result, console};

/// Some devices in each of some processes. Those of rank 0 are its first members.
///
/// One thread speaks for all the members of a process, and every process starts the same exchanges in the same order. They
/// go through NCCL if each member is a GPU of its own and the library is there. Otherwise the buffers of a process meet on its
/// first device, and go through the host from there.
#[derive(Clone)]
pub struct Group {
    processes: Instances,
    devices: Vec<Device>,
    nccl: Option<Arc<Nccl>>,
}

/// An exchange that is under way.
#[must_use]
pub struct Pending {
    devices: Vec<Device>,
    route: Route,
}

enum Route {
    Nccl(InFlight),
    Host(Box<dyn PendingExchange>),
    /// The result, on the first device.
    Done(Tensor),
}

impl Group {
    /// All `processes` must call it, each with as many `devices`.
    pub fn new(processes: &Instances, devices: &[Device]) -> Result<Self> {
        let mut group = Self { processes: processes.clone(), devices: devices.into(), nccl: None };
        if group.size() > 1 {
            group.nccl = group.join_nccl()?;
        }
        Ok(group)
    }

    fn join_nccl(&self) -> Result<Option<Arc<Nccl>>> {
        // Joining takes seconds, so groups of the same GPUs share their communicators.
        static JOINED: Mutex<BTreeMap<Vec<[u8; 16]>, Arc<Nccl>>> = Mutex::new(BTreeMap::new());
        let own: Vec<_> = self.devices.iter().map(Nccl::identify).collect();
        let Some(gpus) =
            self.processes.gather(own)?.concat().into_iter().collect::<Option<Vec<_>>>()
        else {
            if self.devices[0].is_cuda() && self.processes.count() > 1 {
                console::warn_once(
                    "libnccl.so.2 cannot be loaded in every process, so GPUs exchange through the host, which is slow"
                        .into(),
                );
            }
            return Ok(None);
        };
        if BTreeSet::from_iter(&gpus).len() < gpus.len() {
            return Ok(None);
        }
        let mut joined = JOINED.lock();
        if let Some(nccl) = joined.get(&gpus) {
            return Ok(Some(nccl.clone()));
        }
        let id = self.processes.from_first(|| Ok(Nccl::new_id()?))?;
        let nccl = Nccl::join(&id, self.size(), self.member(0).index, &self.devices)?;
        Ok(Some(joined.entry(gpus).or_insert(Arc::new(nccl)).clone()))
    }

    /// Those that it spans.
    pub fn processes(&self) -> &Instances {
        &self.processes
    }

    /// Those of this process's members.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The number of members in all processes.
    pub fn size(&self) -> usize {
        self.processes.count() * self.devices.len()
    }

    /// The member on this process's device with the number `local`.
    pub fn member(&self, local: usize) -> Member {
        Member { index: self.processes.rank() * self.devices.len() + local, count: self.size() }
    }

    /// Whether other work goes on during an exchange.
    pub(super) fn exchanges_in_background(&self) -> bool {
        self.nccl.is_some()
            || (self.devices[0].is_cpu() && self.processes.exchanges_in_background())
    }

    /// Whether any thread may start an exchange, and not only the one that talks to other processes.
    pub(super) fn takes_any_thread(&self) -> bool {
        self.nccl.is_some()
    }

    /// For the device with the number `local`, a buffer whose rows can hold `len` elements between them, as their
    /// [shares](Member::share).
    pub fn buffer(&self, local: usize, len: usize) -> Result<Tensor> {
        let row_len = Member::share_len(len.max(1), self.size());
        Ok(flat::empty(row_len * self.size(), DType::F32, &self.devices[local])?)
    }

    /// Starts an exchange of a [buffer](Self::buffer) on each device, of which no view may be used afterwards.
    pub fn start(&self, exchange: Exchange, mut buffers: Vec<Tensor>) -> Result<Pending> {
        let pending = |route| Ok(Pending { devices: self.devices.clone(), route });
        if let Some(nccl) = &self.nccl {
            return pending(Route::Nccl(nccl.start(exchange, buffers)?));
        }
        let first = buffers.remove(0);
        for (local, buffer) in (1..).zip(buffers) {
            if exchange == Exchange::AllGather {
                let own = self.member(local).share(buffer.elem_count());
                let row = moved(&flat::view(&buffer, own.clone())?, first.device())?;
                flat::copy_all(&[(row, flat::view(&first, own)?)])?;
            } else {
                flat::blend_all(&[Blend::add(&moved(&buffer, first.device())?, &first)])?;
            }
        }
        match self.processes.collective().filter(|_| self.processes.count() > 1) {
            Some(processes) => {
                pending(Route::Host(processes.start(exchange, flat::into_host(first)?)?))
            }
            None => pending(Route::Done(first)),
        }
    }

    /// Makes an exchange of one vector of `len` elements, and returns that on each device. `given` says what a device, by its
    /// number, brings: its share to gather, or else all elements, or none for zeros.
    pub(crate) fn exchange_vector(
        &self,
        exchange: Exchange,
        len: usize,
        given: impl Fn(usize) -> Result<Option<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut buffers = Vec::new();
        for local in 0..self.devices.len() {
            let buffer = self.buffer(local, len)?;
            let giver =
                if exchange == Exchange::AllGather { self.member(local) } else { Member::SOLE };
            let place = flat::view(&buffer, giver.share(len))?;
            match given(local)? {
                Some(values) => flat::copy_all(&[(values.contiguous()?, place)])?,
                None => flat::blend_all(&[Blend::scale(&place, 0.)])?,
            }
            buffers.push(buffer);
        }
        let buffers = self.start(exchange, buffers)?.finish()?;
        buffers.iter().map(|buffer| Ok(flat::view(buffer, 0..len)?)).collect()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Group").field("size", &self.size()).finish_non_exhaustive()
    }
}

impl Pending {
    /// Moves it along, without waiting.
    pub(super) fn poll(&mut self) {
        if let Route::Host(exchange) = &mut self.route {
            exchange.poll();
        }
    }

    /// The buffer on each device, to be read. With NCCL the host does not wait for it.
    pub fn finish(self) -> Result<Vec<Tensor>> {
        let first = match self.route {
            Route::Nccl(exchange) => return Ok(exchange.finish()?),
            Route::Host(exchange) => flat::from_host(exchange.finish()?, &self.devices[0])?,
            Route::Done(first) => first,
        };
        self.devices.iter().map(|device| Ok(moved(&first, device)?)).collect()
    }
}
