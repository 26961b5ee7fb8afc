//! The matrix product, the transpose, the thread pool and the dropout hash, at sizes that layers' tests lack.

use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::Device;
use half::bf16;
use proptest::prelude::*;

use super::{assert_close, cases, in_bf16, ones, values};
use crate::backend::cpu::{Matrix, Start, gemm, transpose_each};
use crate::runtime::parallel::{self, ThreadPool};
use crate::runtime::{Isa, context};
use crate::{Rng, ops};

/// Which of its operands a product gets in bf16, and whether it runs in mixed precision.
#[derive(Clone, Copy, Debug)]
struct Formats {
    is_narrow: [bool; 2],
    is_mixed: bool,
}

const F32: Formats = Formats { is_narrow: [false; 2], is_mixed: false };

/// `start` picks zero, a bias or the output.
fn check_product(
    seed: u64,
    (m, k, n): (usize, usize, usize),
    (flip_a, flip_b): (bool, bool),
    start: usize,
    threads: usize,
    Formats { is_narrow, is_mixed }: Formats,
) {
    let mut rng = Rng::new(seed);
    let [a, b, bias, before] = [m * k, k * n, n, m * (n + 3)]
        .map(|len| rng.randn(len, &Device::Cpu).unwrap().to_vec1::<f32>().unwrap());
    let wide = [a, b];
    let narrow = wide.each_ref().map(|all| Vec::from_iter(all.iter().map(|&x| bf16::from_f32(x))));
    let [a, b] = [0, 1].map(|side| match is_mixed || is_narrow[side] {
        true => Vec::from_iter(narrow[side].iter().map(|x| x.to_f64())),
        false => Vec::from_iter(wide[side].iter().map(|&x| f64::from(x))),
    });
    let mut expected: Vec<f64> = before.iter().map(|&value| value.into()).collect();
    for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
        let term = |p: usize| {
            a[if flip_a { p * m + i } else { i * k + p }]
                * b[if flip_b { j * k + p } else { p * n + j }]
        };
        expected[i * (n + 3) + j] = f64::from([0., bias[j], before[i * (n + 3) + j]][start])
            + (0..k).map(term).sum::<f64>();
    }
    let view = |side: usize, rows, cols, flip| {
        let dense = |rows, cols| match is_narrow[side] {
            true => Matrix::dense(&narrow[side], rows, cols),
            false => Matrix::dense(&wide[side], rows, cols),
        };
        if flip { dense(cols, rows).t() } else { dense(rows, cols) }
    };
    for isa in Isa::available() {
        let mut out = before.clone();
        let start = [Start::Zero, Start::Bias(&bias), Start::Output][start];
        let multiply =
            || gemm(view(0, m, k, flip_a), view(1, k, n, flip_b), (&mut out, n + 3), start);
        context::with_isa(isa, || parallel::with_threads(threads, || in_bf16(is_mixed, multiply)));
        assert_close(
            &format!("{isa:?}"),
            &out.into_iter().map(f64::from).collect::<Vec<_>>(),
            &expected,
            1e-5,
        );
    }
}

proptest! {
    #![proptest_config(cases(60))]

    /// Long enough in each direction to be cut into blocks, packed, and split over threads.
    #[test]
    fn products_equal_their_definition(
        seed: u64,
        (m, k, n) in prop_oneof![(0..130usize, 0..70usize, 0..90usize), (1..20usize, 300..900usize, 1..40usize), (50..70usize, 380..400usize, 260..300usize), (400..450usize, 385..400usize, 130..190usize), (1..9usize, 1..9usize, 1500..2500usize)],
        (flip_a, flip_b) in any::<(bool, bool)>(),
        start in 0..3usize,
        threads in 1..5usize,
        (is_narrow, is_mixed) in (any::<[bool; 2]>(), prop::bool::weighted(0.7)),
    ) {
        for formats in [F32, Formats { is_narrow, is_mixed }] {
            check_product(seed, (m, k, n), (flip_a, flip_b), start, threads, formats);
        }
    }
}

#[test]
fn a_small_batch_times_a_large_weight_equals_its_definition() {
    for (sizes, start, threads) in [
        ((16, 256, 2061), 1, 2),
        ((48, 259, 101), 0, 3),
        ((32, 400, 64), 1, 1),
        ((16, 256, 40), 2, 2),
        ((1, 77, 5), 1, 1),
        ((3, 200, 33), 2, 2),
        ((8, 301, 70), 0, 3),
    ] {
        for (is_narrow, is_mixed) in [(false, false), (false, true), (true, false), (true, true)] {
            let formats = Formats { is_narrow: [is_narrow && is_mixed, is_narrow], is_mixed };
            check_product(0, sizes, (false, true), start, threads, formats);
        }
    }
}

#[test]
fn a_product_in_bf16_passes_on_what_is_not_finite() {
    // Rounding by a carry would turn the last into zero.
    for odd in [f32::INFINITY, f32::NAN, f32::from_bits(0x7f80_0001), f32::from_bits(u32::MAX)] {
        for isa in Isa::available() {
            let (mut a, mut out) = (vec![1.; 20 * 33], vec![0.; 20 * 20]);
            a[33] = odd;
            let a = Matrix::dense(&a, 20, 33);
            context::with_isa(isa, || {
                in_bf16(true, || gemm(a, a.t(), (&mut out, 20), Start::Zero))
            });
            assert!(out[0] == 33. && out[2] == 33., "{isa:?}");
            assert!(
                [out[1], out[20]]
                    .iter()
                    .all(|sum| !sum.is_finite() && sum.is_nan() == odd.is_nan())
            );
        }
    }
}

#[test]
fn transposes_move_every_element() {
    for (rows, cols) in [(8, 8), (9, 131), (131, 9), (257, 130), (20, 256), (7, 300)] {
        let from: Vec<_> = (0..rows * cols).map(|index| index as f32).collect();
        let expected: Vec<_> =
            (0..rows * cols).map(|index| from[index % rows * cols + index / rows]).collect();
        assert_eq!(transpose_each(&from, rows, cols), expected, "{rows} × {cols}");
    }
}

#[test]
#[should_panic(expected = "matrix out of bounds")]
fn a_matrix_cannot_reach_past_its_data() {
    Matrix::with_stride(&[0f32; 10], 3, 3, 4);
}

#[test]
fn nested_jobs_run_every_task_once_and_in_order() {
    let inner = |outer: usize| {
        parallel::with_threads(3, || parallel::map_parts(0..7, |inner| outer * 7 + inner))
    };
    ThreadPool::new(5).unwrap().enter(|| {
        for _ in 0..500 {
            assert_eq!(parallel::map_parts(0..4, inner).concat(), (0..28).collect::<Vec<_>>());
        }
    });
}

#[test]
fn a_panic_in_a_task_reaches_the_caller_and_spares_the_pool() {
    ThreadPool::new(3).unwrap().enter(|| {
        let panic = catch_unwind(AssertUnwindSafe(|| {
            parallel::for_each_part(0..6, |task| assert!(task != 4, "task four"))
        }));
        assert_eq!(panic.unwrap_err().downcast_ref::<&str>(), Some(&"task four"));
        assert_eq!((parallel::threads(), parallel::map_parts(0..3, |n| n + 1)), (3, vec![1, 2, 3]));
    });
}

#[test]
fn dropout_masks_are_fair_and_independent() {
    const LEN: usize = 200_000;
    let mask = || values(&ops::dropout(&ones(&[LEN]), 0.25).unwrap());
    let (first, second) = context::with_rng(Rng::new(5), || (mask(), mask()));
    assert_eq!(first, context::with_rng(Rng::new(5), || parallel::with_threads(1, mask)));
    let mean_product =
        |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() / b.len() as f64;
    // Four standard errors.
    assert_close("mean", &[mean_product(&first, &[1.; LEN])], &[1.], 0.006);
    assert_close("two masks", &[mean_product(&first, &second)], &[1.], 0.008);
    for lag in [1, 2, 8, 256, 65_536] {
        assert_close(&format!("lag {lag}"), &[mean_product(&first, &first[lag..])], &[1.], 0.014);
    }
}
