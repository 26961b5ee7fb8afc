//! A model's tensors: the seeded store behind its `VarBuilder`, and the sums of their gradients.

pub(crate) mod adapters;
mod buffer;
mod building;
pub mod frozen;
pub(crate) mod gradients;
pub mod init;
pub(crate) mod parameter;
mod pretrained;
pub(crate) mod replicas;
mod request;
mod resize;
pub(crate) mod sharding;
mod store;
pub(crate) mod ties;

pub(crate) use buffer::buffer_of_kind;
pub use buffer::{BufferKind, buffer, replica_buffer, snapshot};
pub use gradients::Gradients;
pub use parameter::Parameter;
pub use pretrained::{Role, Stored};
pub use request::Layout;
pub(crate) use request::{Request, get_starting_from, starting_from};
pub use resize::resizing_vocabulary;
pub use store::ParamStore;
