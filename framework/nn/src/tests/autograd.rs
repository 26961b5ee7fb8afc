//! The public gradients, and what the backward pass keeps and frees.

use std::sync::Arc;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use parking_lot::Mutex;

use super::{assert_close, on_both_paths, ones, values, var};
use crate::autograd::{self, Function, Grad, grad, requires_grad};
use crate::runtime::context::Context;
use crate::*;

const CPU: &Device = &Device::Cpu;

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, part: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(part), "expected {part:?} in: {message}");
}

/// Doubles its first input, and holds on to something for as long as the graph does.
struct Double<T>(T);

impl<T: Send + Sync + 'static> Function for Double<T> {
    fn name(&self) -> &'static str {
        "double"
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
        &inputs[0] * 2.
    }

    fn backward(&self, inputs: &[Tensor], _: &Tensor, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let mut gradients = vec![None; inputs.len()];
        gradients[0] = Some((dy * 2.)?);
        Ok(gradients)
    }
}

#[test]
fn a_layers_output_has_its_gradient_whatever_reads_it() -> Result<()> {
    let conv = |weight: f32| {
        Conv2d::new(var(&[weight; 4], &[2, 2, 1, 1]).into_inner(), None, Default::default())
    };
    let features = conv(1.).forward(&ones(&[1, 2, 2, 2]))?;
    let loss = (conv(3.).forward(&features)? + &features)?;
    let [of_features, again, of_loss] = grad(&loss, [&features, &features, &loss])?;
    assert_eq!(
        [values(&of_features), values(&again), values(&of_loss)],
        [[7.; 8], [7.; 8], [1.; 8]]
    );
    assert!(of_features.is_contiguous() && !of_features.track_op());
    Ok(())
}

#[test]
fn a_change_in_place_reaches_the_next_layer() -> Result<()> {
    let conv = Conv2d::new(var(&[1.; 4], &[2, 2, 1, 1]).into_inner(), None, Default::default());
    let features = conv.forward(&ones(&[1, 2, 2, 2]))?;
    features.one_set()?;
    assert_eq!(values(&conv.forward(&features)?), [2.; 8]);
    Ok(())
}

#[test]
fn what_cannot_be_differentiated_is_named() -> Result<()> {
    let x = requires_grad(&Rng::new(0).randn((2, 1, 2, 2), CPU)?)?;
    let twice = |y: Result<Tensor>| Grad::of(&y?).create_graph(true).wrt([&x]);
    assert_fails(twice(autograd::apply(Double(()), &[&x])), "double has no second derivative");

    let other = var(&[1.], &[1]);
    assert_fails(grad(&other.sqr()?, [&x]), "does not depend on input 0");
    assert_eq!(values(&Grad::of(&other).allow_unused(true).wrt([&x])?[0]), [0.; 8]);
    assert_fails(grad(&x, [&ones(&[2])]), "requires_grad");
    assert_fails(Grad::of(&x).weights(&other).wrt([&x]), "weights [1]");
    assert_fails(requires_grad(&Tensor::new(1u32, CPU)?), "only floats");
    Ok(())
}

#[test]
fn a_function_takes_any_number_of_inputs_and_its_gradients_are_checked() -> Result<()> {
    let leaves: Vec<_> = (0..7).map(|_| var(&[1.], &[1]).into_inner()).collect();
    let inputs = leaves.iter().map(Tensor::exp).collect::<Result<Vec<_>>>()?;
    let y = autograd::apply(Double(()), &inputs.iter().collect::<Vec<_>>())?;
    let ours = autograd::backward(&y)?;
    for store in [&ours, &y.backward()?] {
        assert_close("gradient", &values(store.get(&leaves[0]).unwrap()), &[2. * 1f64.exp()], 1e-6);
    }
    assert!(ours.get(&leaves[1]).is_none());

    struct Careless;
    impl Function for Careless {
        fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
            inputs[0].sum_all()
        }

        fn backward(&self, _: &[Tensor], _: &Tensor, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
            Ok(vec![Some(dy.clone())])
        }
    }
    let y = autograd::apply(Careless, &[&leaves[0]])?;
    assert_fails(
        autograd::backward(&y),
        "Careless: backward gave [] of F32 on Cpu for input 0, which is [1]",
    );
    Ok(())
}

#[test]
fn layers_record_nothing_under_no_grad_or_for_frozen_weights() {
    on_both_paths(|| {
        let store = ParamStore::new(0);
        let build = |vb: VarBuilder| -> Result<_> {
            Ok(seq_t()
                .add(conv2d(1, 2, 1, Default::default(), vb.pp("conv"))?)
                .add(batch_norm(2, 1e-5, vb.pp("norm"))?)
                .add(prelu(None, vb.pp("prelu"))?)
                .add(Flatten)
                .add(linear(8, 2, vb.pp("fc"))?))
        };
        let net = store.build(build).unwrap();
        let has_history = || net.forward_t(&ones(&[2, 1, 2, 2]), true).unwrap().track_op();
        assert!(has_history() && !context::no_grad(has_history));
        for parameter in store.parameters() {
            parameter.set_trainable(false);
        }
        assert!(!store.skipping_frozen(has_history));
    });
}

#[test]
fn concurrent_tasks_in_different_modes_are_never_mixed_up() -> Result<()> {
    let x = var(&[1.], &[1]);
    let both_inside = std::sync::Barrier::new(2);
    let square = || {
        both_inside.wait();
        let y = x.sqr();
        both_inside.wait();
        y
    };
    let run = |is_cut| if is_cut { context::no_grad(square) } else { square() };
    let terms = parallel::map_concurrently(vec![false, true], run)?;
    let loss = Tensor::cat(&terms.into_iter().collect::<Result<Vec<_>>>()?, 0)?;
    assert_fails(autograd::backward(&loss), "some threads were inside no_grad");
    Ok(())
}

#[test]
fn a_thread_that_works_during_no_grad_is_noticed() -> Result<()> {
    let x = var(&[1.], &[1]);
    let on_another_thread =
        || std::thread::scope(|scope| scope.spawn(|| ops::tanh(&x)?.sqr()).join().unwrap());
    let mut kept = None;
    context::no_grad(|| kept = Some(on_another_thread()));
    let loss = (kept.unwrap()? + x.as_tensor())?;
    assert_fails(autograd::backward(&loss), "parallel::map");
    Ok(())
}

#[test]
fn a_recomputed_block_may_cache_a_result_of_its_first_run() -> Result<()> {
    let weight = var(&[3.], &[1]);
    let block = Block::new("block", (weight.as_tensor().clone(), std::sync::OnceLock::new()));
    let run = || {
        block.call([&ones(&[1])], |(weight, cache), [x]| {
            Ok([(x * cache.get_or_init(|| weight.sqr().unwrap()))?])
        })
    };
    let [y] = block::with_scheduler(Arc::new(block::RecomputeAll), run)?;
    assert_eq!(values(&grad(&y, [&weight])?[0]), [6.]);
    Ok(())
}

#[test]
fn a_stage_frees_its_activations_before_the_backward_pass_leaves_it() -> Result<()> {
    /// Notes how many stashes are left whenever the pass leaves a stage.
    #[derive(Default)]
    struct Stages {
        /// Each op holds a reference.
        stash: Arc<()>,
        counts: Arc<Mutex<Vec<usize>>>,
    }

    impl block::Scheduler for Stages {
        fn enter(&self, _: &str) -> block::Entry {
            let stash = Arc::downgrade(&self.stash);
            let counts = self.counts.clone();
            let on_return = move || counts.lock().push(stash.strong_count() - 1);
            block::Entry { recompute: false, on_return: Some(Arc::new(on_return)) }
        }
    }

    let stages = Arc::new(Stages::default());
    let store = ParamStore::new(0);
    let weight = store.build(|vb| vb.get(1, "weight"))?;
    let mut gradients = Gradients::new(&store.parameters())?;
    let block = Block::new("stage", stages.clone());
    let stage = |[x]: [Tensor; 1], _| {
        block.call([&x], |stages, [x]| Ok([autograd::apply(Double(stages.stash.clone()), &[x])?]))
    };
    block::with_scheduler(stages.clone(), || {
        let [loss] = (0..3).try_fold([weight], stage)?;
        gradients.backward_and_free(loss, 1.)
    })?;
    assert_eq!(*stages.counts.lock(), [2, 1, 0]);
    assert_eq!(gradients.iter_mut().collect::<Vec<_>>(), [Some(&mut [8f32][..])]);
    Ok(())
}

#[test]
fn a_chain_of_a_million_ops_is_differentiated_and_freed_on_a_small_stack() {
    let train = || -> Result<Arc<()>> {
        let store = ParamStore::new(0);
        let x = store.build(|vb| vb.get(1, "x"))?;
        let mut gradients = Gradients::new(&store.parameters())?;
        let witness = Arc::new(());
        let chain = |len: usize| {
            let first = autograd::apply(Double(witness.clone()), &[&x])?;
            (0..len)
                .try_fold(first, |sum, at| if at % 8 == 0 { ops::add(&sum, &x) } else { sum + &x })
        };
        gradients.backward_and_free(chain(1_000_000)?, 1.)?;
        assert_eq!(gradients.iter_mut().collect::<Vec<_>>(), [Some(&mut [1_000_002f32][..])]);
        autograd::free(chain(100_000)?);
        assert_eq!(Arc::strong_count(&witness), 1);

        let borrowed = chain(100_000)?;
        gradients.backward(&borrowed, 1.)?;
        gradients.backward(&x, 1.)?;
        drop(borrowed);
        Ok(witness)
    };
    let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(train).unwrap();
    assert_eq!(Arc::strong_count(&thread.join().unwrap().unwrap()), 1);
}

#[test]
fn no_gradient_is_taken_if_the_graph_cannot_be_read() -> Result<()> {
    let store = ParamStore::new(0);
    let layer = store.build(|vb| linear(2, 1, vb))?;
    let gradients = Gradients::new(&store.parameters())?;
    let y = layer.forward(&Tensor::new(&[[1f32, 2.]], CPU)?)?;
    Context::with(
        |context| &mut context.own.pretends_unreadable_graph,
        true,
        || {
            assert_fails(gradients.backward(&y, 1.), "graph that cannot be read");
            assert_fails(autograd::backward(&y), "graph that cannot be read");
            assert_fails(grad(&y, [layer.weight()]), "graph that cannot be read");
        },
    );
    assert!(!gradients.has(0));
    Ok(())
}

#[test]
fn flash_attention_has_candles_values_and_a_gradient() -> Result<()> {
    use attention::{AttnMask, flash_attn};
    let mut rng = Rng::new(0);
    let masks = [
        AttnMask::None,
        AttnMask::causal_with_offset(2),
        AttnMask::causal_with_offset(1),
        AttnMask::Mask(rng.randn((3, 5), CPU)?),
    ];
    for (batch, softcap, masks) in
        [(1, None, &masks[..]), (1, Some(2.), &masks), (2, None, &masks[..3])]
    {
        for mask in masks {
            let q = requires_grad(&rng.randn((batch, 3, 4, 8), CPU)?)?;
            let k = rng.randn((batch, 5, 2, 8), CPU)?;
            let v = rng.randn((batch, 5, 2, 8), CPU)?;
            let attend =
                |max_bias| flash_attn::<f32>(&q, &k, &v, 0.4, mask.clone(), max_bias, softcap);
            let ours = attend(None)?;
            let candles = context::no_grad(|| attend(None))?;
            assert_eq!(ours.dims(), candles.dims());
            assert_close("attention", &values(&ours), &values(&candles), 1e-5);
            assert!(values(&grad(&ours, [&q])?[0]).iter().any(|&slope| slope != 0.));
            assert_fails(attend(Some(8.)), "no gradient with a max_bias");
        }
    }
    let x = var(&[1.], &[1, 1]);
    let ids = Tensor::zeros(1, DType::U32, CPU)?;
    assert_fails(moe::moe_gemm(&x, &x, &None, &ids, &ids, 1, true), "moe_gemm has no gradient");
    Ok(())
}

#[test]
fn a_result_of_no_grad_from_long_ago_is_constant_or_refused() -> Result<()> {
    let x = var(&[3.], &[1]);
    let constant = || context::no_grad(|| [x.sqr().unwrap()]);
    let [forgotten] = constant();
    constant();
    let [used] = constant();
    let live = x.sqr()?;
    constant();
    let slope = |y: &Tensor| grad(&(y + x.as_tensor())?, [&x]).map(|[slope]| values(&slope)[0]);
    for _ in 0..4 {
        (0..50_000).for_each(|_| context::no_grad(|| ()));
        assert_eq!([slope(&used)?, slope(&live)?], [1., 7.]);
    }
    assert_fails(slope(&forgotten), "too many calls of no_grad ago");
    Ok(())
}
