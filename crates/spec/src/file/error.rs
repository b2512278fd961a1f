//! Errors in a sweep file.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

const MAX_QUOTED_CHARACTERS: usize = 160;

/// An error in a sweep file, with its location and a suggested fix.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigError {
    pub file_path: PathBuf,
    /// The 1-based number and the text of the line, or `None` if the file does not set the key.
    pub line: Option<(usize, String)>,
    pub problem: String,
    pub suggested_fix: String,
}

/// A [`ConfigError`] whose byte span has not yet been resolved to a line.
#[derive(Debug)]
pub(super) struct ValueError {
    pub span: Option<Range<usize>>,
    pub problem: String,
    pub suggested_fix: String,
}

pub(super) type ParseResult<T> = Result<T, ValueError>;

impl ValueError {
    pub fn new(span: &Range<usize>, problem: impl Into<String>, suggested_fix: impl Into<String>) -> Self {
        Self { span: Some(span.clone()), problem: problem.into(), suggested_fix: suggested_fix.into() }
    }

    /// Prefixes a problem such as `cannot be 1.5` with the name of its key.
    pub fn with_key(self, key: &str) -> Self {
        Self { problem: format!("`{key}` {}", self.problem), ..self }
    }

    /// Resolves the span in `source_text`, which is the contents of the file at `file_path`.
    pub fn into_config_error(self, file_path: &Path, source_text: &str) -> ConfigError {
        let line = self.span.map(|span| {
            let line_index = source_text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
            let line = source_text.lines().nth(line_index).unwrap_or_default();
            let characters = line.trim().chars().filter(|&character| character != '\u{feff}');
            (line_index + 1, characters.take(MAX_QUOTED_CHARACTERS).collect())
        });
        ConfigError {
            file_path: file_path.to_owned(),
            line,
            problem: self.problem,
            suggested_fix: self.suggested_fix,
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { file_path: file, line, problem, suggested_fix: fix } = self;
        match line {
            Some((line_number, line_text)) => {
                write!(
                    formatter,
                    "{}, line {line_number}: {problem}\n  {line_number} | {line_text}",
                    file.display()
                )?;
            }
            None => write!(formatter, "{}: {problem}", file.display())?,
        }
        write!(formatter, "\n  fix: {fix}")
    }
}

impl std::error::Error for ConfigError {}
