//! Models of eight more fields, with `nn` layers and `Tensor` methods between them. `NAME-ops` is the same model
//! with `nn::ops` wherever that has the call. wider_peer.py has their PyTorch twins.

mod calls;
mod ddpm;
mod gnn;
mod mobile;
mod moe;
mod pinn;
mod recsys;
mod speech;
mod ssm;

use candle_lightning::candle::{self, D, IndexOp};
use candle_lightning::nn::autograd::{Grad, requires_grad};
use candle_lightning::nn::{Rng, ops};
use candle_lightning::prelude::*;

use self::calls::Calls;
use self::gnn::{EDGES, NODES};
use crate::models::Loss;

type R<T> = candle::Result<T>;
const CPU: &Device = &Device::Cpu;

fn padded(padding: usize, stride: usize, groups: usize) -> nn::Conv2dConfig {
    nn::Conv2dConfig { padding, stride, groups, ..Default::default() }
}

fn padded1d(padding: usize, stride: usize, groups: usize) -> nn::Conv1dConfig {
    nn::Conv1dConfig { padding, stride, groups, ..Default::default() }
}

pub fn has(name: &str) -> bool {
    let names = ["ddpm", "gnn", "speech", "moe", "recsys", "recsys-1m", "mobile", "pinn", "ssm"];
    names.contains(&name.trim_end_matches("-ops"))
}

pub fn build(name: &str, vb: VarBuilder) -> R<Loss> {
    macro_rules! boxed {
        ($model:expr) => {{
            let model = $model;
            Box::new(move |x, y| model.loss(x, y))
        }};
    }
    let f = Calls { tuned: name.ends_with("-ops") };
    Ok(match name.trim_end_matches("-ops") {
        "ddpm" => boxed!(ddpm::Ddpm::new(f, vb)?),
        "gnn" => boxed!(gnn::Gnn::new(f, vb)?),
        "speech" => boxed!(speech::Speech::new(f, vb)?),
        "moe" => boxed!(moe::Moe::new(f, vb)?),
        "recsys" | "recsys-1m" => boxed!(recsys::Recsys::new(f, recsys::rows(name), vb)?),
        "mobile" => boxed!(mobile::Mobile::new(f, vb)?),
        "pinn" => boxed!(pinn::Pinn::new(f, vb)?),
        "ssm" => boxed!(ssm::Ssm::new(f, vb)?),
        _ => candle::bail!("there is no model {name}"),
    })
}

pub fn batch(name: &str) -> R<(Tensor, Tensor)> {
    let (mut normal, mut uniform) = (Rng::new(1), Rng::new(2));
    let mut randn = |shape: &[usize]| normal.randn(shape, CPU);
    let mut ids = |shape: &[usize], from: usize, to: usize| {
        uniform
            .rand(shape, CPU)?
            .affine((to - from) as f64, from as f64)?
            .floor()?
            .to_dtype(DType::U32)
    };
    Ok(match name.trim_end_matches("-ops") {
        "ddpm" => (randn(&[4, 3, 32, 32])?, randn(&[4, 3, 32, 32])?),
        "gnn" => {
            let loops = Tensor::arange(0, NODES as u32, CPU)?;
            let (src, dst) = (ids(&[EDGES - NODES], 0, NODES)?, ids(&[EDGES - NODES], 0, NODES)?);
            (
                randn(&[NODES, 64])?,
                Tensor::cat(&[&src, &loops, &dst, &loops, &ids(&[NODES], 0, 7)?], 0)?,
            )
        }
        "speech" => (randn(&[8, 80, 400])?, ids(&[8, 20], 1, 32)?),
        "moe" => (randn(&[2048, 128])?, randn(&[2048, 128])?),
        "recsys" | "recsys-1m" => (
            randn(&[2048, 13])?,
            Tensor::cat(&[ids(&[2048, 4], 0, recsys::rows(name))?, ids(&[2048, 1], 0, 2)?], 1)?,
        ),
        "mobile" => (randn(&[8, 3, 64, 64])?, ids(&[8], 0, 10)?),
        "pinn" => (randn(&[4096, 2])?, randn(&[256, 1])?.pad_with_zeros(1, 0, 1)?),
        "ssm" => (ids(&[8, 64], 0, 64)?, ids(&[8, 64], 0, 64)?),
        _ => candle::bail!("there is no model {name}"),
    })
}
