//! Local SGD, and with an outer momentum DiLoCo (Douillard et al., 2023).

use std::time::Duration;

use candle_lightning::candle::{Device, Tensor, Var};
use candle_lightning::checkpoint::Tensors;
use candle_lightning::nn::{Gradients, Parameter};
use candle_lightning::strategy::{
    Batching, Call, Executor, Instances, Options, Outcome, Registration, Setup, Strategy, Task,
};
use candle_lightning::{Result, check_count, ensure_config, register_strategy, settings};
use serde_json::{Value, json};

use crate::DataParallel;

settings! {
    /// Replicas that train alone for a round of updates, and then merge their changes. That suits a
    /// slow network, but the weights depend on the replicas. Its type is `local_sgd`.
    #[must_use]
    pub struct LocalSgd {
        /// Those of this process; by default `trainer.devices`, or 1.
        replicas: Option<usize> => usize = None,
        /// The micro batches that each replica takes in an update.
        gradient_accumulation: usize = 1,
        /// The updates in a call. It does not change the results.
        device_iterations: usize = 1,
        /// The updates in a round; 8 by default.
        sync_every: usize = 8,
        /// The rate at which the replicas' mean change is applied; by default 1, which averages them.
        outer_lr: f64 = 1.,
        /// The Nesterov momentum of that change; 0 by default.
        outer_momentum: f64 = 0.,
    }
}

impl LocalSgd {
    /// One replica, and plain averaging after every 8 updates.
    pub fn new() -> Self {
        Self::default()
    }
}

register_strategy!(Registration::new("local_sgd").spanning_processes());

#[typetag::serde(name = "local_sgd")]
impl Strategy for LocalSgd {
    fn batching(&self) -> Result<Batching> {
        let Self { outer_lr, outer_momentum, .. } = *self;
        check_count("strategy.sync_every", self.sync_every, 1_000_000_000)?;
        ensure_config!(
            outer_lr.is_finite() && outer_lr > 0.,
            "strategy.outer_lr must be above 0, got {outer_lr}"
        );
        ensure_config!(
            (0.0..1.0).contains(&outer_momentum),
            "strategy.outer_momentum must be at least 0 and below 1, got {outer_momentum}"
        );
        Batching::new(self.gradient_accumulation, self.replicas.unwrap_or(1))?
            .with_calls(self.device_iterations, false)
    }

    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        crate::settle_replicas(&mut self.replicas, devices)
    }

    fn connect(&self, timeout: Duration) -> Result<Instances> {
        crate::connect(timeout)
    }

    fn options(&self) -> Options {
        let mut options = Options::default();
        options.independent_replicas = true;
        options
    }

    fn algorithm(&self) -> Value {
        json!({
            "type": "local_sgd",
            "gradient_accumulation": self.gradient_accumulation,
            "sync_every": self.sync_every,
            "outer_lr": self.outer_lr,
            "outer_momentum": self.outer_momentum,
        })
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        let replicas = self.replicas.unwrap_or(1);
        Ok(Box::new(Rounds {
            settings: self.clone(),
            threads: DataParallel::new().replicas(replicas).start(setup)?,
            parameters: setup.parameters.to_vec(),
            processes: setup.processes.clone(),
            first_replica: setup.processes.rank() * replicas,
            origin: Tensors::new(),
            shares: vec![0.; replicas],
            velocity: Tensors::new(),
            previews: Vec::new(),
        }))
    }
}

/// The model holds the merged weights, and each replica trains a copy. Tensors go by parameter name.
struct Rounds {
    settings: LocalSgd,
    threads: Box<dyn Executor>,
    parameters: Vec<Parameter>,
    processes: Instances,
    /// The number, over all processes, of this one's first replica.
    first_replica: usize,
    /// Where the parameters that this round has trained began it. It is empty between rounds.
    origin: Tensors,
    /// By replica, the weight of the micro batches that it has had in this round.
    shares: Vec<f32>,
    velocity: Tensors,
    /// What publishing has done to the model in mid-round.
    previews: Vec<Preview>,
}

struct Preview {
    parameter: Parameter,
    before: Tensor,
    published: Tensor,
}

/// What closing the round does to one parameter.
struct OuterStep {
    parameter: Parameter,
    merged: Tensor,
    velocity: Tensor,
}

/// No parameter has this name.
const TOTAL_SHARE: &str = "";

fn replica_copies(parameter: &Parameter) -> Vec<Var> {
    parameter.copies()[1..].to_vec()
}

fn assign(variable: &Var, values: &Tensor) -> Result<()> {
    Ok(variable.set(&values.detach().to_device(variable.device())?)?)
}

impl Rounds {
    fn copy_model_to_replicas(&self) -> Result<()> {
        for parameter in &self.parameters {
            for copy in replica_copies(parameter) {
                assign(&copy, parameter.tensor())?;
            }
        }
        Ok(())
    }

    /// Opens a round unless one is open. A parameter may be unfrozen at any update, and joins then.
    fn join_round(&mut self, trained: &[usize]) -> Result<()> {
        if self.origin.is_empty() {
            self.copy_model_to_replicas()?;
        }
        for parameter in trained.iter().map(|&position| &self.parameters[position]) {
            if !self.origin.contains_key(parameter.name()) {
                let origin = replica_copies(parameter)[0].detach().copy()?;
                self.origin.insert(parameter.name().into(), origin);
            }
        }
        Ok(())
    }

    /// The one exchange of a round. It changes nothing, so that an evaluation can look ahead.
    fn outer_steps(&self) -> Result<Vec<OuterStep>> {
        let mut sums = Tensors::new();
        for parameter in &self.parameters {
            let Some(origin) = self.origin.get(parameter.name()) else { continue };
            let mut sum = origin.zeros_like()?;
            for (copy, &share) in replica_copies(parameter).iter().zip(&self.shares) {
                let change = (copy.detach().to_device(origin.device())? - origin)?;
                sum = (sum + change * f64::from(share))?;
            }
            sums.insert(parameter.name().into(), sum);
        }
        let own_share: f32 = self.shares.iter().sum();
        sums.insert(TOTAL_SHARE.into(), Tensor::new(own_share, &Device::Cpu)?);
        let sums = self.processes.sum_tensors(sums)?;
        let total_share = f64::from(sums[TOTAL_SHARE].to_scalar::<f32>()?);

        let LocalSgd { outer_lr, outer_momentum, .. } = self.settings;
        let mut steps = Vec::new();
        for parameter in self.parameters.iter().filter(|_| total_share > 0.) {
            let Some(sum) = sums.get(parameter.name()) else { continue };
            let change = (sum / total_share)?;
            let velocity = match self.velocity.get(parameter.name()) {
                Some(earlier) => (&change + earlier * outer_momentum)?,
                None => change.clone(),
            };
            let step = ((change + &velocity * outer_momentum)? * outer_lr)?;
            let merged = (parameter.tensor().detach() + step)?;
            steps.push(OuterStep { parameter: parameter.clone(), merged, velocity });
        }
        Ok(steps)
    }

    fn close_round(&mut self) -> Result<()> {
        for OuterStep { parameter, merged, velocity } in self.outer_steps()? {
            parameter.tensor().set(&merged)?;
            if self.settings.outer_momentum > 0. {
                self.velocity.insert(parameter.name().into(), velocity);
            }
        }
        self.origin.clear();
        self.shares.fill(0.);
        Ok(())
    }
}

impl Executor for Rounds {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.threads.run(tasks)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        self.threads.gradients()
    }

    fn train(&mut self, call: &mut Call) -> Result<()> {
        while let Some(mut turn) = call.next_turn()? {
            self.join_round(turn.trained_parameters())?;
            turn.accumulate(self)?;
            if turn.reduce_per_replica(self)? {
                turn.clip(self)?;
                turn.apply(self)?;
                for (replica, share) in self.shares.iter_mut().enumerate() {
                    *share += turn.weight_of(replica) as f32;
                }
            }
            let is_round_over = (turn.global_step() + 1).is_multiple_of(self.settings.sync_every);
            if is_round_over && turn.ends_update() {
                self.close_round()?;
            }
        }
        Ok(())
    }

    /// Shows the weights that closing the round now would give.
    fn publish_weights(&mut self) -> Result<()> {
        if self.origin.is_empty() {
            return Ok(());
        }
        for OuterStep { parameter, merged, .. } in self.outer_steps()? {
            let before = parameter.tensor().detach().copy()?;
            parameter.tensor().set(&merged)?;
            self.previews.push(Preview { parameter, before, published: merged });
        }
        Ok(())
    }

    /// What hooks have changed meanwhile stays changed.
    fn withdraw_weights(&mut self) -> Result<()> {
        for Preview { parameter, before, published } in self.previews.drain(..) {
            let by_hooks = (parameter.tensor().detach() - published)?;
            parameter.tensor().set(&(before + by_hooks)?)?;
        }
        Ok(())
    }

    fn save_state(&self) -> Result<Tensors> {
        let mut state = Tensors::new();
        for (local, &share) in self.shares.iter().enumerate() {
            let replica = self.first_replica + local;
            state.insert(format!("share/{replica}"), Tensor::new(share, &Device::Cpu)?);
            for parameter in &self.parameters {
                let name = parameter.name();
                if self.origin.contains_key(name) {
                    let weights = replica_copies(parameter)[local].detach();
                    state.insert(format!("replica/{replica}/{name}"), weights);
                }
            }
        }
        if self.processes.is_first() {
            for (name, origin) in &self.origin {
                state.insert(format!("origin/{name}"), origin.clone());
            }
            for (name, velocity) in &self.velocity {
                state.insert(format!("velocity/{name}"), velocity.clone());
            }
            for Preview { parameter, before, .. } in &self.previews {
                state.insert(format!("model/{}", parameter.name()), before.clone());
            }
        }
        Ok(state)
    }

    fn load_state(&mut self, state: Tensors) -> Result<()> {
        for (local, share) in self.shares.iter_mut().enumerate() {
            if let Some(saved) = state.get(&format!("share/{}", self.first_replica + local)) {
                *share = saved.to_scalar()?;
            }
        }
        self.copy_model_to_replicas()?;
        for parameter in &self.parameters {
            let name = parameter.name();
            let saved = |group: &str| state.get(&format!("{group}/{name}"));
            let device = parameter.tensor().device();
            if let Some(origin) = saved("origin") {
                self.origin.insert(name.into(), origin.to_device(device)?);
            }
            if let Some(velocity) = saved("velocity") {
                self.velocity.insert(name.into(), velocity.to_device(device)?);
            }
            if let Some(before) = saved("model") {
                assign(parameter.tensor(), before)?;
            }
            for (local, copy) in replica_copies(parameter).iter().enumerate() {
                if let Some(weights) = saved(&format!("replica/{}", self.first_replica + local)) {
                    assign(copy, weights)?;
                }
            }
        }
        Ok(())
    }
}
