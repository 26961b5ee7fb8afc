//! Layers in a row.
//!
//! A sequence is faster than calling its layers by hand: images stay channels-last from one layer
//! to the next, and a batch norm runs as one op with the ReLU and the max pooling after it. On
//! CUDA, so does a linear layer with its activation.
//!
//! As with Candle's `func` and `func_t`, there are two kinds, since a type cannot implement both
//! `Module` and a `ModuleT` that heeds its flag: [`seq`] is candle-nn's, and [`seq_t`] also takes
//! layers that behave differently in training.
//!
//! ```
//! use candle_lightning_nn::{self as nn, Activation, ModuleT, candle::*};
//!
//! let net = nn::ParamStore::new(0).build(|vb| {
//!     Ok::<_, Error>(nn::seq_t()
//!         .add(nn::conv2d(1, 8, 3, Default::default(), vb.pp("conv"))?)
//!         .add(nn::batch_norm(8, 1e-5, vb.pp("norm"))?)
//!         .add(Activation::Relu)
//!         .add(nn::MaxPool2d::new(2))
//!         .add(nn::Flatten))
//! })?;
//! let images = Tensor::ones((4, 1, 6, 6), DType::F32, &Device::Cpu)?;
//! assert_eq!(net.forward_t(&images, true)?.dims(), [4, 32]);
//! # Ok::<(), Error>(())
//! ```

use std::any::{Any, type_name};
use std::fmt;
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Tensor, bail};

use super::activation::Activation;
use super::batch_norm::BatchNorm;
use super::block::BlockT;
use super::conv::*;
use super::group_norm::GroupNorm;
use super::instance_norm::InstanceNorm;
use super::linear::Linear;
use super::parametrizations::{SpectralNorm, WeightNorm};
use crate::backend::cuda;
use crate::ops;
use crate::ops::Dropout;
use crate::ops::image::Image;
use crate::ops::max_pool::{AdaptiveMaxPool2d, AdaptiveMaxPool3d, MaxPool2d, MaxPool3d};
use crate::ops::resample::{
    AdaptiveAvgPool2d, AdaptiveAvgPool3d, AvgPool2d, AvgPool3d, Upsample2d,
};
use crate::runtime::context::schedule;

/// Merges every axis after the first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flatten;

impl Module for Flatten {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::flatten_from(x, 1)
    }
}

/// `body(x) + shortcut(x)`. In a sequence, images stay channels-last across it.
#[derive(Clone, Debug)]
pub struct Residual {
    body: SequentialT,
    shortcut: SequentialT,
}

impl Residual {
    /// With an empty `shortcut`, the input itself is added.
    pub fn new(body: SequentialT, shortcut: SequentialT) -> Self {
        Self { body, shortcut }
    }

    fn run(&self, x: Image, train: bool) -> Result<Image> {
        let body = self.body.run(x.clone(), train)?;
        let shortcut = self.shortcut.run(x, train)?;
        let (of_body, of_shortcut) = (body.dims(), shortcut.dims());
        if of_body != of_shortcut {
            bail!("residual: the body gives {of_body:?} but the shortcut {of_shortcut:?}")
        }
        match body {
            Image::ChannelsLast(body) => {
                let shortcut = shortcut.into_channels_last("residual")?;
                Ok(Image::ChannelsLast(ops::add(&body, &shortcut)?))
            }
            Image::ChannelsFirst(body) => {
                let shortcut = shortcut.into_channels_first()?;
                Ok(Image::ChannelsFirst(ops::add(&body, &shortcut)?))
            }
        }
    }
}

impl ModuleT for Residual {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x.into(), train)?.into_channels_first()
    }
}

/// A layer of a sequence, whose type can be looked at.
trait Layer: ModuleT + Any + Send + Sync {
    fn name(&self) -> &'static str {
        type_name::<Self>()
    }
}

impl<M: ModuleT + Any + Send + Sync> Layer for M {}

impl dyn Layer {
    fn downcast<M: Any>(&self) -> Option<&M> {
        (self as &dyn Any).downcast_ref()
    }

    /// Runs the layer. Only one that is not known to take any layout gets its channels first.
    fn apply(&self, x: Image, train: bool) -> Result<Image> {
        macro_rules! keep_channels_last {
            ($($layer:ty),*) => {$(
                if let Some(layer) = self.downcast::<$layer>() {
                    return layer.apply(x);
                }
            )*};
        }
        macro_rules! convolutions {
            ($($layer:ty),*) => {$(
                keep_channels_last!($layer);
                if let Some(normed) = self.downcast::<WeightNorm<$layer>>() {
                    return normed.layer()?.apply(x);
                }
                if let Some(normed) = self.downcast::<SpectralNorm<$layer>>() {
                    return normed.layer(train)?.apply(x);
                }
            )*};
        }
        convolutions!(Conv2d, Conv1d, Conv2dPerAxis, Conv3d);
        convolutions!(ConvTranspose2d, ConvTranspose1d, ConvTranspose2dPerAxis, ConvTranspose3d);
        keep_channels_last!(MaxPool2d, AvgPool2d, AdaptiveMaxPool2d, AdaptiveAvgPool2d, Upsample2d);
        keep_channels_last!(MaxPool3d, AvgPool3d, AdaptiveMaxPool3d, AdaptiveAvgPool3d, GroupNorm);
        if let Some(norm) = self.downcast::<InstanceNorm>() {
            return norm.apply(x, train);
        }
        if let Some(BlockT(sequence)) = self.downcast::<BlockT<SequentialT>>()
            && schedule::scheduler().is_none()
        {
            return sequence.run(x, train);
        }
        if let Some(residual) = self.downcast::<Residual>() {
            return residual.run(x, train);
        }
        match self.downcast::<Activation>() {
            Some(activation) if *activation != Activation::Swiglu => {
                x.map(|x| activation.forward(x))
            }
            _ => self.forward_t(&x.into_channels_first()?, train).map(Image::ChannelsFirst),
        }
    }
}

/// A sequence of layers that may behave differently in training.
#[derive(Clone, Default)]
pub struct SequentialT {
    layers: Vec<Arc<dyn Layer>>,
}

/// An empty [`SequentialT`].
pub fn seq_t() -> SequentialT {
    SequentialT::default()
}

impl SequentialT {
    /// Appends a layer. Another sequence is spliced in.
    #[allow(clippy::should_implement_trait, reason = "candle-nn's name")]
    pub fn add<M: ModuleT + Send + Sync + 'static>(mut self, layer: M) -> Self {
        let layer: Arc<dyn Layer> = Arc::new(layer);
        match layer.downcast::<Self>().or(layer.downcast::<Sequential>().map(|inner| &inner.0)) {
            Some(inner) => self.layers.extend_from_slice(&inner.layers),
            None => self.layers.push(layer),
        }
        self
    }

    /// Appends a function.
    pub fn add_fn(self, f: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        self.add(f)
    }

    /// The number of layers.
    pub fn len(&self) -> usize {
        self.layers.len()
    }

    /// Whether there are no layers.
    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// `residual + self.forward_t(x, train)`, which a linear layer at the end [does itself](Linear::forward_residual).
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor, train: bool) -> Result<Tensor> {
        let acts =
            |layer: &Arc<dyn Layer>| layer.downcast::<Dropout>().is_none_or(|one| one.drops(train));
        if let Some(last) = self.layers.iter().rposition(acts)
            && let Some(linear) = self.layers[last].downcast::<Linear>()
        {
            let x = Self::run_layers(&self.layers[..last], x.into(), train)?;
            return linear.forward_residual(&x.into_channels_first()?, residual);
        }
        ops::add(residual, &self.forward_t(x, train)?)
    }

    fn run(&self, x: Image, train: bool) -> Result<Image> {
        Self::run_layers(&self.layers, x, train)
    }

    fn run_layers(layers: &[Arc<dyn Layer>], mut x: Image, train: bool) -> Result<Image> {
        let mut layers = layers.iter().map(Arc::as_ref).peekable();
        while let Some(layer) = layers.next() {
            let next = layers.peek().and_then(|next| next.downcast::<Activation>());
            x = if let Some(norm) = layer.downcast::<BatchNorm>() {
                // One op does the norm, and the ReLU and the max pooling if they follow.
                let relu = layers.next_if(|next| next.downcast() == Some(&Activation::Relu));
                let pool = layers.next_if(|next| next.downcast::<MaxPool2d>().is_some());
                norm.apply(x, train, relu.is_some(), pool.and_then(|pool| pool.downcast()))?
            } else if cuda::takes(x.tensor())
                && let Some(linear) = layer.downcast::<Linear>()
                && let Some((_, function)) = next.and_then(|next| next.pointwise())
            {
                layers.next();
                Image::ChannelsFirst(linear.activated(&x.into_channels_first()?, function)?)
            } else {
                layer.apply(x, train)?
            };
        }
        Ok(x)
    }
}

impl ModuleT for SequentialT {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x.into(), train)?.into_channels_first()
    }
}

impl fmt::Debug for SequentialT {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.layers.iter().map(|layer| layer.as_ref().name())).finish()
    }
}

/// A sequence of layers that are the same in and out of training.
#[derive(Clone, Debug, Default)]
pub struct Sequential(SequentialT);

/// An empty [`Sequential`]. For batch norm or dropout, start from [`seq_t`].
pub fn seq() -> Sequential {
    Sequential::default()
}

impl Sequential {
    /// Appends a layer.
    #[allow(clippy::should_implement_trait, reason = "candle-nn's name")]
    pub fn add<M: Module + Send + Sync + 'static>(mut self, layer: M) -> Self {
        self.0.layers.push(Arc::new(layer));
        self
    }

    /// Appends a function.
    pub fn add_fn(self, f: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        self.add(f)
    }

    /// The number of layers, in candle-nn's type.
    pub fn len(&self) -> i64 {
        self.0.len() as i64
    }

    /// Whether there are no layers.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The output of every layer.
    pub fn forward_all(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        let mut outputs: Vec<Tensor> = Vec::new();
        for layer in &self.0.layers {
            outputs.push(layer.forward_t(outputs.last().unwrap_or(x), false)?);
        }
        Ok(outputs)
    }
}

impl Module for Sequential {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward_t(x, false)
    }
}
