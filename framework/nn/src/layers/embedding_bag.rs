//! An embedding of sets of ids, such as a user's clicks or a text's n-grams.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use crate::ops::driver;
use crate::ops::embedding::Lookup;
pub use crate::ops::embedding_bag::BagMode;
use crate::ops::embedding_bag::Bags;
use crate::params::ties;

/// PyTorch's `EmbeddingBag`: one row for each bag of ids. On the CPU, the rows of the single ids are never stored.
///
/// ```
/// use candle_lightning_nn::{self as nn, candle::*};
///
/// let layer = nn::ParamStore::new(0).build(|vb| nn::embedding_bag(100, 8, nn::BagMode::Mean, vb))?;
/// let ids = Tensor::new(&[7u32, 0, 42, 5, 7], &Device::Cpu)?;
/// let offsets = Tensor::new(&[0u32, 3], &Device::Cpu)?;
/// assert_eq!(layer.forward_bags(&ids, Some(&offsets), None)?.dims(), [2, 8]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct EmbeddingBag {
    embeddings: Tensor,
    mode: BagMode,
    padding_idx: Option<usize>,
}

impl EmbeddingBag {
    /// A layer with a table of (ids, width).
    pub fn new(embeddings: Tensor, mode: BagMode) -> Self {
        ties::note_table(&embeddings);
        Self { embeddings, mode, padding_idx: None }
    }

    /// Leaves this id out of every bag, so that bags of different sizes fit a matrix.
    pub fn padding_idx(self, id: Option<usize>) -> Self {
        Self { padding_idx: id, ..self }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        ties::note_handle(&self.embeddings);
        &self.embeddings
    }

    /// Without `offsets`, each row of the `ids` is a bag. With them the ids are a vector, in which a bag starts at each offset.
    /// A sum may have `weights` in the shape of the ids. The host reads the ids and the offsets.
    pub fn forward_bags(
        &self,
        ids: &Tensor,
        offsets: Option<&Tensor>,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let table = self.embeddings.dims();
        if table.len() != 2 || self.padding_idx.is_some_and(|id| id >= table[0]) {
            bail!(
                "embedding_bag: the table {table:?} is not (ids, width), or lacks the padding id {:?}",
                self.padding_idx
            )
        }
        if let Some(weights) = weights
            && (weights.dims() != ids.dims() || self.mode != BagMode::Sum)
        {
            bail!(
                "embedding_bag: weights need BagMode::Sum and the shape of the ids {:?}, got {:?} and {:?}",
                ids.dims(),
                self.mode,
                weights.dims()
            )
        }
        let lookup = Lookup { ids: ids.clone(), padding_idx: self.padding_idx };
        let bags = Bags::new(self.mode, &lookup, offsets, table)?;
        driver::run("embedding_bag", bags, std::iter::once(&self.embeddings).chain(weights))
    }
}

impl Module for EmbeddingBag {
    /// For ids of (bags, length).
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.forward_bags(ids, None, None)
    }
}

/// A table of `in_size` ids, drawn from the standard normal distribution.
pub fn embedding_bag(
    in_size: usize,
    out_size: usize,
    mode: BagMode,
    vb: VarBuilder,
) -> Result<EmbeddingBag> {
    let init = Init::Randn { mean: 0., stdev: 1. };
    Ok(EmbeddingBag::new(vb.get_with_hints((in_size, out_size), "weight", init)?, mode))
}
