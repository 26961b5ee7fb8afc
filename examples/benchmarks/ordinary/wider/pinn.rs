//! A network that learns a differential equation.

use super::*;

pub struct Pinn(Calls, Vec<nn::Linear>, nn::Linear);

impl Pinn {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        let layer = |i| nn::linear(if i == 0 { 2 } else { 64 }, 64, vb.pp("layers").pp(i));
        Ok(Self(f, (0..4).map(layer).collect::<R<_>>()?, nn::linear(64, 1, vb.pp("head"))?))
    }

    fn u(&self, points: &Tensor) -> R<Tensor> {
        self.1
            .iter()
            .try_fold(points.clone(), |h, layer| self.0.tanh(&h.apply(layer)?))?
            .apply(&self.2)?
            .squeeze(1)
    }

    /// Burgers' equation at the points `inner`, and u = -sin(πx) at `initial`. Both are rows of (x, t).
    pub fn loss(&self, inner: &Tensor, initial: &Tensor) -> R<Tensor> {
        let inner = requires_grad(inner)?;
        let u = self.u(&inner)?;
        let [first] = Grad::of(&u).create_graph(true).wrt([&inner])?;
        let (u_x, u_t) = (first.i((.., 0))?, first.i((.., 1))?);
        let [second] = Grad::of(&u_x).create_graph(true).wrt([&inner])?;
        let residual = ((u_t + (u * u_x)?)? - (second.i((.., 0))? * 0.5)?)?;
        let wanted = (initial.i((.., 0))? * -std::f64::consts::PI)?.sin()?;
        (residual.sqr()?.mean_all()? * 10.)? + nn::loss::mse(&self.u(initial)?, &wanted)?
    }
}
