//! Tests that cross crates. The programs' own are in `examples/tests`.

mod autograd;
mod best;
mod callbacks;
mod calls;
mod checkpoints;
mod configuration;
mod devices;
mod equivalence;
mod failures;
mod guards;
mod hooks;
#[cfg(feature = "mpi")]
mod instances;
mod layering;
mod layers;
mod limits;
mod loader;
mod local_sgd;
mod logging;
mod optimizers;
mod outputs;
mod own_loop;
mod parity;
mod parsers;
mod pictures;
mod pipelines;
mod plans;
mod precision;
mod readers;
mod released;
mod resuming;
mod support;
mod tensor_methods;
mod updates;
mod weights;
mod workloads;
