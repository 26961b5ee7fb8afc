//! The example programs, run as users run them.

mod command_line;
mod data;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod faults;
mod finetuning;
mod hub;
mod inputs;
#[cfg(feature = "mpi")]
mod instances;
#[cfg(unix)]
mod interruptions;
mod language;
mod sharing;
mod support;
mod tasks;
#[cfg(unix)]
mod warnings;
mod workloads;
