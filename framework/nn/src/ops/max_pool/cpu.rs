use super::MaxPooling;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for MaxPooling {
    type Saved = Winners<T>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Winners<T>)> {
        Ok(self.pick_winners(&call.read(0)?, &vec![T::one(); call.inputs[0].dim(D::Minus1)?]))
    }

    fn backward(&self, won: &Winners<T>, dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        with_slice(dy.peek(), |dy| back.give(0, || won.backward(dy, |dx, _| dx.fill(T::zero()))))?
    }

    fn second_order_from(
        &self,
        winners: &Winners<T>,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        self.scatter_composed(&winners.pixels()?, dy, back)
    }

    fn footprint(&self, winners: &Winners<T>) -> Footprint {
        Footprint { saved_bytes: winners.bytes(), ..Footprint::default() }
    }
}

/// Which element won each window: what the backward pass needs.
pub(crate) struct Winners<T> {
    pooling: MaxPooling,
    channels: usize,
    /// Numbered row by row within the window; floats, so that they share the lanes of the values.
    numbers: Vec<T>,
}

/// Runs the body with the size of a window, as constants for the common sizes, whose loops then unroll.
macro_rules! with_size {
    ($rows:expr, $cols:expr, |$height:ident, $width:ident| $body:expr) => {
        match ($rows.count, $cols.count) {
            ($height @ 2, $width @ 2) => $body,
            ($height @ 3, $width @ 3) => $body,
            ($height, $width) => $body,
        }
    };
}

impl MaxPooling {
    /// The lengths of an input and an output image, and how many images a task takes.
    fn layout(&self, channels: usize) -> (usize, usize, usize) {
        let [down, across] = &self.axes;
        let x_image = down.input_len * across.input_len * channels;
        let y_image = down.windows.len() * across.windows.len() * channels;
        (x_image, y_image, parallel::items_per_task(self.batch, 2 * x_image))
    }

    /// Picks from each window the element whose product with its channel's sign is largest. As in
    /// PyTorch the first of equals wins, and a NaN makes the result NaN.
    ///
    /// The signs let a batch norm be applied after the pooling, to a fraction of the elements.
    pub fn pick_winners<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        signs: &[T],
    ) -> (Vec<T>, Winners<T>) {
        let (x_image, y_image, images) = self.layout(signs.len());
        let mut y = unfilled(self.batch * y_image);
        let mut numbers = unfilled(self.batch * y_image);
        let outputs = y.chunks_mut(images * y_image).zip(numbers.chunks_mut(images * y_image));
        parallel::for_each_part(x.chunks(images * x_image).zip(outputs), |(x, (y, numbers))| {
            let outputs = y.chunks_mut(y_image).zip(numbers.chunks_mut(y_image));
            for (x, (y, numbers)) in x.chunks(x_image).zip(outputs) {
                simd!(T, |s| self.pick(s, x, signs, &mut *y, &mut *numbers));
            }
        });

        (y, Winners { pooling: self.clone(), channels: signs.len(), numbers })
    }

    #[inline(always)]
    fn pick<T: Real, S: Simd>(
        &self,
        s: S,
        x: &[impl Element<Sum = T>],
        signs: &[T],
        y: &mut [T],
        numbers: &mut [T],
    ) {
        let channels = signs.len();
        let mut out = 0;
        let [down, across] = &self.axes;
        let line = across.input_len * channels;
        let (row_step, col_step) = (down.step * line, across.step * channels);
        for rows in &down.windows {
            for cols in &across.windows {
                let window = &x[rows.first * line + cols.first * channels..];
                with_size!(rows, cols, |height, width| spans!(s, T, channels, |at| {
                    let sign = at.load(signs);
                    let zero = Vector::zero(s);
                    let mut picked = at.load(window);
                    let mut best = picked * sign;
                    let mut winner = zero;
                    let mut number = zero;
                    let mut size = zero;
                    for row in 0..height {
                        for col in 0..width {
                            let value = at.shift(row * row_step + col * col_step).load(window);
                            let wins = best.lt(value * sign);
                            best = best.max(value * sign);
                            picked = wins.select(value, picked);
                            winner = wins.select(number, winner);
                            number = number + 1.;
                            // Only a NaN makes a sum of magnitudes NaN.
                            size = size + value.abs();
                        }
                    }
                    at.shift(out).store(y, size.eq(size).select(picked, size));
                    at.shift(out).store(numbers, winner);
                }));
                out += channels;
            }
        }
    }
}

impl<T: Real> Winners<T> {
    pub fn bytes(&self) -> usize {
        size_of_val(&self.numbers[..])
    }

    /// For each element of the result, the pixel of its image that it came from.
    fn pixels(&self) -> Result<Tensor> {
        let [down, across] = &self.pooling.axes;
        let windows = down
            .windows
            .iter()
            .flat_map(|&rows| across.windows.iter().map(move |&cols| (rows, cols)));
        let by_window = self.numbers.chunks(self.channels).zip(windows.cycle());
        let pixels = by_window.flat_map(|(numbers, (rows, cols))| {
            let numbers = numbers.iter().map(|&number| number.to_f64() as usize);
            numbers.map(move |at| {
                let row = down.position(rows, at / cols.count);
                (row * across.input_len + across.position(cols, at % cols.count)) as u32
            })
        });
        Tensor::from_iter(pixels, &Device::Cpu)
    }

    /// The gradient of the input: `dy` at the winners, on top of what `fill` writes. It is called
    /// with each image and the image's offset, so that the two passes share a cache.
    pub fn backward(&self, dy: &[T], fill: impl Fn(&mut [T], usize) + Sync) -> Vec<T> {
        let (x_image, y_image, images) = self.pooling.layout(self.channels);
        let mut dx = unfilled(self.pooling.batch * x_image);
        parallel::for_each_part(dx.chunks_mut(images * x_image).enumerate(), |(task, dx)| {
            for (image, dx) in (task * images..).zip(dx.chunks_mut(x_image)) {
                fill(dx, image * x_image);
                let dy = &dy[image * y_image..];
                let numbers = &self.numbers[image * y_image..];
                simd!(T, |s| self.scatter(s, dy, numbers, &mut *dx));
            }
        });
        dx
    }

    #[inline(always)]
    fn scatter<S: Simd>(&self, s: S, dy: &[T], numbers: &[T], dx: &mut [T]) {
        let channels = self.channels;
        let mut out = 0;
        let [down, across] = &self.pooling.axes;
        let line = across.input_len * channels;
        let (row_step, col_step) = (down.step * line, across.step * channels);
        for rows in &down.windows {
            for cols in &across.windows {
                let window = &mut dx[rows.first * line + cols.first * channels..];
                with_size!(rows, cols, |height, width| spans!(s, T, channels, |at| {
                    let gradient = at.shift(out).load(dy);
                    let winner = at.shift(out).load(numbers);
                    let zero = Vector::zero(s);
                    let mut number = zero;
                    for row in 0..height {
                        for col in 0..width {
                            let term = winner.eq(number).select(gradient, zero);
                            at.shift(row * row_step + col * col_step).add_to(window, term);
                            number = number + 1.;
                        }
                    }
                }));
                out += channels;
            }
        }
    }
}
