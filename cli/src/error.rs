//! Maps errors to exit codes.

use mcctl_store::OutputConflict;

const FAILURE_EXIT_CODE: u8 = 1;
pub const INVALID_INPUT_EXIT_CODE: u8 = 2;

pub type Result<T> = std::result::Result<T, CommandError>;

/// An error and the exit code that reports it.
pub struct CommandError {
    pub cause: anyhow::Error,
    pub exit_code: u8,
}

impl CommandError {
    fn new(is_invalid_input: bool, cause: impl Into<anyhow::Error>) -> Self {
        let exit_code = if is_invalid_input { INVALID_INPUT_EXIT_CODE } else { FAILURE_EXIT_CODE };
        Self { cause: cause.into(), exit_code }
    }

    pub fn from_invalid_input(cause: anyhow::Error) -> Self {
        Self::new(true, cause)
    }
}

impl From<mcctl_client::Error> for CommandError {
    fn from(error: mcctl_client::Error) -> Self {
        Self::new(error.is_invalid_input(), error)
    }
}

impl From<mcctl_analysis::Error> for CommandError {
    fn from(error: mcctl_analysis::Error) -> Self {
        Self::new(error.is_invalid_input(), error)
    }
}

impl From<anyhow::Error> for CommandError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(error.is::<OutputConflict>(), error)
    }
}

impl From<std::io::Error> for CommandError {
    fn from(error: std::io::Error) -> Self {
        Self::new(false, error)
    }
}
