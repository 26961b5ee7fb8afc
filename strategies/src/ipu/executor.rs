use std::sync::Arc;

use candle_lightning::Result;
use candle_lightning::nn::Gradients;
use candle_lightning::strategy::{Executor, MemoryPlan, Outcome, Setup, Task};

use super::pipeline::Route;
use super::{Compiled, Ipu, UpdateSchedule};
use crate::lanes::Lanes;

pub(super) struct Emulator {
    training: (Lanes, Arc<Route>),
    inference: (Lanes, Arc<Route>),
    gradients: Vec<Gradients>,
    plan: MemoryPlan,
    update_groups: Option<Arc<[usize]>>,
}

impl Emulator {
    pub fn new(ipu: &Ipu, setup: &Setup, Compiled { placement, memory }: Compiled) -> Result<Self> {
        let stages = &placement.stages;
        let route = |is_training: bool| {
            let backward = stages.iter().rev().skip(1).filter(|_| is_training);
            Arc::new(Route {
                stage_of_block: placement.stage_of_block.clone(),
                recomputes: (0..stages.len())
                    .map(|stage| is_training && ipu.recomputes(stage, stages.len()))
                    .collect(),
                slots: stages.iter().chain(backward).copied().collect(),
                scratch_limits: (0..ipu.ipus()).map(|own| ipu.scratch_limit(own)).collect(),
                is_training,
                is_pipelined: ipu.is_pipelined(is_training),
                is_traced: setup.is_profiling,
            })
        };
        let lanes = Lanes::new(ipu.local_replicas(), ipu.ipus());
        let is_serial = ipu.update_schedule == UpdateSchedule::Serial && ipu.ipus() > 1;
        Ok(Self {
            training: (lanes, route(true)),
            inference: (Lanes::new(ipu.inference_replicas(), ipu.ipus()), route(false)),
            gradients: lanes.new_gradients(ipu.local_replicas(), setup)?,
            plan: memory,
            update_groups: is_serial.then(|| placement.ipu_of_parameter.into()),
        })
    }
}

impl Executor for Emulator {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let mut tasks = tasks.peekable();
        let (lanes, route) = if tasks.peek().is_some_and(Task::is_training) {
            &self.training
        } else {
            &self.inference
        };
        let must_be_whole = route.is_pipelined || route.is_traced;
        lanes.run(&mut tasks, must_be_whole, &self.gradients, &|tasks, gradients| {
            route.run(tasks, gradients)
        })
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
