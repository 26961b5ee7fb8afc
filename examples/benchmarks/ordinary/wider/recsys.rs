//! A recommender with large tables, as in DLRM.

use super::*;

/// Those of each table.
pub fn rows(name: &str) -> usize {
    if name.starts_with("recsys-1m") { 1_000_000 } else { 200_000 }
}

pub struct Recsys {
    f: Calls,
    tables: Vec<nn::Embedding>,
    bottom: [nn::Linear; 2],
    top: [nn::Linear; 3],
    pairs: Tensor,
}

impl Recsys {
    pub fn new(f: Calls, rows: usize, vb: VarBuilder) -> R<Self> {
        let fc = |i, o, name: &str| nn::linear(i, o, vb.pp(name));
        Ok(Self {
            f,
            tables: (0..4)
                .map(|i| nn::embedding(rows, 32, vb.pp("tables").pp(i)))
                .collect::<R<_>>()?,
            bottom: [fc(13, 128, "b1")?, fc(128, 32, "b2")?],
            top: [fc(42, 256, "t1")?, fc(256, 128, "t2")?, fc(128, 1, "t3")?],
            pairs: Tensor::from_iter((0..5u32).flat_map(|i| (0..i).map(move |j| 5 * i + j)), CPU)?,
        })
    }

    /// Each row of `ids` has an id for each table, and then the label.
    pub fn loss(&self, dense: &Tensor, ids: &Tensor) -> R<Tensor> {
        let f = self.f;
        let dense = f.relu(&f.relu(&dense.apply(&self.bottom[0])?)?.apply(&self.bottom[1])?)?;
        let mut fields = vec![dense.clone()];
        for (i, table) in self.tables.iter().enumerate() {
            fields.push(ids.i((.., i))?.apply(table)?);
        }
        let fields = Tensor::stack(&fields, 1)?;
        let products =
            f.matmul(&fields, &fields.t()?)?.flatten_from(1)?.index_select(&self.pairs, 1)?;
        let h = f.relu(&Tensor::cat(&[dense, products], 1)?.apply(&self.top[0])?)?;
        let logits = f.relu(&h.apply(&self.top[1])?)?.apply(&self.top[2])?.squeeze(1)?;
        nn::loss::binary_cross_entropy_with_logit(
            &logits,
            &ids.i((.., 4))?.to_dtype(logits.dtype())?,
        )
    }
}
