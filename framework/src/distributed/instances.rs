//! This process among its peers.

use std::io::IsTerminal;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use safetensors::View;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Collective;
use crate::nn::flat::Exchange;
use crate::tensors::Tensors;
use crate::{Error, Result, console, ensure_config, json};

/// This process and its peers. By default it has none, and every exchange returns its own value.
#[derive(Clone, Default)]
pub struct Instances(Option<Arc<dyn Collective>>);

/// What it takes to read a tensor's bytes.
#[derive(Serialize, Deserialize)]
struct Layout {
    name: String,
    dtype: String,
    dims: Vec<usize>,
}

impl Instances {
    /// Processes that talk through `collective`. From now on only the first prints messages.
    pub fn new(collective: Arc<dyn Collective>) -> Self {
        console::set_rank(collective.rank());
        Self(Some(collective))
    }

    /// This process on its own. If a launcher has started several, which would then overwrite each
    /// other's files, that is an error that ends with `remedy`.
    pub fn alone(remedy: &str) -> Result<Self> {
        let launched = Self::launched();
        ensure_config!(launched <= 1, "a launcher has started {launched} ranks, but {remedy}");
        Ok(Self::default())
    }

    /// How many processes `mpirun` or `srun` has started.
    pub fn launched() -> usize {
        // `srun --pty` starts its shell as one of several tasks, but what is typed there runs alone.
        // The tasks of a further `srun` inherit that variable, and have no terminal.
        let is_in_shell =
            std::env::var_os("SLURM_PTY_PORT").is_some() && std::io::stdin().is_terminal();
        if is_in_shell && std::env::var_os("OMPI_COMM_WORLD_SIZE").is_none() {
            return 1;
        }
        let size = |variable| std::env::var(variable).ok()?.parse().ok();
        ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
            .into_iter()
            .find_map(size)
            .unwrap_or(1)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |collective| collective.rank())
    }

    /// The GPU of one of this process's `replicas`. The processes on one machine take its GPUs in the order of
    /// their ranks. But under `srun --gpus-per-task` each sees only its own, numbered from 0.
    pub fn gpu_ordinal(&self, replica: usize, replicas: usize) -> usize {
        let visible = std::env::var("CUDA_VISIBLE_DEVICES");
        let sees_only_its_own = visible.is_ok_and(|list| list.split(',').count() == replicas);
        if sees_only_its_own { replica } else { self.local_rank() * replicas + replica }
    }

    /// The number of processes.
    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(1, |collective| collective.machines().len())
    }

    /// Whether this is rank 0, which alone writes files.
    pub fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// Everyone's `value`, by rank.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(collective) = &self.0 else { return Ok(vec![value]) };
        let all = collective.gather(&serde_json::to_vec(&value).map_err(Error::other)?)?;
        all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(Error::other)).collect()
    }

    /// [`Self::gather`] in a compact binary form, for what is exchanged at every update.
    pub(crate) fn gather_packed<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<Vec<T>> {
        let Some(collective) = &self.0 else { return Ok(vec![value]) };
        collective.gather(&encode(&value)?)?.iter().map(|bytes| decode(&mut &bytes[..])).collect()
    }

    /// Waits for all processes.
    pub fn barrier(&self) -> Result<()> {
        self.gather(()).map(drop)
    }

    /// What `make` returns on rank 0, where alone it runs.
    pub fn from_first<T: Serialize + DeserializeOwned>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(collective) = &self.0 else { return make() };
        let mut bytes = if self.is_first() {
            serde_json::to_vec(&make()?).map_err(Error::other)?
        } else {
            Vec::new()
        };
        collective.broadcast(&mut bytes)?;
        serde_json::from_slice(&bytes).map_err(Error::other)
    }

    /// Runs `work` in one process on each machine, while the others wait.
    pub fn once_per_machine(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.local_rank() == 0 {
            work()?;
        }
        self.barrier()
    }

    /// The ranks on this machine.
    fn neighbours(&self) -> Vec<usize> {
        let Some(collective) = &self.0 else { return vec![0] };
        let machines = collective.machines();
        (0..machines.len()).filter(|&rank| machines[rank] == machines[self.rank()]).collect()
    }

    pub(crate) fn local_count(&self) -> usize {
        self.neighbours().len()
    }

    pub(crate) fn local_rank(&self) -> usize {
        self.neighbours().partition_point(|&rank| rank < self.rank())
    }

    /// This process's share of the cores that it may use: the launcher may or may not have bound it
    /// to its own.
    pub(crate) fn cores(&self) -> Result<usize> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let allowed =
            status.lines().find(|line| line.starts_with("Cpus_allowed_list")).map(String::from);
        let all = self.gather(allowed)?;
        let rivals =
            self.neighbours().into_iter().filter(|&rank| all[rank] == all[self.rank()]).count();
        Ok((crate::nn::parallel::available_cores() / rivals).max(1))
    }

    /// Refuses a job whose ranks disagree on `value`, with the names of the differences.
    pub(crate) fn require_same(&self, value: impl FnOnce() -> Result<Value>) -> Result<()> {
        if self.count() == 1 {
            return Ok(());
        }
        let all = self.gather(value()?)?;
        for (rank, own) in all.iter().enumerate().skip(1) {
            let wording = |key: &str, first: &Value, other: &Value| {
                format!("{key} is {first} on rank 0 but {other} on rank {rank}")
            };
            if let Some(found) = json::differences_by(&all[0], own, json::Keys::All, &wording) {
                return Err(Error::Config(format!("the ranks differ: {found}")));
            }
        }
        Ok(())
    }

    /// For each of the `flags`, whether any process has it set.
    pub(crate) fn any<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let Some(collective) = &self.0 else { return Ok(flags) };
        let all = collective.gather(&flags.map(u8::from))?;
        Ok(std::array::from_fn(|flag| all.iter().any(|flags| flags.get(flag) == Some(&1))))
    }

    pub(super) fn collective(&self) -> Option<&dyn Collective> {
        self.0.as_deref()
    }

    pub(super) fn exchanges_in_background(&self) -> bool {
        self.0.as_ref().is_some_and(|collective| collective.exchanges_in_background())
    }

    /// The sums of everyone's f32 `tensors`, which must have the same names and shapes everywhere.
    pub fn sum_tensors(&self, mut tensors: Tensors) -> Result<Tensors> {
        let Some(collective) = &self.0 else { return Ok(tensors) };
        let len = tensors.values().map(Tensor::elem_count).sum::<usize>();
        let lens = self.gather(len)?;
        if lens.iter().any(|&other| other != len) {
            return Err(Error::other(format!("the ranks sum tensors of {lens:?} elements")));
        }
        let mut values = Vec::with_capacity(len + self.count());
        for tensor in tensors.values() {
            values.extend(tensor.flatten_all()?.to_vec1::<f32>()?);
        }
        values.resize(len.next_multiple_of(self.count()), 0.);
        let sums = collective.start(Exchange::AllReduce, values)?.finish()?;
        let mut rest = &sums[..];
        for tensor in tensors.values_mut() {
            let (sums, later) = rest.split_at(tensor.elem_count());
            *tensor = Tensor::from_slice(sums, tensor.shape(), tensor.device())?;
            rest = later;
        }
        Ok(tensors)
    }

    /// Everyone's tensors, by rank. Those that have travelled are on the CPU.
    pub(crate) fn gather_tensors(&self, tensors: Tensors) -> Result<Vec<Tensors>> {
        let Some(collective) = &self.0 else { return Ok(vec![tensors]) };
        let mut message = encode(&layouts(&tensors))?;
        for tensor in tensors.values() {
            message.extend_from_slice(&tensor.data());
        }
        let mut all = Vec::new();
        for message in collective.gather(&message)? {
            let mut rest = &message[..];
            let mut received = Tensors::new();
            for layout in decode::<Vec<Layout>>(&mut rest)? {
                let tensor = layout.read(&mut rest)?;
                received.insert(layout.name, tensor);
            }
            all.push(received);
        }
        Ok(all)
    }

    /// Rank 0's tensors. They travel one at a time, since together they may be most of the memory.
    pub(crate) fn tensors_from_first(&self, tensors: Tensors) -> Result<Tensors> {
        let Some(collective) = &self.0 else { return Ok(tensors) };
        let layouts = self.from_first(|| Ok(layouts(&tensors)))?;
        if self.is_first() {
            for tensor in tensors.values() {
                collective.broadcast(&mut tensor.data().into_owned())?;
            }
            return Ok(tensors);
        }
        let mut received = Tensors::new();
        for layout in layouts {
            let mut bytes = Vec::new();
            collective.broadcast(&mut bytes)?;
            let tensor = layout.read(&mut &bytes[..])?;
            received.insert(layout.name, tensor);
        }
        Ok(received)
    }

    /// Runs `job`. If it fails, the others would wait for ever, so that ends them all.
    pub fn together<T>(&self, job: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(collective) = &self.0 else { return job() };
        match crate::error::catch(job) {
            // Everyone has agreed to stop, and waits here for the first to have saved.
            result @ (Ok(_) | Err(Error::Interrupted { .. })) => self.barrier().and(result),
            Err(error) => {
                console::error(&error);
                collective.abort(error.exit_code())
            }
        }
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec(value).map_err(Error::other)
}

/// Reads one [encoded](encode) value off the front of `bytes`.
fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    rmp_serde::from_read(bytes).map_err(Error::other)
}

fn layouts(tensors: &Tensors) -> Vec<Layout> {
    let layout = |(name, tensor): (&String, &Tensor)| Layout {
        name: name.clone(),
        dtype: tensor.dtype().as_str().into(),
        dims: tensor.dims().into(),
    };
    tensors.iter().map(layout).collect()
}

impl Layout {
    /// Reads its tensor off the front of `bytes`.
    fn read(&self, bytes: &mut &[u8]) -> Result<Tensor> {
        let dtype: DType = self.dtype.parse().map_err(Error::other)?;
        let len = self.dims.iter().product::<usize>() * dtype.size_in_bytes();
        let own =
            bytes.split_off(..len).ok_or_else(|| Error::other("a peer's tensor is cut short"))?;
        Ok(Tensor::from_raw_buffer(own, dtype, &self.dims, &Device::Cpu)?)
    }
}
