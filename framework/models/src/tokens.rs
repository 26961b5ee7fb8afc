use candle_lightning::candle::Tensor;
use candle_lightning::data::Padded;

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
}

impl From<&Padded> for Tokens {
    fn from(padded: &Padded) -> Self {
        Self::new(&padded.ids).with_segments(&padded.mask)
    }
}
