//! The optional GPU optimizations, each of which has an unfused fallback.

/// A GPU optimization. It is enabled only if its self-test matches the unfused output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastPath {
    /// Generates noise masks with one kernel.
    Masks,
    /// In sampling, fuses all operations between two convolutions.
    Epilogue,
    /// In sampling, also fuses the convolution. Needs bf16 and a Hopper GPU.
    Convolution,
    /// In training, fuses all operations between two convolutions, and their backward pass.
    Norm,
    /// Fuses L2 regularization and the Adam update.
    Adam,
    /// Replays a training step as a CUDA graph.
    Graphs,
}

/// A bit set of [`FastPath`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FastPathSet(u8);

impl FastPath {
    /// All fast paths, in self-test order: later ones depend on earlier ones.
    pub const ALL: [Self; 6] =
        [Self::Masks, Self::Epilogue, Self::Convolution, Self::Norm, Self::Adam, Self::Graphs];

    /// Returns the name that `MCCTL_PLAIN` and `mcctl workers --json` use.
    pub fn as_str(self) -> &'static str {
        ["masks", "epilogue", "convolution", "norm", "adam", "graphs"][self as usize]
    }

    /// Logs the first line of `error`, which omits libtorch's backtrace.
    pub(crate) fn log_fallback(self, error: &anyhow::Error) {
        let error_message = format!("{error:#}");
        tracing::warn!(
            "disabling the fast path `{}`, and falling back to the unfused path: {}",
            self.as_str(),
            error_message.lines().next().unwrap_or_default()
        );
    }
}

impl FastPathSet {
    /// Returns whether `fast_path` is in the set.
    pub fn contains(self, fast_path: FastPath) -> bool {
        self.0 >> fast_path as u8 & 1 == 1
    }

    /// Returns the set with `fast_path` added.
    pub fn with(self, fast_path: FastPath) -> Self {
        Self(self.0 | 1 << fast_path as u8)
    }

    /// Returns the set with `fast_path` removed.
    pub fn without(self, fast_path: FastPath) -> Self {
        Self(self.0 & !(1 << fast_path as u8))
    }

    /// Returns the names of the contained fast paths, in the order of [`FastPath::ALL`].
    pub fn to_names(self) -> Vec<String> {
        FastPath::ALL
            .into_iter()
            .filter(|&fast_path| self.contains(fast_path))
            .map(|fast_path| fast_path.as_str().into())
            .collect()
    }
}
