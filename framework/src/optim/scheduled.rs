//! An optimizer's settings as they are now: its groups resolved, and its schedules applied.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Constant, Optimizer, OptimizerConfig, ParamGroup, Schedule, Sparsity, Timeline, UpdateStep,
    check_non_negative, check_patterns, has_kernel, matches_name,
};
use crate::nn::Parameter;
use crate::progress::Blend;
use crate::{Error, Result, console, ensure_config, json};

/// Says which rule, learning rate and weight decay each parameter's next update uses. What the rule
/// remembers from update to update is in an [`OptimizerState`](super::state::OptimizerState).
pub(crate) struct ScheduledOptimizer {
    /// The configured optimizer, then those of groups.
    rules: Vec<Box<dyn Optimizer>>,
    /// By parameter; `None` for those of other optimizers.
    members: Vec<Option<Member>>,
    /// The base rate of the ungrouped parameters, then of each group with its own.
    labelled_rates: Vec<LabelledRate>,
    lr_schedule: Box<dyn Schedule>,
    decay_schedule: Box<dyn Schedule>,
    lr_factor: f64,
    decay_factor: f64,
    /// What the size of the global batch multiplies all rates by.
    batch_factor: f64,
    blend: Option<Blend>,
    /// Replaces the base rate of the ungrouped parameters.
    lr_override: Option<f64>,
}

/// A parameter's settings before any schedule.
#[derive(Clone, Copy)]
struct Member {
    /// Its index in `rules`.
    rule: usize,
    lr: f64,
    weight_decay: f64,
}

struct LabelledRate {
    label: String,
    lr: f64,
}

/// What a checkpoint holds of a schedule.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SavedSchedule {
    kind: String,
    state: Value,
}

impl ScheduledOptimizer {
    /// Also freezes what the groups say to freeze.
    pub fn new(
        config: &OptimizerConfig,
        parameters: &[Parameter],
        global_batch_size: usize,
    ) -> Result<Self> {
        check_patterns(&config.parameters, parameters)?;
        let ungrouped = Member::under(0, &*config.optimizer);
        let is_own = |parameter: &Parameter| {
            config.parameters.is_empty() || matches_name(&config.parameters, parameter.name())
        };
        let batch_factor = match config.lr_batch_size {
            Some(meant_for) => global_batch_size as f64 / meant_for.get() as f64,
            None => 1.,
        };
        let mut optimizer = Self {
            rules: vec![config.optimizer.clone()],
            members: parameters.iter().map(|one| is_own(one).then_some(ungrouped)).collect(),
            labelled_rates: vec![LabelledRate { label: String::new(), lr: ungrouped.lr }],
            lr_schedule: config.scheduler.clone(),
            decay_schedule: config.weight_decay_scheduler.clone(),
            lr_factor: 1.,
            decay_factor: 1.,
            batch_factor,
            blend: None,
            lr_override: None,
        };
        for (index, group) in config.param_groups.iter().enumerate() {
            check_patterns(&group.names, parameters)?;
            optimizer.apply_group(group, format!("/pg{}", index + 1), parameters);
        }
        for rule in &optimizer.rules {
            rule.validate()?;
            rule.validate_for(parameters)?;
        }
        for member in optimizer.members.iter().flatten() {
            check_non_negative("optimizer.lr", member.lr)?;
            check_non_negative("optimizer.weight_decay", member.weight_decay)?;
        }
        let has_decay = optimizer.members.iter().flatten().any(|member| member.weight_decay > 0.);
        let constant: Box<dyn Schedule> = Box::new(Constant::new());
        if !has_decay && json::to_value(&optimizer.decay_schedule)? != json::to_value(&constant)? {
            console::warn_on_first_rank(
                "weight_decay_scheduler has no effect without an optimizer.weight_decay",
            );
        }
        Ok(optimizer)
    }

    fn apply_group(&mut self, group: &ParamGroup, label: String, parameters: &[Parameter]) {
        self.rules.extend(group.optimizer.clone());
        let mut first_lr = None;
        for (parameter, member) in parameters.iter().zip(&mut self.members) {
            let Some(member) = member.as_mut().filter(|_| group.contains(parameter)) else {
                continue;
            };
            if let Some(rule) = &group.optimizer {
                *member = Member::under(self.rules.len() - 1, &**rule);
            }
            member.lr = group.lr.unwrap_or(member.lr) * group.lr_scale;
            member.weight_decay = group.weight_decay.unwrap_or(member.weight_decay);
            if let Some(frozen) = group.frozen {
                parameter.set_trainable(!frozen);
            }
            if let Some(train_bn) = group.train_bn {
                parameter.set_train_bn(train_bn);
            }
            first_lr.get_or_insert(member.lr);
        }
        let has_own_rate = group.lr.is_some() || group.lr_scale != 1. || group.optimizer.is_some();
        if has_own_rate && let Some(lr) = first_lr {
            self.labelled_rates.push(LabelledRate { label, lr });
        }
    }

    /// Its type, such as `adam`.
    pub fn name(&self) -> &'static str {
        self.rules[0].typetag_name()
    }

    /// Whether the parameter at this position is one of its own.
    pub fn owns(&self, position: usize) -> bool {
        self.members[position].is_some()
    }

    pub fn rules(&self) -> &[Box<dyn Optimizer>] {
        &self.rules
    }

    /// A parameter's rule, if it owns that parameter.
    pub fn rule_of(&self, position: usize) -> Option<&dyn Optimizer> {
        Some(&*self.rules[self.members[position]?.rule])
    }

    /// The values for a parameter's update with the number `count`, if it owns that parameter.
    pub fn step(&self, position: usize, count: u64) -> Option<UpdateStep> {
        let member = self.members[position]?;
        Some(UpdateStep {
            lr: self.scheduled(member.lr),
            weight_decay: member.weight_decay * self.decay_factor,
            count,
        })
    }

    /// Whether the coming update takes only those rows of the parameter at `position` that were looked up.
    pub fn takes_rows(&self, position: usize, parameter: &Parameter) -> bool {
        let Some((rule, step)) = self.rule_of(position).zip(self.step(position, 1)) else {
            return false;
        };
        parameter.is_table()
            && !rule.needs_whole(parameter)
            && match rule.sparsity(&step) {
                Sparsity::Dense => false,
                // The host sums the rows, and must wait for a GPU to do so. A kernel on the whole table needs no wait.
                Sparsity::Exact => !(parameter.variable().device().is_cuda() && has_kernel(rule)),
                Sparsity::Lazy => true,
            }
    }

    /// The current rate of the ungrouped parameters, then of each group with its own, with labels.
    pub fn learning_rates(&self) -> impl Iterator<Item = (&str, f64)> {
        self.labelled_rates.iter().map(|rate| (rate.label.as_str(), self.scheduled(rate.lr)))
    }

    fn scheduled(&self, base_lr: f64) -> f64 {
        let ungrouped_lr = self.labelled_rates[0].lr;
        let unscheduled = match self.lr_override {
            Some(lr) if ungrouped_lr > 0. => lr * (base_lr / ungrouped_lr),
            Some(lr) => lr,
            None => base_lr * self.batch_factor,
        };
        let lr = unscheduled * self.lr_factor;
        match self.blend {
            Some(Blend { target, share }) => lr * (1. - share) + target * share,
            None => lr,
        }
    }

    pub fn override_lr(&mut self, lr: Option<f64>) {
        self.lr_override = lr;
    }

    /// Sets the rates of the coming update.
    pub fn schedule(&mut self, now: &Timeline, blend: Option<Blend>) -> Result<()> {
        self.blend = blend;
        self.lr_factor = checked_factor(&*self.lr_schedule, now)?;
        self.decay_factor = checked_factor(&*self.decay_schedule, now)?;
        let Some(scheduled) = self.lr_schedule.momentum(now)? else { return Ok(()) };
        for rule in &mut self.rules {
            let name = rule.typetag_name();
            let Some(momentum) = rule.momentum_mut() else {
                return Err(Error::Config(format!(
                    "the scheduler sets a momentum, which {name} does not have"
                )));
            };
            *momentum = scheduled;
        }
        Ok(())
    }

    /// The names of all that its rules keep for a weight.
    pub fn state_names(&self) -> impl Iterator<Item = &'static str> {
        self.rules.iter().flat_map(|rule| rule.state_names())
    }

    /// Those of the learning rate and of the weight decay.
    pub fn schedules(&self) -> [&dyn Schedule; 2] {
        [&*self.lr_schedule, &*self.decay_schedule]
    }

    pub fn schedules_mut(&mut self) -> [&mut Box<dyn Schedule>; 2] {
        [&mut self.lr_schedule, &mut self.decay_schedule]
    }

    pub fn save_schedules(&self) -> Result<Vec<SavedSchedule>> {
        let mut saved = Vec::new();
        for schedule in self.schedules() {
            let kind = schedule.typetag_name().to_owned();
            saved.push(SavedSchedule { kind, state: schedule.state()? });
        }
        Ok(saved)
    }

    /// A schedule of another type than the saved one starts afresh.
    pub fn load_schedules(&mut self, saved: &[SavedSchedule]) -> Result<()> {
        for (schedule, saved) in self.schedules_mut().into_iter().zip(saved) {
            if schedule.typetag_name() == saved.kind {
                schedule.load_state(&saved.state)?;
            }
        }
        Ok(())
    }
}

impl Member {
    fn under(index: usize, rule: &dyn Optimizer) -> Self {
        Self { rule: index, lr: rule.base_lr(), weight_decay: rule.base_weight_decay() }
    }
}

fn checked_factor(schedule: &dyn Schedule, now: &Timeline) -> Result<f64> {
    let factor = schedule.factor(now)?;
    ensure_config!(
        factor.is_finite() && factor >= 0.,
        "the scheduler gives {factor} at step {}",
        now.step
    );
    Ok(factor)
}
