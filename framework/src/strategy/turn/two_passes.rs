//! Running a turn's micro batches twice, for a [global loss](crate::strategy::global_loss).

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::distributed::Instances;
use crate::nn::internal::context::BatchStatistic;
use crate::nn::{autograd, device};
use crate::step::Step;
use crate::strategy::global_loss::{Features, Pass, Share, Term};
use crate::strategy::seating::RunTasks;
use crate::strategy::{Outcome, Task, Updater};
use crate::tensors::{SavedBuffers, Tensors};
use crate::{Error, Result};

/// The name of the loss among the tensors that processes exchange.
const LOSS: &str = "loss";

/// One of this process's micro batches, between its passes.
struct MicroBatch {
    task: Task,
    /// `None` if it is left out.
    features: Option<Features>,
    has_own_loss: bool,
    /// The step of the loss, if this micro batch's replica has computed it.
    loss_step: Option<Step>,
    /// What the norms of that step have left for later.
    loss_statistics: Vec<BatchStatistic>,
}

/// What all processes know of a micro batch that has features.
#[derive(Serialize, Deserialize)]
struct Member {
    batch_idx: usize,
    weight: f64,
    features: usize,
}

/// The name under which a feature of a micro batch travels, and then its gradient.
fn name_of(batch_idx: usize, feature: usize) -> String {
    format!("{batch_idx}/{feature}")
}

/// If no step gives features, the first pass is an ordinary one, and the only one.
pub(super) fn run(updater: &Updater, tasks: Vec<Task>, run: RunTasks) -> Result<Vec<Outcome>> {
    let buffers = SavedBuffers::copy(&updater.store, 0..updater.rules.batching.replicas())?;
    let mut outcomes = run(&mut tasks.iter().map(|task| task.again(Pass::First)))?;
    let mut batches = Vec::new();
    for (task, outcome) in tasks.into_iter().zip(&mut outcomes) {
        batches.push(MicroBatch {
            task: task.again(Pass::Second(None)),
            features: outcome.features.take(),
            has_own_loss: outcome.loss.is_some(),
            loss_step: None,
            loss_statistics: Vec::new(),
        });
    }

    // Each team makes an update of its own, and so has a loss of its own.
    let teams = &updater.rules.teams;
    let instances = &teams[0].processes;
    let has_features = batches.iter().any(|batch| batch.features.is_some());
    let [has_features] = instances.any([has_features])?;
    if !has_features {
        return Ok(outcomes);
    }
    if batches.iter().any(|batch| batch.has_own_loss) {
        return Err(Error::Training(
            "some micro batches of an update gave features and others a loss; they must all do the same".into(),
        ));
    }
    drop(outcomes);
    buffers.restore()?;
    let mut groups = BTreeMap::from([(0, Vec::new())]);
    for batch in batches.iter_mut().filter(|batch| batch.features.is_some()) {
        let team = teams.partition_point(|team| team.replicas.end <= batch.task.replica());
        groups.entry(team).or_default().push(batch);
    }
    for group in groups.into_values() {
        // The loss may use parameters, which are to be those of the replica that computes it.
        let replica = group.first().map_or(0, |first| first.task.replica());
        updater.rules.seating.seated(replica, || share_out_gradient(group, instances))?;
    }

    let (tasks, loss_steps): (Vec<_>, Vec<_>) = batches
        .into_iter()
        .map(|batch| (batch.task, (batch.loss_step, batch.loss_statistics)))
        .unzip();
    let mut outcomes = run(&mut tasks.into_iter())?;
    for (outcome, (loss_step, statistics)) in outcomes.iter_mut().zip(loss_steps) {
        let Some(mut step) = loss_step else { continue };
        outcome.statistics.deferred.extend(statistics);
        outcome.outputs.append(&mut step.outputs);
        outcome.media.append(&mut step.media);
        outcome.logs.extend(step.into_logs());
    }
    Ok(outcomes)
}

/// Gives each of this process's micro batches in one loss what its second pass needs.
fn share_out_gradient(mut group: Vec<&mut MicroBatch>, instances: &Instances) -> Result<()> {
    let mut members = Vec::new();
    let mut features = Tensors::new();
    for batch in &group {
        let Some(Features { tensors, weight }) = &batch.features else { continue };
        let batch_idx = batch.task.place.batch_idx;
        members.push(Member { batch_idx, weight: *weight, features: tensors.len() });
        for (feature, tensor) in tensors.iter().enumerate() {
            features.insert(name_of(batch_idx, feature), tensor.clone());
        }
    }
    let mut members: Vec<_> = instances.gather(members)?.into_iter().flatten().collect();
    members.sort_by_key(|member| member.batch_idx);
    let features: Tensors = instances.gather_tensors(features)?.into_iter().flatten().collect();
    let total_weight: f64 = members.iter().map(|member| member.weight).sum();

    // Only the first micro batch's replica computes the loss, so its logs and parameters count once.
    let mut found = Derivatives::default();
    if let Some(first) = group.first_mut()
        && first.task.place.batch_idx == members[0].batch_idx
    {
        found = differentiate(first, &members, &features, total_weight)?;
    }
    let gradients = instances.gather_tensors(found.by_name)?;
    let gradients: Tensors = gradients.into_iter().flatten().collect();
    let Some(loss) = gradients.get(LOSS) else { return Ok(()) };

    for batch in group {
        let Some(Features { tensors, weight }) = batch.features.take() else { continue };
        let gradient_of = |feature| gradients.get(&name_of(batch.task.place.batch_idx, feature));
        let share = Share {
            loss: loss.clone(),
            scale: total_weight / weight,
            gradients: (0..tensors.len()).map(|feature| gradient_of(feature).cloned()).collect(),
            features: tensors,
            parameters: std::mem::take(&mut found.parameters),
        };
        batch.task.pass = Pass::Second(Some(Arc::new(share)));
    }
    Ok(())
}

/// Both are empty if the loss has skipped the update.
#[derive(Default)]
struct Derivatives {
    /// The loss, and the gradient of each micro batch's features.
    by_name: Tensors,
    parameters: Vec<Term>,
}

fn differentiate(
    first: &mut MicroBatch,
    members: &[Member],
    features: &Tensors,
    total_weight: f64,
) -> Result<Derivatives> {
    let device = features[&name_of(members[0].batch_idx, 0)].device();
    let mut joined = Vec::new();
    for feature in 0..count_features(members, features)? {
        let part_of = |member: &Member| &features[&name_of(member.batch_idx, feature)];
        let parts = members.iter().map(|member| device::moved(part_of(member), device));
        let all = Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?;
        joined.push(if all.dtype().is_float() { autograd::requires_grad(&all)? } else { all });
    }
    let taken = first.task.take_global_loss(&joined, total_weight)?;
    first.loss_step = Some(taken.step);
    first.loss_statistics = taken.statistics;
    let mut found = Derivatives::default();
    let Some(gradients) = taken.gradients else { return Ok(found) };

    found.by_name.insert(LOSS.into(), taken.loss.reshape(())?.to_dtype(DType::F32)?);
    for (feature, all) in joined.iter().enumerate() {
        let Some(gradient) = gradients.get(all) else { continue };
        let mut start = 0;
        for member in members {
            let name = name_of(member.batch_idx, feature);
            let rows = features[&name].dim(0)?;
            found.by_name.insert(name, gradient.narrow(0, start, rows)?);
            start += rows;
        }
    }
    for copy in first.task.store.parameters().iter().flat_map(|parameter| parameter.copies()) {
        if let Some(gradient) = gradients.get(&copy) {
            found.parameters.push(Term { gradient: gradient.clone(), tensor: copy.into_inner() });
        }
    }
    Ok(found)
}

/// How many features each micro batch has, if those can be joined.
fn count_features(members: &[Member], features: &Tensors) -> Result<usize> {
    let rows_of = |member: &Member| -> Vec<_> {
        let tensors = (0..member.features).map(|at| &features[&name_of(member.batch_idx, at)]);
        tensors.map(|tensor| (tensor.dtype(), &tensor.dims()[1..])).collect()
    };
    let expected = rows_of(&members[0]);
    match members.iter().map(rows_of).find(|rows| *rows != expected) {
        None => Ok(expected.len()),
        Some(other) => Err(Error::Training(format!(
            "the features of one micro batch have rows of {expected:?} and those of another {other:?}; pool or pad \
             them to one shape"
        ))),
    }
}
