//! Writes results to stdout, and notes and warnings to stderr. Control characters are escaped in both.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::Context;
use mcctl_report::escape_controls_in_lines;
use serde_json::Value;

use crate::error::Result;

/// Ignores a closed pipe, as after `| head`, so that it neither stops the command nor changes its exit code.
pub fn print_line(text: impl Display) -> Result<()> {
    try_print_line(text).map(drop)
}

/// Returns false if stdout is a closed pipe.
pub fn try_print_line(text: impl Display) -> Result<bool> {
    match writeln!(io::stdout(), "{}", escape_controls_in_lines(&text.to_string())) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => Ok(result.map(|()| true).context("cannot write to stdout")?),
    }
}

/// Pretty-prints `value` to stdout.
pub fn print_json(value: &Value) -> Result<()> {
    print_line(format_args!("{value:#}"))
}

/// Prints `text` to stderr, ignoring write errors.
pub fn print_note(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", escape_controls_in_lines(&text.to_string()));
}

/// Prints `text` to stderr with a `warning:` prefix.
pub fn print_warning(text: impl Display) {
    print_note(format_args!("warning: {text}"));
}

/// Prints the path of a written report to stderr.
pub fn print_report_location(output_directory: &Path) {
    print_note(format!("\nThe report is in {}: open index.html there.", output_directory.display()));
}

/// Fails with [`ErrorKind::AlreadyExists`] instead of replacing a file.
pub fn write_new_file(path: &Path, text: &str) -> io::Result<()> {
    File::create_new(path)?.write_all(text.as_bytes())
}
