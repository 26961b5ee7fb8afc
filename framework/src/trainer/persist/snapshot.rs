//! A run's state as the content of a checkpoint, and back.

use std::collections::BTreeMap;

use candle_core::Var;
use serde_json::Value;

use super::resume::Continuity;
use crate::callbacks::{CallbackState, is_average, is_checkpoint};
use crate::checkpoint::{Header, SavedOptimizer, TrainingState, WEIGHTS};
use crate::error::catch;
use crate::metrics::Metrics;
use crate::nn::internal::{BufferKind, Replicated};
use crate::optim::state::{Counts, SavedState};
use crate::strategy::Team;
use crate::tensors::{
    DeferredTensors, Tensors, cut_into_pieces, kept_weights, put_group, read_all, read_kept,
    set_all, take_group, values_of,
};
use crate::trainer::session::{Learner, Session};
use crate::{Error, Result};

/// The group of tensors that holds the executor's state.
const STRATEGY: &str = "strategy";
/// The group that holds the rollouts that further updates train on.
const ROLLOUTS: &str = "rollouts";
/// The group that holds the statistics of the epoch so far.
const STATISTICS: &str = "statistics";

/// The group that holds the module's own state, by rank.
pub(super) const MODULE: &str = "module";

/// The first rank has all of it but the pieces of sharded tensors, of which each process has its own.
pub(super) struct Snapshot {
    pub training: TrainingState,
    pub tensors: Tensors,
}

/// The number, over all processes, of this one's first replica.
fn first_replica(session: &Session) -> usize {
    session.run.instances().rank() * session.layout().batching.replicas()
}

/// The number of the replica under which a team's optimizer state is saved: its first in the job.
fn first_replica_of(team: &Team, session: &Session) -> usize {
    if spans_job(team, session) {
        team.replicas.start
    } else {
        first_replica(session) + team.replicas.start
    }
}

fn spans_job(team: &Team, session: &Session) -> bool {
    team.processes.count() == session.run.instances().count()
}

fn buffers_group(replica: usize) -> String {
    format!("buffers/{replica}")
}

fn module_group(rank: usize) -> String {
    format!("{MODULE}/{rank}")
}

fn optimizer_group(replica: usize, optimizer_idx: usize) -> String {
    match replica {
        0 => format!("optimizers/{optimizer_idx}"),
        _ => format!("replicas/{replica}/optimizers/{optimizer_idx}"),
    }
}

pub(super) fn take(session: &mut Session, learner: &mut Learner) -> Result<Snapshot> {
    let loggers = session.run.logs.flush()?;
    let mut tensors = Tensors::new();
    let callbacks = save_weights_and_callbacks(session, &mut tensors)?;

    // What only this process has goes to the first.
    let mut own = Tensors::new();
    save_buffers(session, &mut own);
    save_module(session, &mut own)?;
    put_group(&mut own, ROLLOUTS, session.replicas.rollouts.save());
    put_group(&mut own, STRATEGY, learner.executor().save_state()?);
    let mut counts = save_optimizers(session, learner, &mut tensors, &mut own)?;
    let run = &session.run;
    tensors.extend(run.instances().gather_tensors(own)?.into_iter().flatten());

    let mut optimizers = Vec::new();
    let first_counts = counts.remove(&0).unwrap_or_default();
    for (optimizer, counts) in run.rates.optimizers().iter().zip(first_counts) {
        optimizers.push(SavedOptimizer { counts, schedules: optimizer.save_schedules()? });
    }
    let frozen = run.parameters().iter().filter(|parameter| !parameter.is_trainable());
    let mut statistics = Tensors::new();
    let epoch_metrics = run.logs.epoch_tally().save(&mut statistics)?;
    put_group(&mut tensors, STATISTICS, statistics);
    let training = TrainingState {
        epoch_metrics,
        optimizers,
        replica_counts: counts,
        frozen: frozen.map(|parameter| parameter.name().to_owned()).collect(),
        callbacks,
        loggers,
    };
    Ok(Snapshot { training, tensors })
}

/// Each callback may replace the weights that are saved.
fn save_weights_and_callbacks(
    session: &mut Session,
    tensors: &mut Tensors,
) -> Result<BTreeMap<String, Value>> {
    let mut weights = values_of(kept_weights(session.run.store()));
    let mut values = BTreeMap::new();
    for (name, callback) in session.callbacks.named_mut() {
        let mut state =
            CallbackState { value: Value::Null, tensors: Tensors::new(), weights: &mut weights };
        catch(|| callback.on_save_checkpoint(&mut state))?;
        put_group(tensors, &format!("callbacks/{name}"), state.tensors);
        values.insert(name, state.value);
        cut_into_pieces(session.run.store(), &mut weights)?;
    }
    put_group(tensors, WEIGHTS, weights);
    Ok(values)
}

/// The buffers in which a replica of this process may differ from the job's first, whose are among the weights.
fn own_buffers(session: &Session, local: usize) -> Vec<(String, Var)> {
    let store = session.run.store();
    // Processes share their buffers only within a team.
    if !spans_job(&session.layout().teams[0], session) && local == 0 {
        store.buffers(local)
    } else {
        Replicated(store).buffers_of_kind(local, BufferKind::PerReplica)
    }
}

fn save_buffers(session: &Session, own: &mut Tensors) {
    for local in 0..session.layout().batching.replicas() {
        let replica = first_replica(session) + local;
        if replica > 0 {
            put_group(own, &buffers_group(replica), values_of(own_buffers(session, local)));
        }
    }
}

fn save_module(session: &Session, own: &mut Tensors) -> Result<()> {
    let mut state = Tensors::new();
    catch(|| session.replicas.model().save_state(&mut state))?;
    put_group(own, &module_group(session.run.instances().rank()), state);
    Ok(())
}

/// Returns the counts by replica and then by optimizer. The state of a team that all processes are in goes
/// into `shared`, and any other into `own`.
fn save_optimizers(
    session: &Session,
    learner: &mut Learner,
    shared: &mut Tensors,
    own: &mut Tensors,
) -> Result<BTreeMap<usize, Vec<Counts>>> {
    let must_be_whole = session.run.store().sharder().is_none();
    let teams = &session.layout().teams;
    let mut counts = BTreeMap::<usize, Vec<Counts>>::new();
    for (team, states) in teams.iter().zip(learner.optimizer_states()) {
        let replica = first_replica_of(team, session);
        let tensors = if spans_job(team, session) { &mut *shared } else { &mut *own };
        for (optimizer_idx, state) in states.iter().enumerate() {
            let saved = state.save(must_be_whole)?;
            put_group(tensors, &optimizer_group(replica, optimizer_idx), saved.tensors);
            counts.entry(replica).or_default().push(saved.counts);
        }
    }
    if !spans_job(&teams[0], session) {
        counts = session.run.instances().gather(counts)?.into_iter().flatten().collect();
    }
    Ok(counts)
}

pub(super) fn restore(
    session: &mut Session,
    learner: &mut Learner,
    header: Header,
    mut tensors: DeferredTensors,
    continuity: &Continuity,
) -> Result<()> {
    let mut training = header.training.ok_or_else(|| Error::other("it holds only weights"))?;
    let weights = load_callbacks(session, &mut training, &mut tensors, continuity)?;
    set_all(kept_weights(session.run.store()), &weights)?;
    load_buffers(session, &weights, &mut tensors)?;
    drop(weights);
    load_module(session, &mut tensors)?;
    session.replicas.rollouts.load(read_group(&mut tensors, ROLLOUTS)?);
    if continuity.is_same_strategy {
        learner.executor().load_state(read_group(&mut tensors, STRATEGY)?)?;
    } else {
        training.replica_counts.clear();
    }
    load_optimizers(session, learner, &training, &mut tensors)?;

    let run = &mut session.run;
    if continuity.is_same_recipe {
        for parameter in run.parameters() {
            parameter.set_trainable(!training.frozen.iter().any(|name| name == parameter.name()));
        }
    }
    training.epoch_metrics.restore_statistics(read_group(&mut tensors, STATISTICS)?)?;
    if continuity.is_same_validation {
        run.logs.restore(header.metrics, training.epoch_metrics);
    } else {
        run.logs.restore(Metrics::default(), training.epoch_metrics);
        run.rates.forget_scores();
    }
    run.schedule_rates()
}

fn read_group(tensors: &mut DeferredTensors, group: &str) -> Result<Tensors> {
    read_all(&take_group(tensors, group))
}

/// Returns what this process keeps of the weights to train on. Each callback may replace them, so they go in the reverse order.
fn load_callbacks(
    session: &mut Session,
    training: &mut TrainingState,
    tensors: &mut DeferredTensors,
    continuity: &Continuity,
) -> Result<Tensors> {
    let store = session.run.store();
    let mut weights = read_kept(store, &take_group(tensors, WEIGHTS))?;
    for (name, callback) in session.callbacks.named_mut().into_iter().rev() {
        // Other settings deserve new patience, while the best file so far stays the best of the same data.
        let keeps_scores = continuity.is_same_validation
            && (continuity.is_same_recipe || is_checkpoint(&**callback));
        if callback.is_monitor() && !keeps_scores {
            continue;
        }
        let Some(value) = training.callbacks.remove(&name) else { continue };
        // It gets pieces where it has saved those, and an average gets them from a checkpoint of any layout.
        let (like_weights, whole) = take_group(tensors, &format!("callbacks/{name}"))
            .into_iter()
            .partition(|(_, saved)| saved.is_joined || is_average(&**callback));
        let mut tensors = read_kept(store, &like_weights)?;
        tensors.extend(read_all(&whole)?);
        let mut state = CallbackState { value, tensors, weights: &mut weights };
        catch(|| callback.on_load_checkpoint(&mut state))?;
        cut_into_pieces(store, &mut weights)?;
    }
    Ok(weights)
}

/// All get the first replica's buffers, which are among the `weights`. Then they get their own, unless the number
/// of replicas has changed.
fn load_buffers(session: &Session, weights: &Tensors, tensors: &mut DeferredTensors) -> Result<()> {
    let batching = session.layout().batching;
    let store = session.run.store();
    let mut saved: Vec<_> = (0..=batching.all_replicas())
        .map(|replica| take_group(tensors, &buffers_group(replica)))
        .collect();
    let were_more = saved.pop().is_some_and(|group| !group.is_empty());
    let has_buffer_each = !Replicated(store).buffers_of_kind(0, BufferKind::PerReplica).is_empty();
    let were_fewer = has_buffer_each && saved.last().is_some_and(DeferredTensors::is_empty);
    for local in 0..batching.replicas() {
        set_all(store.buffers(local), weights)?;
        let saved = &read_all(&saved[first_replica(session) + local])?;
        let mut own = own_buffers(session, local);
        own.retain(|(name, _)| !were_more && !were_fewer && saved.contains_key(name));
        set_all(own, saved)?;
    }
    Ok(())
}

fn load_module(session: &Session, tensors: &mut DeferredTensors) -> Result<()> {
    let mut state = read_group(tensors, &module_group(session.run.instances().rank()))?;
    if state.is_empty() {
        state = read_group(tensors, &module_group(0))?;
    }
    if state.is_empty() {
        return Ok(());
    }
    catch(|| {
        session.replicas.modules().iter().try_for_each(|module| module.load_state(state.clone()))
    })
}

/// A team for which no state of its own was saved gets the first one's.
fn load_optimizers(
    session: &mut Session,
    learner: &mut Learner,
    training: &TrainingState,
    tensors: &mut DeferredTensors,
) -> Result<()> {
    let optimizers = session.run.rates.optimizers().len();
    for (optimizer_idx, first) in training.optimizers.iter().enumerate().take(optimizers) {
        session.run.rates.load_schedules(optimizer_idx, &first.schedules)?;
        let first = SavedState {
            counts: first.counts.clone(),
            tensors: take_group(tensors, &optimizer_group(0, optimizer_idx)),
        };
        for (team, states) in session.layout().teams.iter().zip(learner.optimizer_states()) {
            let replica = first_replica_of(team, session);
            let counts =
                training.replica_counts.get(&replica).and_then(|all| all.get(optimizer_idx));
            let saved = match counts {
                Some(counts) => SavedState {
                    counts: counts.clone(),
                    tensors: take_group(tensors, &optimizer_group(replica, optimizer_idx)),
                },
                None => first.clone(),
            };
            states[optimizer_idx].load(saved)?;
        }
    }
    Ok(())
}
