//! The example programs, run as users run them.

mod command_line;
mod data;
mod finetuning;
mod hub;
#[cfg(feature = "mpi")]
mod instances;
#[cfg(unix)]
mod interruptions;
mod support;
mod workloads;
