//! Which IPU each block runs on, and which stages that makes.

use std::collections::{BTreeMap, HashMap};

use candle_lightning::nn::block::Visit;
use candle_lightning::strategy::Setup;
use candle_lightning::{Error, Result, ensure_config};
use serde::{Deserialize, Serialize};

use super::{AutoStage, Ipu};

#[derive(Serialize, Deserialize)]
pub(super) struct Placement {
    /// The IPU of each stage of the forward pass.
    pub stages: Vec<usize>,
    /// By name; the empty name is what precedes the first block.
    pub stage_of_block: BTreeMap<String, usize>,
    pub ipu_of_parameter: Vec<usize>,
}

/// All visits to one block.
struct Block<'a> {
    name: &'a str,
    cost: usize,
    parameters: Vec<usize>,
}

pub(super) fn place(ipu: &Ipu, setup: &Setup, passes: &[Vec<Visit>]) -> Result<Placement> {
    let blocks = blocks_in_order(setup, passes);
    ensure_config!(
        blocks.len() > 1 || !(setup.is_training && ipu.recompute == Some(true)),
        "strategy.recompute works on blocks, and this model has none; wrap layers in nn::Block"
    );
    let ipus = if ipu.stages.is_empty() {
        spread(&blocks, ipu.ipus())?
    } else {
        as_listed(ipu, &blocks, setup.is_training)?
    };

    let (mut stages, mut stage_of_block, mut owners) =
        (Vec::new(), BTreeMap::new(), vec![None; setup.parameters.len()]);
    for (block, &own) in blocks.iter().zip(&ipus) {
        if let Some(&previous) = stages
            .last()
            .filter(|&&previous| own < previous && ipu.auto_stage == AutoStage::SameAsIpu)
        {
            return Err(Error::Config(format!(
                "block {:?} goes back from IPU {previous} to IPU {own}, but stages must ascend; set strategy.auto_stage to auto_increment",
                block.name
            )));
        }
        if stages.last() != Some(&own) {
            stages.push(own);
        }
        stage_of_block.insert(block.name.to_owned(), stages.len() - 1);
        for &parameter in &block.parameters {
            let (first, its_ipu) = *owners[parameter].get_or_insert((block.name, own));
            ensure_config!(
                its_ipu == own,
                "{} is used by block {first:?} on IPU {its_ipu} and by block {:?} on IPU {own}; tied weights must share an IPU",
                setup.parameters[parameter].name(),
                block.name
            );
        }
    }
    for [before, after] in passes.iter().flat_map(|visits| visits.array_windows()) {
        ensure_config!(
            stage_of_block[&before.block] <= stage_of_block[&after.block],
            "block {:?} runs again after block {:?}, which is in a later stage; place them on one IPU",
            after.block,
            before.block
        );
    }
    Ok(Placement {
        stages,
        stage_of_block,
        ipu_of_parameter: owners.iter().map(|owner| owner.map_or(0, |(_, ipu)| ipu)).collect(),
    })
}

fn blocks_in_order<'a>(setup: &Setup, passes: &'a [Vec<Visit>]) -> Vec<Block<'a>> {
    let positions: HashMap<_, _> =
        setup.parameters.iter().map(|parameter| parameter.tensor().id()).zip(0..).collect();
    let mut blocks: Vec<Block> = Vec::new();
    for visit in passes.iter().flatten() {
        let at = blocks.iter().position(|block| block.name == visit.block).unwrap_or_else(|| {
            blocks.push(Block { name: &visit.block, cost: 0, parameters: Vec::new() });
            blocks.len() - 1
        });
        blocks[at].cost += visit.cost;
        blocks[at].parameters.extend(visit.variables.iter().filter_map(|id| positions.get(id)));
    }
    blocks
}

/// Evaluation may leave out blocks that training runs, so only there is an unknown name a mistake.
fn as_listed(ipu: &Ipu, blocks: &[Block], is_training: bool) -> Result<Vec<usize>> {
    let (names, mut listed): (Vec<_>, _) =
        (blocks[1..].iter().map(|block| block.name).collect(), HashMap::new());
    for (name, own) in ipu
        .stages
        .iter()
        .flat_map(|stage| stage.blocks.iter().map(|name| (name.as_str(), stage.ipu)))
    {
        ensure_config!(
            names.contains(&name) || !is_training,
            "strategy.stages names the block {name:?}, but the model's blocks are {names:?}"
        );
        ensure_config!(
            listed.insert(name, own).is_none(),
            "strategy.stages lists the block {name:?} twice"
        );
    }
    let follow = |previous: &mut usize, block: &Block| {
        *previous = listed.get(block.name).copied().unwrap_or(*previous);
        Some(*previous)
    };
    let mut ipus: Vec<_> = blocks.iter().scan(0, follow).collect();
    if let (0, Some(&first)) = (blocks[0].cost, ipus.get(1)) {
        ipus[0] = first;
    }
    Ok(ipus)
}

/// Cuts the blocks into `ipus` runs, so that the costliest is as cheap as can be. A block that shares
/// a parameter with an earlier one then joins that.
fn spread(blocks: &[Block], ipus: usize) -> Result<Vec<usize>> {
    let named = blocks.len() - 1;
    ensure_config!(
        ipus == 1 || named >= ipus,
        "strategy.ipus_per_replica = {ipus} needs a block for each IPU, but the model has {named}; wrap more layers in nn::Block"
    );
    // Greedy under a limit, except that no later IPU may be left without a block.
    let fill = |limit: usize| {
        let (mut ipu, mut load) = (0, 0);
        let assign = |(index, block): (usize, &Block)| {
            if index > 1 && (load + block.cost > limit || blocks.len() - index < ipus - ipu) {
                (ipu, load) = (ipu + 1, 0);
            }
            load += block.cost;
            (ipu < ipus && load <= limit).then_some(ipu)
        };
        blocks.iter().enumerate().map(assign).collect::<Option<Vec<_>>>()
    };
    let (mut low, mut high) = (0, blocks.iter().map(|block| block.cost).sum());
    while low < high {
        let middle = low + (high - low) / 2;
        (low, high) = if fill(middle).is_some() { (low, middle) } else { (middle + 1, high) };
    }
    let (mut placed, mut owners) =
        (fill(high).expect("everything fits the total cost"), HashMap::new());
    for (block, own) in blocks.iter().zip(&mut placed) {
        *own = block
            .parameters
            .iter()
            .find_map(|parameter| owners.get(parameter).copied())
            .unwrap_or(*own);
        owners.extend(block.parameters.iter().map(|parameter| (parameter, *own)));
    }
    Ok(placed)
}
