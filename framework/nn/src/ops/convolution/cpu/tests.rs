//! Each method of convolution, and its two gradients, against their definitions.

use candle_core::{Device, Module, Var};
use proptest::prelude::*;

use super::turned::Turned;
use super::winograd::Winograd;
use crate::ops::convolution::Conv;
use crate::ops::window::{Sweep, Window};
use crate::runtime::{Isa, context};
use crate::tests::{assert_close, cases, values};
use crate::{Conv2d, Conv2dConfig, Rng, autograd, parallel};

/// Of images that have one plane.
fn flat_sweep(batch: usize, [height, width]: [usize; 2], window: Window) -> Sweep {
    deepened(
        Sweep { batch, input: [1, height, width], output: [0; 3], windows: [window; 3] },
        1,
        Window::IDENTITY,
    )
}

/// The same sweep over images with this many planes.
fn deepened(mut sweep: Sweep, depth: usize, window: Window) -> Sweep {
    (sweep.input[0], sweep.windows[0]) = (depth, window);
    Sweep {
        output: [0, 1, 2].map(|axis| sweep.windows[axis].places(sweep.input[axis]).unwrap()),
        ..sweep
    }
}

fn sweep(batch: usize, input: [usize; 2], padding: usize) -> Sweep {
    flat_sweep(batch, input, Window { size: 3, stride: 1, padding, dilation: 1 })
}

/// The input pixel under a `tap` of the window of an output `pixel`, unless that is padding.
fn source_of(sweep: Sweep, mut pixel: usize, mut tap: usize) -> Option<usize> {
    let (mut source, mut step) = (0, 1);
    for axis in (0..3).rev() {
        let Window { size, stride, padding, dilation } = sweep.windows[axis];
        let position =
            (pixel % sweep.output[axis] * stride + tap % size * dilation).checked_sub(padding);
        source += step * position.filter(|&position| position < sweep.input[axis])?;
        (pixel, tap, step) = (pixel / sweep.output[axis], tap / size, step * sweep.input[axis]);
    }
    Some(pixel * step + source)
}

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

#[derive(Clone, Copy)]
enum Method {
    /// Whichever a layer would take.
    Chosen,
    Winograd,
}

fn check(method: Method, seed: u64, sweep: Sweep, inputs: usize, outputs: usize, threads: usize) {
    let mut rng = Rng::new(seed);
    let mut random = |len| rng.randn(len, &Device::Cpu).unwrap().to_vec1::<f32>().unwrap();
    let x = random(sweep.batch * sweep.input_pixels() * inputs);
    let dy = random(sweep.batch * sweep.output_pixels() * outputs);
    let weight = random(outputs * inputs * sweep.taps());
    let bias = random(outputs);
    let earlier_dw = random(weight.len());

    let mut y = widened(&bias).repeat(dy.len() / outputs);
    let mut dx = vec![0.; x.len()];
    let mut dw = vec![0.; weight.len()];
    for out in 0..y.len() {
        for tap in 0..sweep.taps() {
            let Some(source) = source_of(sweep, out / outputs, tap) else { continue };
            for channel in 0..inputs {
                let at_x = source * inputs + channel;
                let at_weight = (out % outputs * inputs + channel) * sweep.taps() + tap;
                y[out] += f64::from(x[at_x]) * f64::from(weight[at_weight]);
                dx[at_x] += f64::from(dy[out]) * f64::from(weight[at_weight]);
                dw[at_weight] += f64::from(dy[out]) * f64::from(x[at_x]);
            }
        }
    }
    let summed_dw: Vec<_> =
        dw.iter().zip(widened(&earlier_dw)).map(|(new, old)| new + old).collect();

    let conv = Conv { sweep, in_channels: inputs, out_channels: outputs, groups: 1 };
    let winograd = || Winograd::new(sweep, inputs, outputs).unwrap();
    let compare = || {
        let found_y = match method {
            Method::Chosen => conv.forward(&x, &weight, Some(&bias)),
            Method::Winograd => winograd().forward(&x, &weight, Some(&bias)),
        };
        assert_close("y", &widened(&found_y), &y, 1e-5);
        let found_dx = match method {
            Method::Chosen => conv.input_gradient(&dy, &weight),
            Method::Winograd => winograd().input_gradient(&dy, &weight),
        };
        assert_close("dx", &widened(&found_dx), &dx, 1e-5);
        for (accumulate, expected) in [(false, &dw), (true, &summed_dw)] {
            let mut found = earlier_dw.clone();
            match method {
                Method::Chosen => conv.weight_gradient(&x, &dy, &mut found, accumulate),
                Method::Winograd => winograd().weight_gradient(&x, &dy, &mut found, accumulate),
            }
            assert_close("dw", &widened(&found), expected, 1e-5);
        }
    };
    for isa in Isa::available() {
        context::with_isa(isa, || parallel::with_threads(threads, compare));
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn winograds_method_equals_the_definition(
        seed: u64,
        batch in 1..4usize,
        input in [3..12usize, 3..12usize],
        padding in 0..3usize,
        inputs in 1..40usize,
        outputs in 1..40usize,
        threads in 1..6usize,
    ) {
        check(Method::Winograd, seed, sweep(batch, input, padding), inputs, outputs, threads);
    }

    #[test]
    fn both_methods_equal_the_definition_in_three_dimensions(
        seed: u64,
        (batch, depth, input) in (1..3usize, 5..7usize, [3..7usize, 3..7usize]),
        (size, dilation, padding) in (1..4usize, 1..3usize, 0..3usize),
        (inputs, outputs, threads) in (1..20usize, 1..20usize, 1..4usize),
    ) {
        let deep = Window { size, stride: 1, padding: padding.min((size - 1) * dilation), dilation };
        let flat = sweep(batch, input, seed as usize % 3);
        check(Method::Winograd, seed, deepened(flat, depth, deep), inputs, outputs, threads);
        let strided = Window { stride: 2, padding, ..deep };
        check(Method::Chosen, seed, deepened(flat, depth, strided), inputs, outputs, threads);
    }
}

fn any_window() -> impl Strategy<Value = Window> {
    (1..6usize, 1..4usize, 0..3usize, 1..3usize)
        .prop_map(|(size, stride, padding, dilation)| Window { size, stride, padding, dilation })
}

/// A window and an input for one axis, in which every phase of the stride has taps.
fn turnable_axis() -> impl Strategy<Value = (Window, usize)> {
    (any_window(), 3..9usize).prop_filter("a phase has no convolution", |&(window, len)| {
        window.places(len).is_some() && {
            let sweep = deepened(flat_sweep(1, [1, 1], Window::IDENTITY), len, window);
            Turned::new(Conv { sweep, in_channels: 1, out_channels: 1, groups: 1 }).is_some()
        }
    })
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn turned_filters_give_the_gradient_that_patches_do(
        seed: u64,
        axes in [turnable_axis(), turnable_axis(), turnable_axis()],
        (batch, groups, inputs, outputs) in (0..3usize, 1..3usize, 1..6usize, 1..6usize),
    ) {
        let sweep = Sweep {
            batch,
            input: axes.map(|(_, len)| len),
            output: axes.map(|(window, len)| window.places(len).unwrap()),
            windows: axes.map(|(window, _)| window),
        };
        let conv = Conv { sweep, in_channels: groups * inputs, out_channels: groups * outputs, groups };
        let mut rng = Rng::new(seed);
        let mut random = |len| widened(&rng.randn(len, &Device::Cpu).unwrap().to_vec1().unwrap());
        let dy = random(batch * sweep.output_pixels() * conv.out_channels);
        let weight = random(conv.out_channels * conv.filter_len());
        let found = Turned::new(conv).unwrap().input_gradient(&dy, &weight);
        assert_close("dx", &found, &conv.direct_input_gradient(&dy, &weight), 1e-12);
    }
}

#[test]
fn a_convolution_that_takes_turned_filters_equals_the_definition() {
    let down = Window { size: 4, stride: 2, padding: 1, dilation: 1 };
    let windows = [Window::IDENTITY, down, Window { size: 2, stride: 1, padding: 1, dilation: 2 }];
    let sweep = Sweep { batch: 2, input: [1, 47, 24], output: [1, 23, 24], windows };
    assert!(Conv { sweep, in_channels: 32, out_channels: 16, groups: 1 }.turned::<f32>().is_some());
    check(Method::Chosen, 0, sweep, 32, 16, 2);
}

#[test]
fn blocks_of_patches_that_end_within_a_plane_equal_the_definition() {
    let deep = Window { size: 3, stride: 1, padding: 1, dilation: 1 };
    check(Method::Chosen, 0, deepened(sweep(2, [13, 11], 1), 7, deep), 5, 2, 2);
}

#[test]
fn winograds_method_equals_the_definition_across_blocks_and_panels() {
    check(Method::Winograd, 0, sweep(2, [21, 30], 1), 5, 7, 1);
    check(Method::Winograd, 1, sweep(1, [5, 4], 1), 70, 150, 3);
    check(Method::Winograd, 2, sweep(3, [1, 1], 1), 130, 20, 2);
}

#[test]
fn a_layer_that_takes_it_gives_what_candle_does() {
    assert!(Winograd::new(sweep(4, [14, 15], 1), 40, 48).unwrap().is_quicker());
    let mut rng = Rng::new(0);
    let mut random =
        |dims: &[usize]| Var::from_tensor(&rng.randn(dims, &Device::Cpu).unwrap()).unwrap();
    let inputs = [random(&[4, 40, 14, 15]), random(&[48, 40, 3, 3]), random(&[48])];
    let [x, weight, bias] = inputs.each_ref().map(Var::as_tensor);
    let config = Conv2dConfig { padding: 1, ..Default::default() };
    let layer = Conv2d::new(weight.clone(), Some(bias.clone()), config);

    let y = layer.forward(x).unwrap();
    let stock = candle_nn::Conv2d::new(weight.clone(), Some(bias.clone()), config);
    let expected_y = stock.forward(x).unwrap();
    assert_close("y", &values(&y), &values(&expected_y), 1e-5);
    let found = autograd::backward(&y.sqr().unwrap().sum_all().unwrap()).unwrap();
    let expected = expected_y.sqr().unwrap().sum_all().unwrap().backward().unwrap();
    for input in [x, weight, bias] {
        let expected = values(expected.get(input).unwrap());
        assert_close("gradient", &values(found.get(input).unwrap()), &expected, 1e-5);
    }
}

/// The batches are shared evenly, unevenly or not at all, and some tasks have several pieces.
#[test]
fn a_batch_that_is_divided_by_images_equals_the_definition() {
    let window = Window { size: 2, stride: 1, padding: 1, dilation: 1 };
    for (batch, side, threads) in
        [(16, 27, 2), (17, 27, 2), (23, 40, 3), (3, 60, 2), (9, 40, 1), (40, 5, 2), (0, 5, 2)]
    {
        check(Method::Chosen, 0, flat_sweep(batch, [side; 2], window), 2, 33, threads);
    }
}
