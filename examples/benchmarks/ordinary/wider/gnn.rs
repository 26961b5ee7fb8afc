//! Graph attention.

use super::*;

pub const NODES: usize = 5_000;
pub const EDGES: usize = 40_000;

struct GraphAttention {
    lin: nn::Linear,
    att_src: Tensor,
    att_dst: Tensor,
}

impl GraphAttention {
    fn new(vb: VarBuilder) -> R<Self> {
        let init = nn::Init::Randn { mean: 0., stdev: 0.3 };
        Ok(Self {
            lin: nn::linear(64, 64, vb.pp("lin"))?,
            att_src: vb.get_with_hints((4, 16), "att_src", init)?,
            att_dst: vb.get_with_hints((4, 16), "att_dst", init)?,
        })
    }

    fn forward(&self, f: Calls, x: &Tensor, src: &Tensor, dst: &Tensor) -> R<Tensor> {
        let h = x.apply(&self.lin)?.reshape((NODES, 4, 16))?;
        let score = |att, ends| f.rows(&f.sum(&f.mul(&h, att)?, 2)?, ends);
        let e = ops::leaky_relu(
            &f.add(&score(&self.att_src, src)?, &score(&self.att_dst, dst)?)?,
            0.2,
        )?;
        let alpha = ops::segment_softmax(&e, dst, NODES)?;
        let messages = f.mul(&f.rows(&h, src)?, &alpha.unsqueeze(2)?)?;
        f.add_rows(&h.zeros_like()?, dst, &messages)?.flatten_from(1)
    }
}

pub struct Gnn(Calls, [GraphAttention; 2], nn::Linear);

impl Gnn {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        let layer = |i| GraphAttention::new(vb.pp("layers").pp(i));
        Ok(Self(f, [layer(0)?, layer(1)?], nn::linear(64, 7, vb.pp("head"))?))
    }

    /// `graph` holds the edges' sources, their destinations, and the nodes' labels.
    pub fn loss(&self, x: &Tensor, graph: &Tensor) -> R<Tensor> {
        let (src, dst) = (graph.i(..EDGES)?, graph.i(EDGES..2 * EDGES)?);
        let mut h = x.clone();
        for layer in &self.1 {
            h = self.0.elu(&layer.forward(self.0, &h, &src, &dst)?)?;
        }
        nn::loss::cross_entropy(&h.apply(&self.2)?, &graph.i(2 * EDGES..)?)
    }
}
