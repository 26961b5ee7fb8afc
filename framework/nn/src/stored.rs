//! Values for a model to start from, which stay in their file until it asks for them.

use std::fmt;
use std::sync::Arc;

use candle_core::{Result, Tensor};

/// A tensor that can be read.
#[derive(Clone)]
pub struct Stored {
    read: Arc<dyn Fn() -> Result<Tensor> + Send + Sync>,
    is_published: bool,
}

impl Stored {
    /// A published tensor that `read` fetches.
    pub fn new(read: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { read: Arc::new(read), is_published: true }
    }

    /// Marks it as one that was trained beside published ones, such as an adapter or a head. It then
    /// becomes a parameter even inside [`hold`](crate::frozen::hold).
    pub fn trained(self) -> Self {
        Self { is_published: false, ..self }
    }

    /// False if it is marked as [trained](Self::trained).
    pub fn is_published(&self) -> bool {
        self.is_published
    }

    /// Its values.
    pub fn read(&self) -> Result<Tensor> {
        (self.read)()
    }
}

impl From<Tensor> for Stored {
    fn from(values: Tensor) -> Self {
        Self::new(move || Ok(values.clone()))
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Stored").field("is_published", &self.is_published).finish_non_exhaustive()
    }
}
