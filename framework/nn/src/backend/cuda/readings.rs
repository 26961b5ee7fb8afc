//! Numbers that stay on the device until the host asks for one.
//!
//! Kernels write them into a page, along with any fault that they find. The first that is asked for
//! fetches the whole page, so the host waits once for all of them.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Result, Tensor, bail};

use super::copy;
use super::gpu::{Gpu, Inbox, Page};
use super::work::Grid;
use crate::runtime::context::Context;

/// A full page is fetched at once, so a call should not fill one.
const PAGE_SLOTS: usize = 1 << 16;

/// A page starts with the kernels' `Fault`.
const FAULT_SLOTS: usize = 3;

const BAD_LABEL: f64 = 1.;
const BAD_ID: f64 = 2.;

/// A number that a device has computed, or has yet to.
#[derive(Clone, Debug)]
pub struct Reading {
    page: Arc<Page>,
    slot: usize,
}

impl Reading {
    /// The value that a float tensor of one element has now.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Readings::of(tensor).map(|all| all.first)
    }

    /// Has `launch` start a kernel that fills `N` slots.
    pub(crate) fn written_by<const N: usize>(
        device: &Device,
        launch: impl FnOnce(Slots) -> Result<()>,
    ) -> Result<[Self; N]> {
        let first = Self::first_of(N, device, launch)?;
        Ok(std::array::from_fn(|index| Self { slot: first.slot + index, ..first.clone() }))
    }

    fn first_of(
        len: usize,
        device: &Device,
        launch: impl FnOnce(Slots) -> Result<()>,
    ) -> Result<Self> {
        let gpu = Gpu::of(device)?;
        // The lock is held until the kernel is on the stream, so that no fetch can overtake it.
        let inbox = &mut *gpu.inbox.lock();
        if inbox.used + len > PAGE_SLOTS {
            fetch(gpu, inbox)?;
        }
        if inbox.page.is_none() {
            let slots = Tensor::zeros(PAGE_SLOTS.max(FAULT_SLOTS + len), DType::F64, device)?;
            inbox.page = Some(Arc::new(Page { slots, fetched: OnceLock::new() }));
            inbox.used = FAULT_SLOTS;
        }
        let page = inbox.page.clone().expect("there is a page by now");
        let first = inbox.used;
        launch(Slots { values: page.slots.narrow(0, first, len)?, fault: page.slots.clone() })?;
        inbox.used += len;
        Ok(Self { page, slot: first })
    }

    /// The number, if that takes no waiting.
    pub fn if_fetched(&self) -> Option<f64> {
        Some(self.page.fetched.get()?[self.slot])
    }

    /// The number, which the host waits for if it has to.
    pub fn get(&self) -> Result<f64> {
        if let Some(value) = self.if_fetched() {
            return Ok(value);
        }
        let gpu = Gpu::of(self.page.slots.device())?;
        fetch(gpu, &mut gpu.inbox.lock())?;
        Ok(self.if_fetched().expect("a page is being filled until it is fetched"))
    }
}

/// A [`Reading`] of each element of a small tensor.
#[derive(Clone, Debug)]
pub struct Readings {
    first: Reading,
    len: usize,
}

impl Readings {
    /// The values that a float tensor has now.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let (values, len) = (copy::dense(tensor, DType::F32)?, tensor.elem_count());
        let first = Reading::first_of(len, tensor.device(), |slots| {
            copy::KERNELS.launch(
                "note",
                &values,
                Grid::of_threads(len),
                &[&values, &slots.values, &len],
            )
        })?;
        Ok(Self { first, len })
    }

    /// The numbers, which the host waits for if it has to.
    pub fn get(&self) -> Result<Vec<f32>> {
        self.first.get()?;
        let page = self.first.page.fetched.get().expect("it has been fetched");
        Ok(page[self.first.slot..][..self.len].iter().map(|&value| value as f32).collect())
    }
}

/// Where a kernel writes for the host.
pub(crate) struct Slots {
    pub values: Tensor,
    pub fault: Tensor,
}

fn fetch(gpu: &Gpu, inbox: &mut Inbox) -> Result<()> {
    let Some(page) = &inbox.page else { return Ok(()) };
    let values = gpu.driver.download(&page.slots.narrow(0, 0, inbox.used)?)?;
    let fault = match values[..FAULT_SLOTS] {
        [BAD_LABEL, label, classes] => {
            Some(format!("label {label} is outside the {classes} classes"))
        }
        [BAD_ID, id, rows] => {
            Some(format!("embedding: id {id} is outside the table of {rows} rows"))
        }
        _ => None,
    };
    page.fetched.get_or_init(|| values);
    *inbox = Inbox { page: None, used: 0, fault: inbox.fault.take().or(fault) };
    Ok(())
}

/// Waits for what kernels on a CUDA `device` have left, and gives the first bad label or id among it
/// as an error. Each is given once.
pub fn check_faults(device: &Device) -> Result<()> {
    let gpu = Gpu::of(device)?;
    let inbox = &mut *gpu.inbox.lock();
    fetch(gpu, inbox)?;
    match inbox.fault.take() {
        Some(fault) => bail!("{fault}"),
        None => Ok(()),
    }
}

/// Has `launch` start a kernel that may report a fault to the tensor that it is given. Unless someone
/// has promised to [check](check_faults) later, that is done at once.
pub(crate) fn with_fault_check(
    device: &Device,
    launch: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    let [] = Reading::written_by(device, |slots| launch(&slots.fault))?;
    if Context::kernels().defers_faults { Ok(()) } else { check_faults(device) }
}
