//! How a program ends.

use std::process::ExitCode;

use crate::{Result, console};

/// For `main` to return: prints any error, and gives its [exit code](crate::Error::exit_code). A `main` that returns
/// the `Result` itself exits with 1 whatever the error, also after Ctrl-C.
pub fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::error(&error);
            ExitCode::from(error.exit_code())
        }
    }
}
