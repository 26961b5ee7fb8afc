//! The example programs, run as users run them.

mod adapted_classifier;
mod adapters;
mod chats;
mod command_line;
#[cfg(target_os = "linux")]
mod damage;
mod data;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod faults;
mod finetuning;
mod honest_scores;
mod hub;
mod inputs;
#[cfg(feature = "mpi")]
mod instances;
#[cfg(unix)]
mod interruptions;
mod language;
mod own_files;
mod post_training;
mod provenance;
mod saved_data;
mod sharing;
mod stored_runs;
mod support;
mod tasks;
#[cfg(unix)]
mod warnings;
mod workloads;
