//! The processes that run one job together.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use safetensors::View;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::checkpoint::Tensors;
use crate::{Error, Result, console, ensure_config};

/// How processes talk. All of them make the same calls in the same order, from one thread.
pub trait Collective: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// For each rank, a number that is the same for those on one machine.
    fn machines(&self) -> &[usize];

    /// Writes the elementwise sum of everyone's `values` to `sums`: the same bits everywhere.
    fn sum(&self, values: &[f32], sums: &mut [f32]) -> Result<()>;

    /// Everyone's bytes, by rank.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Replaces `bytes` with those of rank 0.
    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()>;

    /// Ends every process at once.
    fn abort(&self, exit_code: u8) -> !;
}

/// This process and its peers. By default it has none, and every exchange returns its own value.
#[derive(Clone, Default)]
pub struct Instances(Option<Arc<dyn Collective>>);

/// A tensor's bytes with what it takes to read them.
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
        self.gather(()).map(drop)
    }

    /// The ranks on this machine.
    fn neighbours(&self) -> Vec<usize> {
        let machines = self.0.as_ref().map_or(&[0][..], |collective| collective.machines());
        (0..machines.len()).filter(|&rank| machines[rank] == machines[self.rank()]).collect()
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

    pub(crate) fn any(&self, vote: bool) -> Result<bool> {
        Ok(self.gather(vote)?.contains(&true))
    }

    pub(crate) fn sum(&self, values: &[f32], sums: &mut [f32]) -> Result<()> {
        let Some(collective) = &self.0 else {
            sums.copy_from_slice(values);
            return Ok(());
        };
        collective.sum(values, sums)
    }

    /// Everyone's tensors, by rank and on the CPU.
    pub(crate) fn gather_tensors(&self, tensors: Tensors) -> Result<Vec<Tensors>> {
        let Some(collective) = &self.0 else { return Ok(vec![tensors]) };
        let layouts = self.gather(layouts(&tensors))?;
        let bytes: Vec<Cow<[u8]>> = tensors.values().map(View::data).collect();
        let read = |(layouts, bytes): (Vec<Layout>, Vec<u8>)| {
            let mut rest = &bytes[..];
            layouts.into_iter().map(|layout| layout.read(&mut rest)).collect()
        };
        layouts.into_iter().zip(collective.gather(&bytes.concat())?).map(read).collect()
    }

    /// Rank 0's tensors. They travel one at a time, since together they may be most of the memory.
    pub(crate) fn tensors_from_first(&self, tensors: Tensors) -> Result<Tensors> {
        let Some(collective) = &self.0 else { return Ok(tensors) };
        let mut received = Tensors::new();
        for layout in self.from_first(|| Ok(layouts(&tensors)))? {
            let mut bytes = tensors
                .get(&layout.name)
                .map(|tensor| tensor.data().into_owned())
                .unwrap_or_default();
            collective.broadcast(&mut bytes)?;
            if !self.is_first() {
                received.extend([layout.read(&mut &bytes[..])?]);
            }
        }
        Ok(if self.is_first() { tensors } else { received })
    }

    /// Runs `job`. If it fails, the others would wait for ever, so that ends them all.
    pub fn together<T>(&self, job: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(collective) = &self.0 else { return job() };
        match crate::error::catch(job) {
            // Everyone has agreed to stop, and waits here for the first to have saved.
            result @ (Ok(_) | Err(Error::Interrupted { .. })) => self.gather(()).and(result),
            Err(error) => {
                console::error(&error);
                collective.abort(error.exit_code())
            }
        }
    }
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
    fn read(self, bytes: &mut &[u8]) -> Result<(String, Tensor)> {
        let dtype: candle_core::DType = self.dtype.parse().map_err(Error::other)?;
        let len = self.dims.iter().product::<usize>() * dtype.size_in_bytes();
        let own =
            bytes.split_off(..len).ok_or_else(|| Error::other("a peer's tensor is cut short"))?;
        Ok((self.name, Tensor::from_raw_buffer(own, dtype, &self.dims, &Device::Cpu)?))
    }
}
