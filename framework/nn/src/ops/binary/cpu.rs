use super::{Binary, Fetch, Operator, Partial};
use crate::backend::cpu::broadcast::{self, Formula};
use crate::backend::host::with_strided;
use crate::ops::prelude::cpu::*;
use crate::ops::sum::sum_gradient_to;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Binary {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let wide = |input| call.prepare(input, |x| dense(x, T::DTYPE));
        let mut y = unfilled(self.shape.elem_count());
        apply(self.operator, (&mut y, self.shape.dims()), [wide(0)?, wide(1)?])?;
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        // The gradient of a repeated operand is summed first, so that the other can reuse the memory of `dy`.
        let is_repeated = back.shape(0).elem_count() < self.shape.elem_count();
        let [first, last] = if is_repeated || !back.wants(0) { [0, 1] } else { [1, 0] };
        self.give::<T, E>(first, dy.clone(), back)?;
        self.give::<T, E>(last, dy, back)
    }
}

impl Binary {
    fn give<T: Real, E: Element<Sum = T>>(
        &self,
        input: usize,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        if !back.wants(input) {
            return Ok(());
        }
        let (own, other) =
            (|| Ok(back.tensor(input).clone()), || Ok(back.tensor(1 - input).clone()));
        let terms = self.operator.partial(input).scale::<T>(&own, &other, dy)?;
        let gradient = sum_gradient_to(terms, back.shape(input));
        back.pass_on(input, || gradient)
    }
}

fn apply<T: Real>(
    formula: impl Formula<2>,
    out: (&mut [T], &[usize]),
    [a, b]: [&Tensor; 2],
) -> Result<()> {
    with_strided(a, |a| with_strided(b, |b| broadcast::apply(formula, out, [a, b])))?
}

/// `x` without the axes along which it is broadcast, contiguous.
fn compact(x: Tensor, dtype: DType) -> Result<Tensor> {
    let mut x = x.detach();
    for axis in 0..x.rank() {
        if x.stride()[axis] == 0 && x.dims()[axis] > 1 {
            x = x.narrow(axis, 0, 1)?;
        }
    }
    dense(&x, dtype)
}

impl Partial {
    /// `dy` times this derivative, in the memory of `dy` if nothing else uses that.
    pub fn scale<T: Real>(self, own: Fetch, other: Fetch, dy: Gradient) -> Result<Gradient> {
        if self == Self::Term {
            return Ok(dy);
        }
        if self == Self::Subtrahend {
            return dy.update(|dy| elementwise::transform(dy, |dy: T| -dy));
        }
        let (shape, other) = (dy.shape().clone(), compact(other()?, T::DTYPE)?);
        if !self.reads_own() && !dy.is_exclusive() {
            let operator = if self == Self::Factor { Operator::Mul } else { Operator::Div };
            let mut dx = unfilled::<T>(shape.elem_count());
            let dy = compact(dy.peek().clone(), T::DTYPE)?;
            apply(operator, (&mut dx, shape.dims()), [&dy, &other])?;
            return Gradient::from_vec(dx, shape);
        }
        let own = if self.reads_own() { compact(own()?, T::DTYPE)? } else { other.clone() };
        let mut dx = dy.into_vec::<T>()?;
        apply(self, (&mut dx, shape.dims()), [&own, &other])?;
        Gradient::from_vec(dx, shape)
    }
}

impl Formula<2> for Operator {
    #[inline(always)]
    fn evaluate<T: Real, S: Simd>(
        self,
        _: impl FnOnce() -> Vector<T, S>,
        [a, b]: [Vector<T, S>; 2],
    ) -> Vector<T, S> {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Maximum => a.max_or_nan(b),
            Self::Minimum => -(-a).max_or_nan(-b),
        }
    }
}

impl Formula<2> for Partial {
    #[inline(always)]
    fn evaluate<T: Real, S: Simd>(
        self,
        dy: impl FnOnce() -> Vector<T, S>,
        [own, other]: [Vector<T, S>; 2],
    ) -> Vector<T, S> {
        let dy = dy();
        let unless_tied = own.eq(other).select(dy * 0.5, dy);
        match self {
            Self::Term => dy,
            Self::Subtrahend => -dy,
            Self::Factor => dy * other,
            Self::Dividend => dy / other,
            Self::Divisor => -dy * (other / own / own),
            Self::Larger => own.lt(other).select(dy.of(0.), unless_tied),
            Self::Smaller => other.lt(own).select(dy.of(0.), unless_tied),
        }
    }
}
