//! The kinds of task.

use std::fmt;

use serde::{Serialize, Serializer};

/// Training, or one of the analyses. It is displayed and serialized as [`TaskKind::as_str`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TaskKind {
    Training,
    Variability,
    Population,
    Accuracy,
    Shuffle,
    Saturation,
}

impl TaskKind {
    /// Every kind except [`Self::Training`].
    pub const ANALYSES: [Self; 5] =
        [Self::Variability, Self::Population, Self::Accuracy, Self::Shuffle, Self::Saturation];

    /// Returns the name in messages and JSON output. An analysis's name is also its table in the sweep file.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Training => "training",
            Self::Variability => "variability",
            Self::Population => "population",
            Self::Accuracy => "accuracy",
            Self::Shuffle => "shuffle",
            Self::Saturation => "saturation",
        }
    }
}

impl fmt::Display for TaskKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl Serialize for TaskKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}
