//! Tests that need a CUDA device. They pass on a real one and on the stand-in, where some check more.

mod capabilities;
mod counts;
mod devices;
mod failures;
mod gpu;
#[cfg(feature = "mpi")]
mod instances;
mod models;
#[path = "../../suite/published/networks.rs"]
mod networks;
#[path = "../../suite/published/objectives.rs"]
mod objectives;
mod ops;
mod optimizers;
#[path = "../../../examples/benchmarks/ordinary/models.rs"]
#[rustfmt::skip]
mod ordinary;
mod planted;
#[path = "../../suite/research/portable.rs"]
mod portable;
mod precision;
mod projects;
mod published;
#[path = "../../suite/recommender.rs"]
mod recommender;
#[path = "../../suite/sharded.rs"]
mod sharded;
mod shards;
mod sparse;
mod state;
#[path = "../../suite/stateful.rs"]
#[allow(dead_code, reason = "the other suite uses the rest")]
mod stateful;
#[path = "../../suite/support.rs"]
#[allow(dead_code, reason = "the other suite uses the rest")]
mod support;
#[path = "../../suite/research/twins.rs"]
mod twins;
mod workloads;
