//! Shuffles, votes and tensor cores, with the layouts of the PTX manual.

use half::{bf16, f16};

use super::instruction::{Address, Collective, Register};
use super::spaces::{Spaces, read_number};
use super::value::{LANES, Row, Value, lanes_of};
use crate::memory::Access;

/// Runs `collective` for the lanes in `mask` of the warp with this number.
pub fn run(collective: &Collective, mask: u32, warp: usize, rows: &mut [Row], spaces: &mut Spaces) {
    match *collective {
        Collective::Sync => spaces.shared.pass_warp_barrier(warp),
        Collective::Ballot { result, predicate } => {
            let ayes = lanes_of(mask).filter(|&lane| bool::read(rows[predicate][lane]));
            let votes = ayes.map(|lane| 1 << lane).sum();
            for lane in lanes_of(mask) {
                rows[result][lane] = votes;
            }
        }
        Collective::Shuffle { is_butterfly, result, is_in_range, value, lane: chosen, clamp } => {
            let values = rows[value];
            for lane in lanes_of(mask) {
                let chosen = rows[chosen][lane] as usize % LANES;
                let segment = (rows[clamp][lane] >> 8) as usize % LANES;
                let last = (lane & segment) | ((rows[clamp][lane] as usize % LANES) & !segment);
                let source =
                    if is_butterfly { lane ^ chosen } else { lane & segment | chosen & !segment };
                rows[is_in_range][lane] = (source <= last).bits();
                let source = if source <= last { source } else { lane };
                // What a lane that does not take part would give is undefined.
                rows[result][lane] =
                    if mask >> source & 1 == 1 { values[source] } else { u64::MAX };
            }
        }
        _ if mask != u32::MAX => {
            fault!("{} uses tensor cores in part of a warp", spaces.operation.name)
        }
        Collective::LoadMatrices { at, ref matrices, transposes } => {
            load_matrices(at, matrices, transposes, warp, rows, spaces);
        }
        Collective::Multiply { is_bf16, ref d, ref a, ref b, ref c } => {
            let widen = if is_bf16 {
                |bits| bf16::read(bits).to_f32()
            } else {
                |bits| f16::read(bits).to_f32()
            };
            multiply([d, a, b, c], widen, rows);
        }
    }
}

/// Each eight lanes give the addresses of the rows of one matrix of 8 by 8.
fn load_matrices(
    at: Address,
    matrices: &[Register],
    transposes: bool,
    warp: usize,
    rows: &mut [Row],
    spaces: &mut Spaces,
) {
    let addresses = rows[at.base].map(|base| at.resolve(base));
    for (index, &register) in matrices.iter().enumerate() {
        let matrix: [[u64; 8]; 8] = std::array::from_fn(|row| {
            let lane = 8 * index + row;
            let bytes = spaces.bytes(addresses[lane], 16, Access::Read, warp * LANES + lane);
            std::array::from_fn(|col| read_number(&bytes[2 * col..][..2]))
        });
        rows[register] = std::array::from_fn(|lane| {
            let row = lane / 4;
            let element = |col: usize| if transposes { matrix[col][row] } else { matrix[row][col] };
            element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16
        });
    }
}

/// A lane holds pairs of neighbouring elements, and four lanes make up eight elements of a row.
fn multiply([d, a, b, c]: [&[Register]; 4], widen: fn(u64) -> f32, rows: &mut [Row]) {
    let element = |register: Register, row: usize, k: usize| {
        widen(rows[register][row % 8 * 4 + k % 8 / 2] >> (k % 2 * 16))
    };
    let left: [[f32; 16]; 16] =
        std::array::from_fn(|row| std::array::from_fn(|k| element(a[k / 8 * 2 + row / 8], row, k)));
    let right: [[f32; 8]; 16] =
        std::array::from_fn(|k| std::array::from_fn(|col| element(b[k / 8], col, k)));
    let product = left.map(|factors| {
        let mut sums = [0.; 8];
        for (factor, values) in factors.iter().zip(&right) {
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum += factor * value;
            }
        }
        sums
    });
    for (index, (&to, &from)) in d.iter().zip(c).enumerate() {
        rows[to] = std::array::from_fn(|lane| {
            let term = product[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
            (f32::read(rows[from][lane]) + term).bits()
        });
    }
}
