//! The error type of this crate, and the checks for cancellation and invalid labels.

/// The cancellation callback. A fit polls it many times per second, and returns [`DecodingError::Cancelled`] once it
/// returns true.
pub type IsCancelledFn<'a> = &'a (dyn Fn() -> bool + Sync);

/// An error in fitting or evaluating a decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodingError {
    #[error("the fit was cancelled")]
    Cancelled,
    #[error("cannot decode the responses: a value is infinite or NaN")]
    NotFinite,
    #[error("cannot fit a decoder: the training set requires at least one image with one trial")]
    NoTrials,
    #[error("unexpected shape of the responses: expected (trials, neurons) = {expected:?}, got {actual:?}")]
    ShapeMismatch { expected: (usize, usize), actual: (usize, usize) },
    #[error("label {label} is out of range for {class_count} classes")]
    LabelOutOfRange { label: usize, class_count: usize },
    #[error("neuron index {neuron} is out of range for {neuron_count} neurons")]
    NeuronOutOfRange { neuron: usize, neuron_count: usize },
}

pub(crate) type Result<T> = std::result::Result<T, DecodingError>;

pub(crate) fn check_cancelled(is_cancelled: IsCancelledFn) -> Result<()> {
    if is_cancelled() { Err(DecodingError::Cancelled) } else { Ok(()) }
}

pub(crate) fn check_label(label: usize, class_count: usize) -> Result<()> {
    if label < class_count { Ok(()) } else { Err(DecodingError::LabelOutOfRange { label, class_count }) }
}
