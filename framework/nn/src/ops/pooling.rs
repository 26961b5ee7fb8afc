//! The windows of a pooling.

use std::array;

use candle_core::{Result, bail};

use super::per_axis::as_tuple;
use super::window::Window;
use crate::runtime::memory;

/// The positions of the input under one window.
#[derive(Clone, Copy)]
pub(crate) struct Taps {
    pub first: usize,
    /// At least 1.
    pub count: usize,
}

/// The windows along one axis.
#[derive(Clone)]
pub(crate) struct Coverage {
    pub input_len: usize,
    /// From one tap to the next.
    pub step: usize,
    /// One for each position of the output.
    pub windows: Vec<Taps>,
}

impl Coverage {
    /// Those of an adaptive pooling.
    pub fn adaptive((input_len, output_len): (usize, usize)) -> Self {
        let window = |place: usize| {
            let first = place * input_len / output_len;
            Taps { first, count: ((place + 1) * input_len).div_ceil(output_len) - first }
        };
        Self { input_len, step: 1, windows: (0..output_len).map(window).collect() }
    }

    /// `None` if the window does not fit, or has a place where it covers only padding.
    fn of(window: Window, input_len: usize) -> Option<Self> {
        let at = |place| {
            let taps =
                Some(window.taps_inside(place, input_len)).filter(|taps| !taps.is_empty())?;
            Some(Taps { first: window.position(place, taps.start), count: taps.len() })
        };
        let windows = (0..window.places(input_len)?).map(at).collect::<Option<_>>()?;
        // A step that no window takes could overflow an offset.
        Some(Self { input_len, step: window.dilation.min(input_len), windows })
    }

    pub fn position(&self, taps: Taps, tap: usize) -> usize {
        taps.first + tap * self.step
    }

    pub fn positions(&self, taps: Taps) -> impl Iterator<Item = usize> {
        (0..taps.count).map(move |tap| self.position(taps, tap))
    }
}

/// A pooling window over `N` axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PoolingWindow<const N: usize> {
    pub size: [usize; N],
    pub stride: [usize; N],
    pub padding: [usize; N],
    pub dilation: [usize; N],
}

impl<const N: usize> PoolingWindow<N> {
    pub fn new(size: [usize; N]) -> Self {
        Self { size, stride: size, padding: [0; N], dilation: [1; N] }
    }

    pub fn plan(&self, layer: &str, dims: &[usize]) -> Result<[Coverage; N]> {
        let Self { size, stride, padding, dilation } = *self;
        let input = image_size::<N>(layer, dims)?;
        if (0..N).any(|axis| padding[axis] > size[axis] / 2) {
            let [padding, size] = [padding, size].map(|sizes| as_tuple(&sizes));
            bail!("{layer}: padding {padding} is more than half of the window {size}")
        }
        let windows: [_; N] = array::from_fn(|axis| Window {
            size: size[axis],
            stride: stride[axis],
            padding: padding[axis],
            dilation: dilation[axis],
        });
        let output: [_; N] = array::from_fn(|axis| windows[axis].places(input[axis]).unwrap_or(0));
        if !output.contains(&0) {
            memory::check_size(layer, [output, size].as_flattened())?;
            let axes: [_; N] = array::from_fn(|axis| Coverage::of(windows[axis], input[axis]));
            if axes.iter().all(Option::is_some) {
                return Ok(axes.map(Option::unwrap));
            }
        }
        let [size, stride, padding, dilation] =
            [size, stride, padding, dilation].map(|sizes| as_tuple(&sizes));
        bail!(
            "{layer}: a window of {size} with stride {stride}, padding {padding} and dilation {dilation} \
             does not fit input {dims:?}"
        )
    }
}

/// The lengths of the `N` spatial axes.
pub(super) fn image_size<const N: usize>(layer: &str, dims: &[usize]) -> Result<[usize; N]> {
    if dims.len() != N + 2 || dims[1..].contains(&0) {
        let axes = ["depth", "height", "width"][3 - N..].join(", ");
        bail!("{layer}: input {dims:?} is not (batch, channels, {axes}) with pixels in it")
    }
    Ok(array::from_fn(|axis| dims[2 + axis]))
}

/// Checks that an image can be resized to `output`, and returns both lengths of each axis.
pub(super) fn resizing<const N: usize>(
    layer: &str,
    dims: &[usize],
    output: [usize; N],
) -> Result<[(usize, usize); N]> {
    let input = image_size::<N>(layer, dims)?;
    if output.contains(&0) {
        bail!("{layer}: cannot bring input {dims:?} to a size of {}", as_tuple(&output))
    }
    memory::check_size(layer, &[&dims[..2], &output].concat())?;
    Ok(array::from_fn(|axis| (input[axis], output[axis])))
}
