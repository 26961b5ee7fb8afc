use candle_lightning::Result;
use candle_lightning::candle::{self, D, DType, Device, Tensor};
use candle_lightning::data::Padded;
use candle_lightning::nn::{Embedding, device, ops};

/// A batch of token ids, as encoders and decoders take it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tokens {
    /// (rows, tokens) of any integer type.
    pub ids: Tensor,
    /// See [`Self::with_segments`].
    pub segments: Option<Tensor>,
}

impl Tokens {
    /// Rows that are each one text, without padding.
    pub fn new(ids: &Tensor) -> Self {
        Self { ids: ids.clone(), segments: None }
    }

    /// Numbers the texts in each row from 1, with 0 at padding. A tokenizer's attention mask is that for
    /// rows of one text.
    ///
    /// To a decoder each text is a document of its own: attention and positions stop at its edges. It
    /// reads the numbers on the host. To an encoder, texts 1 and 2 are a pair.
    pub fn with_segments(self, segments: &Tensor) -> Self {
        Self { segments: Some(segments.clone()), ..self }
    }

    /// The ids of each row, if each is one text that only padding follows, and there is any padding.
    pub(crate) fn without_padding(&self) -> Result<Option<Vec<Vec<u32>>>> {
        let segments = self.segments.as_ref().filter(|all| all.shape() == self.ids.shape());
        let Some(segments) = segments.filter(|all| all.rank() == 2) else { return Ok(None) };
        let rows = |tensor: &Tensor| tensor.to_dtype(DType::U32)?.to_vec2::<u32>();
        let (mut texts, mut has_padding) = (rows(&self.ids)?, false);
        for (text, segments) in texts.iter_mut().zip(rows(segments)?) {
            let len = segments.iter().take_while(|&&segment| segment == 1).count();
            if len == 0 || segments[len..].iter().any(|&segment| segment != 0) {
                return Ok(None);
            }
            has_padding |= len < text.len();
            text.truncate(len);
        }
        Ok(has_padding.then_some(texts))
    }

    /// Adds up a number for each token over each text of a row: from (rows, tokens) to (rows, texts).
    pub fn sums_by_document(&self, numbers: &Tensor) -> Result<Tensor> {
        let Some(segments) = &self.segments else { return Ok(numbers.sum_keepdim(1)?) };
        let segments = segments.to_device(&Device::Cpu)?.to_dtype(DType::U32)?;
        let documents =
            Tensor::arange(1, segments.max_all()?.to_scalar::<u32>()? + 1, &Device::Cpu)?;
        let belongs = segments.unsqueeze(1)?.broadcast_eq(&documents.unsqueeze(1)?)?;
        let belongs = device::moved(&belongs.to_dtype(numbers.dtype())?, numbers.device())?;
        Ok(numbers.unsqueeze(1)?.broadcast_mul(&belongs)?.sum(2)?)
    }
}

impl From<&Padded> for Tokens {
    fn from(padded: &Padded) -> Self {
        Self::new(&padded.ids).with_segments(&padded.mask)
    }
}

/// For each of the `indices`, which may be on the host, a vector along the last axis of `x`. They count through all other axes.
pub(crate) fn rows_at(x: &Tensor, indices: &Tensor) -> candle::Result<Tensor> {
    let width = x.dim(D::Minus1)?;
    indices.apply(&Embedding::new(ops::reshape(x, ((), width))?, width))
}
