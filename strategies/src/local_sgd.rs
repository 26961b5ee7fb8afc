//! Local SGD, and with an outer momentum DiLoCo (Douillard et al., 2023).

use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

use candle_lightning::candle::{Device, Tensor, Var};
use candle_lightning::checkpoint::Tensors;
use candle_lightning::nn::device::moved;
use candle_lightning::nn::{Gradients, Parameter};
use candle_lightning::strategy::{
    Batching, Call, Executor, Instances, Outcome, Registration, Setup, Site, Strategy, Task, Team,
    Turn,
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

    fn teams(&self, site: &Site) -> Vec<Team> {
        (0..site.replicas).map(Team::alone).collect()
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
        Ok(Box::new(Merger {
            settings: self.clone(),
            threads: DataParallel::new().replicas(replicas).start(setup)?,
            parameters: setup.parameters.to_vec(),
            processes: setup.processes.clone(),
            first_replica: setup.processes.rank() * replicas,
            round: BTreeMap::new(),
            velocity: BTreeMap::new(),
            previews: BTreeMap::new(),
        }))
    }
}

/// The model holds the merged weights, and each replica trains a copy. Maps go by a parameter's position.
struct Merger {
    settings: LocalSgd,
    threads: Box<dyn Executor>,
    parameters: Vec<Parameter>,
    processes: Instances,
    /// The number, over all processes, of this one's first replica.
    first_replica: usize,
    /// The parameters that this round has trained. It is empty between rounds.
    round: BTreeMap<usize, Member>,
    velocity: BTreeMap<usize, Tensor>,
    /// What publishing has done to the model in mid-round.
    previews: BTreeMap<usize, Preview>,
}

struct Member {
    /// Its values when it joined the round, with what hooks have added since.
    origin: Tensor,
    /// By replica, the weight of the micro batches that have trained it since.
    shares: Vec<f32>,
}

impl Member {
    /// What hooks have added to the model in mid-round is added to each replica.
    fn follow_hooks(&mut self, parameter: &Parameter) -> Result<()> {
        let model = parameter.tensor().detach().copy()?;
        let by_hooks = (&model - &self.origin)?;
        for copy in replica_copies(parameter) {
            copy.set(&(copy.detach() + moved(&by_hooks, copy.device())?)?)?;
        }
        self.origin = model;
        Ok(())
    }
}

struct Preview {
    before: Tensor,
    published: Tensor,
}

/// What closing the round does to one parameter.
struct OuterStep {
    position: usize,
    merged: Tensor,
    velocity: Tensor,
}

fn replica_copies(parameter: &Parameter) -> Vec<Var> {
    parameter.copies()[1..].to_vec()
}

fn assign(variable: &Var, values: &Tensor) -> Result<()> {
    Ok(variable.set(&moved(values, variable.device())?)?)
}

impl Merger {
    /// Has the turn's parameters join the round, since one may be thawed at any update. Until then a
    /// parameter follows the model.
    fn join_round(&mut self, turn: &mut Turn) -> Result<()> {
        if turn.take_weight_changes() || self.round.is_empty() {
            for (position, parameter) in self.parameters.iter().enumerate() {
                match self.round.get_mut(&position) {
                    Some(member) => member.follow_hooks(parameter)?,
                    None => {
                        for copy in replica_copies(parameter) {
                            assign(&copy, parameter.tensor())?;
                        }
                    }
                }
            }
        }
        for &position in turn.trained_parameters() {
            if let Entry::Vacant(entry) = self.round.entry(position) {
                let origin = self.parameters[position].tensor().detach().copy()?;
                entry.insert(Member {
                    origin,
                    shares: vec![0.; self.settings.replicas.unwrap_or(1)],
                });
            }
        }
        Ok(())
    }

    fn count_shares(&mut self, turn: &Turn) {
        for position in turn.trained_parameters() {
            let member = self.round.get_mut(position).expect("it has joined the round");
            for (replica, share) in member.shares.iter_mut().enumerate() {
                *share += turn.weight_of(replica) as f32;
            }
        }
    }

    /// The one exchange of a round. It changes nothing, so that an evaluation can look ahead.
    fn outer_steps(&self) -> Result<Vec<OuterStep>> {
        let mut sums = Tensors::new();
        for (&position, Member { origin, shares }) in &self.round {
            let mut sum = origin.zeros_like()?;
            for (copy, &share) in replica_copies(&self.parameters[position]).iter().zip(shares) {
                let change = (moved(copy, origin.device())? - origin)?;
                sum = (sum + change * f64::from(share))?;
            }
            sums.insert(format!("change/{position}"), sum);
            let share: f32 = shares.iter().sum();
            sums.insert(format!("share/{position}"), Tensor::new(share, &Device::Cpu)?);
        }
        let sums = self.processes.sum_tensors(sums)?;

        let LocalSgd { outer_lr, outer_momentum, .. } = self.settings;
        let mut steps = Vec::new();
        for &position in self.round.keys() {
            let share = sums[&format!("share/{position}")].to_scalar::<f32>()?;
            if share == 0. {
                continue;
            }
            let change = (&sums[&format!("change/{position}")] / f64::from(share))?;
            let velocity = match self.velocity.get(&position) {
                Some(earlier) => (&change + earlier * outer_momentum)?,
                None => change.clone(),
            };
            let step = ((change + &velocity * outer_momentum)? * outer_lr)?;
            let merged = (self.parameters[position].tensor().detach() + step)?;
            steps.push(OuterStep { position, merged, velocity });
        }
        Ok(steps)
    }

    fn close_round(&mut self) -> Result<()> {
        for OuterStep { position, merged, velocity } in self.outer_steps()? {
            self.parameters[position].tensor().set(&merged)?;
            if self.settings.outer_momentum > 0. {
                self.velocity.insert(position, velocity);
            }
        }
        self.round.clear();
        Ok(())
    }
}

impl Executor for Merger {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.threads.run(tasks)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        self.threads.gradients()
    }

    fn train(&mut self, call: &mut Call) -> Result<()> {
        while let Some(mut turn) = call.next_turn()? {
            self.join_round(&mut turn)?;
            turn.accumulate(self)?;
            if turn.reduce_per_replica(self)? {
                turn.clip(self)?;
                turn.apply(self)?;
                self.count_shares(&turn);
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
        for OuterStep { position, merged, .. } in self.outer_steps()? {
            let model = self.parameters[position].tensor();
            let before = model.detach().copy()?;
            model.set(&merged)?;
            self.previews.insert(position, Preview { before, published: merged });
        }
        Ok(())
    }

    /// What hooks have changed meanwhile stays changed.
    fn withdraw_weights(&mut self) -> Result<()> {
        for (position, Preview { before, published }) in std::mem::take(&mut self.previews) {
            let model = self.parameters[position].tensor();
            let by_hooks = (model.detach() - published)?;
            model.set(&(before + by_hooks)?)?;
        }
        Ok(())
    }

    fn save_state(&self) -> Result<Tensors> {
        let mut state = Tensors::new();
        for (position, parameter) in self.parameters.iter().enumerate() {
            let mut put = |group: &str, tensor: &Tensor| {
                state.insert(format!("{group}/{}", parameter.name()), tensor.detach());
            };
            let member = self.round.get(&position);
            for (local, &share) in member.iter().flat_map(|member| &member.shares).enumerate() {
                let replica = self.first_replica + local;
                put(&format!("replica/{replica}"), &replica_copies(parameter)[local]);
                put(&format!("share/{replica}"), &Tensor::new(share, &Device::Cpu)?);
            }
            // The rest is the same in all processes.
            if !self.processes.is_first() {
                continue;
            }
            if let Some(member) = member {
                put("origin", &member.origin);
            }
            if let Some(velocity) = self.velocity.get(&position) {
                put("velocity", velocity);
            }
            if let Some(preview) = self.previews.get(&position) {
                put("before", &preview.before);
                put("published", &preview.published);
            }
        }
        Ok(state)
    }

    fn load_state(&mut self, state: Tensors) -> Result<()> {
        for (position, parameter) in self.parameters.iter().enumerate() {
            let saved = |group: &str| {
                let tensor = state.get(&format!("{group}/{}", parameter.name()));
                tensor.map(|tensor| tensor.to_device(parameter.tensor().device())).transpose()
            };
            let mut shares = Vec::new();
            for (replica, copy) in (self.first_replica..).zip(replica_copies(parameter)) {
                if let Some(weights) = saved(&format!("replica/{replica}"))?
                    && let Some(share) = saved(&format!("share/{replica}"))?
                {
                    assign(&copy, &weights)?;
                    shares.push(share.to_scalar()?);
                }
            }
            if let Some(origin) = saved("origin")? {
                self.round.insert(position, Member { origin, shares });
            }
            if let Some(velocity) = saved("velocity")? {
                self.velocity.insert(position, velocity);
            }
            if let Some(before) = saved("before")?
                && let Some(published) = saved("published")?
            {
                self.previews.insert(position, Preview { before, published });
            }
        }
        self.withdraw_weights()
    }
}
