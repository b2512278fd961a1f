//! Data augmentation of training images: `train.augment`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The bounds of a random affine transform, which is sampled for each training image in each epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Augmentation {
    /// Whether half of the images are mirrored left to right.
    pub flip: bool,
    /// The maximum rotation, in degrees.
    pub rotation: f64,
    /// The maximum shift along each axis, as a fraction of the image size along that axis.
    pub shift: f64,
}

/// The unresolved value of `train.augment`. A field that is `None` resolves to the data set's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct AugmentSetting {
    pub flip: Option<bool>,
    pub rotation: Option<f64>,
    pub shift: Option<f64>,
}

impl Augmentation {
    /// The paper's augmentation: `augment = true`.
    pub const PAPER: Self = Self { flip: true, rotation: 15.0, shift: 0.1 };
    /// No augmentation: `augment = false`.
    pub const NONE: Self = Self { flip: false, rotation: 0.0, shift: 0.0 };

    /// The serde default, for a stored training config or plan without an `augmentation` field.
    pub(crate) fn paper() -> Self {
        Self::PAPER
    }

    pub(crate) fn is_paper(&self) -> bool {
        *self == Self::PAPER
    }
}

impl fmt::Display for Augmentation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { flip, rotation, shift } = *self;
        let transform_descriptions = [
            (rotation > 0.0).then(|| format!("rotations within {rotation}°")),
            // As `f32`, so that 0.07 is not 7.000000000000001%.
            (shift > 0.0).then(|| format!("shifts within {}%", (100.0 * shift) as f32)),
            flip.then(|| "horizontal flips".into()),
        ];
        let transform_descriptions = Vec::from_iter(transform_descriptions.into_iter().flatten());
        if transform_descriptions.is_empty() {
            formatter.write_str("none")
        } else {
            formatter.write_str(&transform_descriptions.join(", "))
        }
    }
}

impl From<Augmentation> for AugmentSetting {
    fn from(Augmentation { flip, rotation, shift }: Augmentation) -> Self {
        Self { flip: Some(flip), rotation: Some(rotation), shift: Some(shift) }
    }
}

impl AugmentSetting {
    /// Fills the unset fields from `default`.
    pub fn resolve(self, default: Augmentation) -> Augmentation {
        Augmentation {
            flip: self.flip.unwrap_or(default.flip),
            rotation: self.rotation.unwrap_or(default.rotation),
            shift: self.shift.unwrap_or(default.shift),
        }
    }

    /// Returns the sweep file syntax: `true`, `false` or an object, or null if no field is set.
    pub(crate) fn to_json(self) -> serde_json::Value {
        match self {
            _ if self == Self::default() => serde_json::Value::Null,
            _ if self == Augmentation::PAPER.into() => true.into(),
            _ if self == Augmentation::NONE.into() => false.into(),
            _ => serde_json::json!(self),
        }
    }
}
