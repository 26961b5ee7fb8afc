use super::{Combine, Rows, Scatter};
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Scatter {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        Ok((self.combined(&call.read_wide(0)?, &call.read_wide(1)?), ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let dy = dy.into_vec::<T>()?;
        let [of_base, of_source] = if self.chooses() {
            self.gradients(&back.read_wide(0)?, &back.read_wide(1)?, dy)
        } else {
            self.gradients(&[], &[], dy)
        };
        back.give(0, || of_base)?;
        back.give(1, || of_source)
    }
}

impl Rows {
    /// Calls `f` with the place in the base of each row of the source, and with its own.
    #[inline(always)]
    fn for_each(&self, mut f: impl FnMut(usize, usize)) {
        for (row, &target) in self.targets.iter().enumerate() {
            f(target as usize * self.width, row * self.width);
        }
    }

    /// Calls `f` on each element of the base's shape whose row gets any, with how many that gets.
    fn change_reached<T>(&self, values: &mut [T], f: impl Fn(&mut T, u32)) {
        let rows = values.chunks_exact_mut(self.width.max(1)).zip(&self.counts);
        for (row, &count) in rows.filter(|(_, count)| **count > 0) {
            row.iter_mut().for_each(|value| f(value, count));
        }
    }

    #[inline(always)]
    fn fold<T: Real>(&self, y: &mut [T], source: &[T], f: impl Fn(T, T) -> T) {
        simd!(T, |_s| self.for_each(
            #[inline(always)]
            |target, own| {
                for (y, &x) in
                    y[target..][..self.width].iter_mut().zip(&source[own..][..self.width])
                {
                    *y = f(*y, x);
                }
            }
        ));
    }

    /// For each element of the source, that of the `values` at its place in the base.
    fn gathered<T: Real>(&self, values: &[T]) -> Vec<T> {
        let width = self.width;
        let mut gathered = unfilled(self.targets.len() * width);
        for_row_runs(&mut gathered, (width, 1), |first, run| {
            simd!(T, |_s| for (row, &target) in
                run.chunks_exact_mut(width).zip(&self.targets[first..])
            {
                match row {
                    [one] => *one = values[target as usize],
                    _ => row.copy_from_slice(&values[target as usize * width..][..width]),
                }
            });
        });
        gathered
    }
}

impl Scatter {
    fn combined<T: Real>(&self, base: &[T], source: &[T]) -> Vec<T> {
        let (rows, mut y) = (&self.rows, elementwise::copy(base));
        if !self.include_self {
            let neutral = match self.combine {
                Combine::Sum | Combine::Mean => T::zero(),
                Combine::Max => T::neg_infinity(),
                Combine::Min => T::infinity(),
            };
            rows.change_reached(&mut y, |y, _| *y = neutral);
        }
        match self.combine {
            Combine::Sum | Combine::Mean => rows.fold(&mut y, source, |y, x| y + x),
            Combine::Max => {
                rows.fold(&mut y, source, |y, x| if (x > y) | x.is_nan() { x } else { y })
            }
            Combine::Min => {
                rows.fold(&mut y, source, |y, x| if (x < y) | x.is_nan() { x } else { y })
            }
        }
        self.average(&mut y);
        y
    }

    fn average<T: Real>(&self, sums: &mut [T]) {
        if self.combine == Combine::Mean {
            let terms = |count| T::from_f64(f64::from(count + u32::from(self.include_self)));
            self.rows.change_reached(sums, |sum, count| *sum /= terms(count));
        }
    }

    /// Those of the `base` and the `source`, whose values matter only to one that [chooses](Self::chooses).
    pub(super) fn gradients<T: Real>(
        &self,
        base: &[T],
        source: &[T],
        mut dy: Vec<T>,
    ) -> [Vec<T>; 2] {
        let rows = &self.rows;
        if !self.chooses() {
            self.average(&mut dy);
            let of_source = rows.gathered(&dy);
            self.leave_out_base(&mut dy);
            return [dy, of_source];
        }
        // Each is first 1 where it has won, and 0 elsewhere.
        let has_won = |y: T, x: T| if (x == y) | x.is_nan() { T::one() } else { T::zero() };
        let mut of_base = self.combined(base, source);
        let mut of_source = rows.gathered(&of_base);
        elementwise::combine(&mut of_source, source, has_won);
        elementwise::combine(&mut of_base, base, has_won);
        self.leave_out_base(&mut of_base);

        let mut winners = of_base.clone();
        rows.fold(&mut winners, &of_source, |count, wins| count + wins);
        elementwise::combine(&mut dy, &winners, |dy, count| dy / count);
        let if_won = |wins: T, share: T| if wins == T::zero() { wins } else { share };
        elementwise::combine(&mut of_source, &rows.gathered(&dy), if_won);
        elementwise::combine(&mut of_base, &dy, if_won);
        [of_base, of_source]
    }

    fn leave_out_base<T: Real>(&self, of_base: &mut [T]) {
        if !self.include_self {
            self.rows.change_reached(of_base, |value, _| *value = T::zero());
        }
    }
}
