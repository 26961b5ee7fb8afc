//! A run's state into a checkpoint, and back.

use std::collections::BTreeMap;
use std::path::PathBuf;

use candle_core::Var;
use serde_json::Value;

use super::fit::Fit;
use super::session::Session;
use crate::callbacks::CallbackState;
use crate::checkpoint::{
    self, Checkpoint, Header, Tensors, TrainingState, WEIGHTS, put_group, take_group,
};
use crate::error::catch;
use crate::model::weights_of;
use crate::{Error, Result, console};

/// What all checkpoints of a run have in common.
pub(super) struct Saver {
    pub identity: Value,
    pub recipe: Value,
    pub config: Value,
    pub sequence: u64,
    /// Whether the checkpoint being resumed is this run's own, and not one that it branches from.
    pub is_same_run: bool,
    /// The newest whole checkpoint.
    pub newest: Option<PathBuf>,
}

impl Session {
    fn callback_keys(&self) -> Vec<String> {
        checkpoint::keys(self.callbacks.iter().map(|callback| callback.typetag_name()))
    }
}

impl Fit<'_> {
    /// Old files go only after the new ones are safely written, and only if they are this run's.
    pub fn save_requested(&mut self) -> Result<()> {
        let (instances, saves) = (
            self.session.replicas.instances.clone(),
            std::mem::take(&mut self.session.run.requests.saves),
        );
        if !instances.is_first() {
            // They hold shards and buffers of what the first one writes.
            return (0..instances.from_first(|| Ok(0usize))?)
                .try_for_each(|_| self.snapshot().map(drop));
        }
        instances.from_first(|| Ok(saves.len()))?;
        for (path, weights_only) in saves {
            let (mut header, mut tensors) = self.snapshot()?;
            if weights_only {
                header.training = None;
                tensors.retain(|name, _| name.starts_with(WEIGHTS));
            }
            self.session
                .profiler
                .time("checkpoint", || checkpoint::file::write(&path, &header, &tensors))?;
            if self.session.run.announces_saves {
                console::info(format_args!("Saved {path:?}"));
            }
            if !weights_only {
                self.saver.newest = Some(path);
            }
        }
        for path in std::mem::take(&mut self.session.run.obsolete_checkpoints) {
            if self.session.run.owns_checkpoint(&path) {
                std::fs::remove_file(&path)
                    .map_err(Error::io("remove", &path))
                    .unwrap_or_else(console::warn);
            }
        }
        Ok(())
    }

    fn snapshot(&mut self) -> Result<(Header, Tensors)> {
        let (loggers, session) = (self.session.run.logs.flush()?, &self.session);
        let (run, mut tensors) = (&session.run, Tensors::new());
        let (mut weights, mut callbacks) = (weights_of(&run.store), BTreeMap::new());
        for (key, callback) in session.callback_keys().into_iter().zip(&session.callbacks) {
            let mut state = CallbackState {
                value: Value::Null,
                tensors: Tensors::new(),
                weights: &mut weights,
            };
            catch(|| callback.on_save_checkpoint(&mut state))?;
            put_group(&mut tensors, &format!("callbacks/{key}"), state.tensors);
            callbacks.insert(key, state.value);
        }
        put_group(&mut tensors, WEIGHTS, weights);
        let (instances, mut own) = (&session.replicas.instances, Tensors::new());
        let first = instances.rank() * session.batching.replicas;
        for replica in usize::from(instances.is_first())..session.batching.replicas {
            let buffers = run
                .store
                .buffers(replica)
                .into_iter()
                .map(|(name, buffer)| (name, buffer.detach()));
            put_group(&mut own, &format!("buffers/{}", first + replica), buffers);
        }
        tensors.extend(instances.gather_tensors(own)?.into_iter().flatten());
        let mut optimizers = Vec::new();
        for (index, updater) in run.updaters.iter().enumerate() {
            let (state, moments) = updater.save()?;
            put_group(&mut tensors, &format!("optimizers/{index}"), moments);
            optimizers.push(state);
        }
        let frozen = run
            .parameters
            .iter()
            .filter(|parameter| !parameter.is_trainable())
            .map(|parameter| parameter.name().into());
        self.saver.sequence += 1;
        let header = Header {
            run: run.folder.as_ref().map(|folder| folder.run.clone()).unwrap_or_default(),
            sequence: self.saver.sequence,
            identity: self.saver.identity.clone(),
            recipe: self.saver.recipe.clone(),
            config: self.saver.config.clone(),
            progress: super::Progress {
                elapsed_seconds: run.elapsed().as_secs_f64(),
                ..run.progress.clone()
            },
            metrics: run.metrics().clone(),
            best: run.best.as_ref().and_then(|(path, _)| path.to_str()).map(String::from),
            training: Some(TrainingState {
                epoch_metrics: self.learner.epoch_metrics.clone(),
                optimizers,
                frozen: frozen.collect(),
                callbacks,
                loggers,
            }),
        };
        Ok((header, tensors))
    }

    /// Restores all but the progress, which the session was started with.
    pub fn restore(&mut self, Checkpoint { path, header, tensors }: Checkpoint) -> Result<()> {
        self.restore_state(header, tensors).map_err(|error| Error::checkpoint(&path, error))?;
        let run = &self.session.run;
        console::info(format_args!("Resuming from {path:?} at step {}", run.global_step()));
        self.saver.newest = Some(path);
        Ok(())
    }

    fn restore_state(&mut self, header: Header, mut tensors: Tensors) -> Result<()> {
        let mut training = header.training.ok_or_else(|| Error::other("it holds only weights"))?;
        let mut weights = take_group(&mut tensors, WEIGHTS);
        // In the reverse order of saving, since each may have replaced the weights.
        for (key, callback) in
            self.session.callback_keys().into_iter().zip(&mut self.session.callbacks).rev()
        {
            if let Some(value) = training.callbacks.remove(&key) {
                let own = take_group(&mut tensors, &format!("callbacks/{key}"));
                catch(|| {
                    callback.on_load_checkpoint(&mut CallbackState {
                        value,
                        tensors: own,
                        weights: &mut weights,
                    })
                })?;
            }
        }
        let (run, replicas) = (&mut self.session.run, self.session.batching.replicas);
        set_all(run.store.named_tensors(), &weights)?;
        let (first, all) = (run.instances.rank() * replicas, run.instances.count() * replicas);
        let mut buffers: Vec<_> = (0..=all)
            .map(|replica| take_group(&mut tensors, &format!("buffers/{replica}")))
            .collect();
        let is_same_count = buffers.pop().is_some_and(|beyond| beyond.is_empty())
            && buffers[1..].iter().all(|own| !own.is_empty());
        for (replica, own) in buffers[first..][..replicas].iter().enumerate() {
            set_all(
                run.store.buffers(replica),
                if is_same_count && !own.is_empty() { own } else { &weights },
            )?;
        }
        for (index, (updater, state)) in
            run.updaters.iter_mut().zip(&training.optimizers).enumerate()
        {
            updater.load(state, take_group(&mut tensors, &format!("optimizers/{index}")))?;
        }
        if self.saver.is_same_run {
            run.parameters.iter().for_each(|parameter| {
                parameter
                    .set_trainable(!training.frozen.iter().any(|name| name == parameter.name()))
            });
        }
        (run.logs.metrics, self.learner.epoch_metrics) = (header.metrics, training.epoch_metrics);
        run.schedule_rates()
    }
}

pub(super) fn set_all(targets: Vec<(String, Var)>, saved: &Tensors) -> Result<()> {
    for (name, target) in targets {
        match saved.get(&name) {
            Some(values) if values.dims() == target.dims() => {
                target.set(&values.to_dtype(target.dtype())?.to_device(target.device())?)?
            }
            other => {
                return Err(Error::other(format!(
                    "{name} was {:?} and is now {:?}",
                    other.map(|values| values.dims()),
                    target.dims()
                )));
            }
        }
    }
    Ok(())
}

/// The highest sequence number among the run's checkpoints in `folders`.
pub(super) fn last_sequence(folders: &[PathBuf], run_id: &str) -> u64 {
    let headers = checkpoint::search::paths(folders)
        .into_iter()
        .filter_map(|path| checkpoint::file::read_header(&path).ok()?);
    headers
        .filter(|header| header.run.id == run_id)
        .map(|header| header.sequence)
        .max()
        .unwrap_or(0)
}
