//! Which IPU each block runs on, and which stages that makes.
//!
//! The input is a survey of the module's step: a *pass* for each optimizer, which lists its visits to
//! blocks. Every pass starts with an unnamed visit, for the code that precedes the first block.

use std::collections::{BTreeMap, HashMap};

use candle_lightning::nn::block::Visit;
use candle_lightning::strategy::Setup;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};

use super::{AutoStage, Ipu};

/// Where a replica's blocks and parameters are. Cached plans hold it under these field names.
#[derive(Serialize, Deserialize)]
pub(super) struct Placement {
    /// The IPU of each stage of the forward pass.
    pub stages: Vec<usize>,
    /// By name; the empty name is what precedes the first block.
    pub stage_of_block: BTreeMap<String, usize>,
    /// In the order of the model's parameters. Those that no block uses are on IPU 0.
    pub ipu_of_parameter: Vec<usize>,
}

/// All visits to one block, added up.
struct BlockUsage<'a> {
    name: &'a str,
    cost: usize,
    /// Indices into the model's parameters.
    parameters: Vec<usize>,
}

/// The first block that uses a parameter, whose IPU holds it.
#[derive(Clone, Copy)]
struct Owner<'a> {
    block: &'a str,
    ipu: usize,
}

/// Places the blocks as `settings` list them or else by their cost, and refuses what an IPU cannot run.
pub(super) fn place(settings: &Ipu, setup: &Setup, passes: &[Vec<Visit>]) -> Result<Placement> {
    let blocks = blocks_in_order(setup, passes);
    let asks_to_recompute = setup.is_training && settings.recompute == Some(true);
    ensure_config!(
        blocks.len() > 1 || !asks_to_recompute,
        "strategy.recompute works on blocks, and this model has none; wrap layers in nn::Block"
    );
    let ipu_of_block = if settings.stages.is_empty() {
        assign_by_cost(&blocks, settings.ipus())?
    } else {
        assign_as_listed(settings, &blocks, setup.is_training)?
    };
    let placement = form_stages(settings, setup, &blocks, &ipu_of_block)?;
    check_no_pass_goes_back(passes, &placement)?;
    Ok(placement)
}

/// The blocks in the order of their first visits.
fn blocks_in_order<'a>(setup: &Setup, passes: &'a [Vec<Visit>]) -> Vec<BlockUsage<'a>> {
    let mut parameter_of_tensor = HashMap::new();
    for (index, parameter) in setup.parameters.iter().enumerate() {
        parameter_of_tensor.insert(parameter.tensor().id(), index);
    }

    let mut blocks: Vec<BlockUsage> = Vec::new();
    for visit in passes.iter().flatten() {
        let index = match blocks.iter().position(|block| block.name == visit.block) {
            Some(index) => index,
            None => {
                blocks.push(BlockUsage { name: &visit.block, cost: 0, parameters: Vec::new() });
                blocks.len() - 1
            }
        };
        let parameters = visit.variables.iter().filter_map(|id| parameter_of_tensor.get(id));
        blocks[index].parameters.extend(parameters);
        blocks[index].cost += visit.cost;
    }
    blocks
}

/// The IPU of each block, by `strategy.stages`. A block that is not listed stays with the one before it.
fn assign_as_listed(
    settings: &Ipu,
    blocks: &[BlockUsage],
    is_training: bool,
) -> Result<Vec<usize>> {
    let listed = listed_ipus(settings, blocks, is_training)?;
    let mut ipu_of_block = Vec::new();
    let mut ipu = 0;
    for block in blocks {
        if let Some(&listed_ipu) = listed.get(block.name) {
            ipu = listed_ipu;
        }
        ipu_of_block.push(ipu);
    }
    // The code before the first block joins that block if it does no work, or it would be an empty stage.
    if blocks[0].cost == 0 && blocks.len() > 1 {
        ipu_of_block[0] = ipu_of_block[1];
    }
    Ok(ipu_of_block)
}

/// The IPU of each block that `strategy.stages` names.
fn listed_ipus<'a>(
    settings: &'a Ipu,
    blocks: &[BlockUsage],
    is_training: bool,
) -> Result<HashMap<&'a str, usize>> {
    let names: Vec<_> = blocks[1..].iter().map(|block| block.name).collect();
    let mut listed = HashMap::new();
    for stage in &settings.stages {
        for name in &stage.blocks {
            let name = name.as_str();
            // Evaluation may leave out blocks that training runs, so there an unknown name is no mistake.
            ensure_config!(
                names.contains(&name) || !is_training,
                "strategy.stages names the block {name:?}, but the model's blocks are {names:?}"
            );
            let earlier = listed.insert(name, stage.ipu);
            ensure_config!(earlier.is_none(), "strategy.stages lists the block {name:?} twice");
        }
    }
    Ok(listed)
}

/// The IPU of each block, if they are cut into `ipus` runs so that the costliest is as cheap as can be.
fn assign_by_cost(blocks: &[BlockUsage], ipus: usize) -> Result<Vec<usize>> {
    let named = blocks.len() - 1;
    ensure_config!(
        ipus == 1 || named >= ipus,
        "strategy.ipus_per_replica = {ipus} needs a block for each IPU, but the model has {named}; wrap more layers in nn::Block"
    );

    // Bisect for the lowest limit on an IPU's cost under which all blocks fit.
    let mut low = 0;
    let mut high = blocks.iter().map(|block| block.cost).sum();
    while low < high {
        let middle = low + (high - low) / 2;
        if fill_up_to(middle, blocks, ipus).is_some() {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    let mut ipu_of_block = fill_up_to(high, blocks, ipus).expect("everything fits the total cost");
    join_tied_blocks(blocks, &mut ipu_of_block);
    Ok(ipu_of_block)
}

/// Fills one IPU after another with blocks up to a cost of `limit`, and returns the IPU of each block
/// if they all fit.
fn fill_up_to(limit: usize, blocks: &[BlockUsage], ipus: usize) -> Option<Vec<usize>> {
    let mut ipu_of_block = Vec::new();
    let mut ipu = 0;
    let mut load = 0;
    for (index, block) in blocks.iter().enumerate() {
        let is_full = load + block.cost > limit;
        // No IPU may be left without a block.
        let is_needed_later = blocks.len() - index < ipus - ipu;
        // The first named block stays on IPU 0, with the code that precedes it.
        if index > 1 && (is_full || is_needed_later) {
            ipu += 1;
            load = 0;
        }
        load += block.cost;
        if ipu >= ipus || load > limit {
            return None;
        }
        ipu_of_block.push(ipu);
    }
    Some(ipu_of_block)
}

/// Moves each block that shares a parameter with an earlier one to that one's IPU.
fn join_tied_blocks(blocks: &[BlockUsage], ipu_of_block: &mut [usize]) {
    let mut ipu_of_parameter = HashMap::new();
    for (block, ipu) in blocks.iter().zip(ipu_of_block) {
        let tied = block.parameters.iter().find_map(|parameter| ipu_of_parameter.get(parameter));
        if let Some(&tied_ipu) = tied {
            *ipu = tied_ipu;
        }
        for &parameter in &block.parameters {
            ipu_of_parameter.insert(parameter, *ipu);
        }
    }
}

/// Makes a stage of each run of blocks on one IPU, and puts each parameter with the blocks that use it.
fn form_stages(
    settings: &Ipu,
    setup: &Setup,
    blocks: &[BlockUsage],
    ipu_of_block: &[usize],
) -> Result<Placement> {
    let mut stages = Vec::new();
    let mut stage_of_block = BTreeMap::new();
    let mut owners = vec![None; setup.parameters.len()];
    for (block, &ipu) in blocks.iter().zip(ipu_of_block) {
        if let Some(&previous) = stages.last() {
            ensure_config!(
                ipu >= previous || settings.auto_stage != AutoStage::SameAsIpu,
                "block {:?} goes back from IPU {previous} to IPU {ipu}, but stages must ascend; set strategy.auto_stage to auto_increment",
                block.name
            );
        }
        if stages.last() != Some(&ipu) {
            stages.push(ipu);
        }
        stage_of_block.insert(block.name.to_owned(), stages.len() - 1);
        claim_parameters(setup, block, ipu, &mut owners)?;
    }
    let ipu_of_parameter = owners.iter().map(|owner| owner.map_or(0, |owner| owner.ipu)).collect();
    Ok(Placement { stages, stage_of_block, ipu_of_parameter })
}

/// Has `block` own those of its parameters that have no owner yet. The others must be on its `ipu`.
fn claim_parameters<'a>(
    setup: &Setup,
    block: &BlockUsage<'a>,
    ipu: usize,
    owners: &mut [Option<Owner<'a>>],
) -> Result<()> {
    for &parameter in &block.parameters {
        let owner = owners[parameter].get_or_insert(Owner { block: block.name, ipu });
        ensure_config!(
            owner.ipu == ipu,
            "{} is used by block {:?} on IPU {} and by block {:?} on IPU {ipu}; tied weights must share an IPU",
            setup.parameters[parameter].name(),
            owner.block,
            owner.ipu,
            block.name
        );
    }
    Ok(())
}

/// A micro batch goes through the stages once, so it cannot return to a block in one that it has left.
fn check_no_pass_goes_back(passes: &[Vec<Visit>], placement: &Placement) -> Result<()> {
    for visits in passes {
        for [before, after] in visits.array_windows() {
            ensure_config!(
                placement.stage_of_block[&before.block] <= placement.stage_of_block[&after.block],
                "block {:?} runs again after block {:?}, which is in a later stage; place them on one IPU",
                after.block,
                before.block
            );
        }
    }
    Ok(())
}
