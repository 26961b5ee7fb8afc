//! Running a launch, block by block.

use super::kernel::Kernel;
use super::shared::Shared;
use super::spaces::Spaces;
use super::traffic::Traffic;
use super::value::LANES;
use super::warp::Warp;
use crate::memory::{Memory, POISON};
use crate::order::Operation;

// Where each three of the kernel's special registers start.
const THREAD_INDEX: usize = 0;
const BLOCK_INDEX: usize = 3;
const BLOCK_SIZE: usize = 6;
const GRID_SIZE: usize = 9;

#[derive(Clone)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    pub parameters: Vec<u8>,
}

fn count(sizes: [u32; 3]) -> usize {
    sizes.iter().map(|&size| size as usize).product()
}

/// The x, y and z of a thread or a block with this `number`.
fn coordinates(number: usize, sizes: [u32; 3]) -> [u64; 3] {
    let [width, height, _] = sizes.map(u64::from);
    let number = number as u64;
    [number % width, number / width % height, number / width / height]
}

fn new_warp(kernel: &Kernel, launch: &Launch, number: usize) -> Warp {
    let mut rows = vec![[u64::MAX; LANES]; kernel.registers];
    for (&register, &value) in &kernel.constants {
        rows[register].fill(value);
    }
    for axis in 0..3 {
        rows[THREAD_INDEX + axis] =
            std::array::from_fn(|lane| coordinates(number * LANES + lane, launch.block)[axis]);
        rows[BLOCK_SIZE + axis].fill(launch.block[axis].into());
        rows[GRID_SIZE + axis].fill(launch.grid[axis].into());
    }
    Warp::new(number, rows)
}

pub fn run(kernel: &Kernel, launch: Launch, global: &mut Memory, operation: &Operation) {
    // Backwards, since a kernel that counts on an order most likely counts on the other one.
    let blocks = (0..count(launch.grid)).rev();
    run_blocks(blocks, kernel, launch, (global, None), operation);
}

/// Runs a few blocks from all over the grid, and changes nothing.
pub fn sample(
    kernel: &Kernel,
    launch: Launch,
    global: &mut Memory,
    operation: &Operation,
) -> Traffic {
    const SAMPLES: usize = 5;
    let (all, mut traffic) = (count(launch.grid), Traffic::default());
    let samples = SAMPLES.min(all);
    let blocks = (0..samples).map(|index| (2 * index + 1) * all / (2 * samples));
    run_blocks(blocks, kernel, launch, (global, Some(&mut traffic)), operation);
    traffic
}

fn run_blocks(
    blocks: impl Iterator<Item = usize>,
    kernel: &Kernel,
    launch: Launch,
    (global, traffic): (&mut Memory, Option<&mut Traffic>),
    operation: &Operation,
) {
    let threads = count(launch.block);
    let mut warps: Vec<_> =
        (0..threads.div_ceil(LANES)).map(|number| new_warp(kernel, &launch, number)).collect();
    let mut spaces = Spaces {
        global,
        shared: Shared::new(kernel.static_shared_bytes + launch.dynamic_shared_bytes),
        local: vec![vec![POISON; kernel.local_bytes]; threads],
        parameters: launch.parameters,
        data: kernel.data.clone(),
        operation,
        copies: (0..threads).map(|_| Vec::new()).collect(),
        traffic,
    };
    for block in blocks {
        spaces.traffic.iter_mut().for_each(|traffic| traffic.start_block());
        spaces.shared.start_block();
        for (number, warp) in warps.iter_mut().enumerate() {
            for (axis, index) in coordinates(block, launch.grid).into_iter().enumerate() {
                warp.rows[BLOCK_INDEX + axis].fill(index);
            }
            warp.restart(LANES.min(threads - number * LANES));
        }
        while !warps.iter().all(Warp::has_ended) {
            for warp in &mut warps {
                warp.run(&kernel.instructions, &mut spaces);
            }
            spaces.shared.pass_barrier();
        }
        if spaces.copies.iter().any(|copies| !copies.is_empty()) {
            fault!("{} ends without waiting for its copies", operation.name)
        }
    }
}
