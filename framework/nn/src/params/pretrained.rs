//! Values for a model to start from, which stay in their file until it asks for them.

use std::fmt;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

/// Where a stored tensor comes from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// A published model.
    Published,
    /// It was trained beside published ones, as an adapter or a head is. It becomes a parameter even inside
    /// [`hold`](crate::frozen::hold).
    Trained,
    /// A trained factor of an adapter, which its layer turns if that has its weight the other way round.
    Factor {
        /// Whether it is (inputs, outputs).
        is_transposed: bool,
    },
}

/// A tensor that can be read.
#[derive(Clone)]
pub struct Stored {
    read: Arc<dyn Fn() -> Result<Tensor> + Send + Sync>,
    role: Role,
}

impl Stored {
    /// A published tensor that `read` fetches.
    pub fn new(read: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { read: Arc::new(read), role: Role::Published }
    }

    /// The same values in another `role`.
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Where it comes from.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether it is of a published model.
    pub fn is_published(&self) -> bool {
        self.role == Role::Published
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
        f.debug_struct("Stored").field("role", &self.role).finish_non_exhaustive()
    }
}
