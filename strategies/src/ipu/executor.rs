use std::sync::Arc;

use candle_lightning::Result;
use candle_lightning::nn::Gradients;
use candle_lightning::strategy::{Executor, MemoryPlan, Outcome, Setup, Task};

use super::pipeline::Route;
use super::placement::Placement;
use super::{Compiled, Ipu, UpdateSchedule};
use crate::lanes::{Lanes, Rounds};

pub(super) struct Emulator {
    training: Pass,
    inference: Pass,
    gradients: Vec<Gradients>,
    plan: MemoryPlan,
    update_groups: Option<Arc<[usize]>>,
}

/// How the replicas run in training, or in inference.
struct Pass {
    lanes: Lanes,
    route: Arc<Route>,
}

impl Emulator {
    pub fn new(ipu: &Ipu, setup: &Setup, Compiled { placement, memory }: Compiled) -> Result<Self> {
        let training = Pass::new(ipu, setup, &placement, true);
        let is_serial = ipu.update_schedule == UpdateSchedule::Serial && ipu.ipus() > 1;
        Ok(Self {
            gradients: training.lanes.new_gradients(setup)?,
            training,
            inference: Pass::new(ipu, setup, &placement, false),
            plan: memory,
            update_groups: is_serial.then(|| placement.ipu_of_parameter.into()),
        })
    }
}

impl Pass {
    fn new(ipu: &Ipu, setup: &Setup, placement: &Placement, is_training: bool) -> Self {
        let stages = &placement.stages;
        let mut slots = stages.clone();
        if is_training {
            // The last stage's backward pass shares the slot of its forward pass.
            slots.extend(stages.iter().rev().skip(1));
        }
        let recomputes = |stage| is_training && ipu.recomputes(stage, stages.len());
        let route = Route {
            stage_of_block: placement.stage_of_block.clone(),
            recomputes: (0..stages.len()).map(recomputes).collect(),
            slots,
            scratch_limits: (0..ipu.ipus()).map(|own| ipu.scratch_limit(own)).collect(),
            is_training,
            is_pipelined: ipu.is_pipelined(is_training),
            is_traced: setup.is_profiling,
        };
        let replicas = if is_training { ipu.local_replicas() } else { ipu.inference_replicas() };
        Self { lanes: Lanes::new(replicas, ipu.ipus(), setup), route: Arc::new(route) }
    }
}

impl Executor for Emulator {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let mut tasks = tasks.peekable();
        let is_training = tasks.peek().is_some_and(Task::is_training);
        let Pass { lanes, route } = if is_training { &self.training } else { &self.inference };
        let rounds =
            if route.is_pipelined || route.is_traced { Rounds::Whole } else { Rounds::Short };
        let run_along_route = |tasks, gradients: &Gradients| route.run(tasks, gradients);
        lanes.run(&mut tasks, rounds, &self.gradients, &run_along_route)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.gradients
    }

    fn plan(&self) -> Option<&MemoryPlan> {
        Some(&self.plan)
    }

    fn update_groups(&self) -> Option<Arc<[usize]>> {
        self.update_groups.clone()
    }
}
