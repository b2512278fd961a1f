//! The composite value types of the data, model, analysis and stimulus keys.

use std::ops::RangeInclusive;

use itertools::Itertools;
use serde_json::json;

use super::error::{ParseResult, ValueError};
use super::value::{Value, ValueKind};
use super::value_type::{ValueType, build_array_schema, build_string_schema, build_union_schema};
use crate::settings::{DataSource, Dropout, STORED_SWEEP_PREFIX, StimulusSource};

pub(super) const MAX_CHANNELS: u64 = 4096;
pub(super) const MAX_FOLDS: u64 = 1000;
pub(super) const MAX_IMAGES: u64 = 100_000_000;
const MAX_LAYERS: usize = 64;
const MAX_GRATING_LEVELS: usize = 10_000;
const MAX_NAME_LENGTH: usize = 200;

impl ValueType<String> {
    /// The name of a sweep or a variant.
    pub fn name() -> Self {
        Self::new(build_string_schema(), |value| match value.parse_string()? {
            name if name.chars().count() <= MAX_NAME_LENGTH => Ok(name),
            _ => Err(value.create_error(format!("shorten the name to {MAX_NAME_LENGTH} characters"))),
        })
    }
}

impl ValueType<f64> {
    /// A dropout rate.
    pub fn rate() -> Self {
        Self::number(0.0..=0.999)
    }
}

impl ValueType<Vec<f64>> {
    /// The values of one grating parameter, with duplicates removed.
    pub fn grating_levels(range: RangeInclusive<f64>) -> Self {
        let level_list_type = ValueType::number(range).into_list(MAX_GRATING_LEVELS);
        level_list_type.map(|levels| levels.into_iter().unique_by(|level| level.to_bits()).collect())
    }
}

impl ValueType<Option<Vec<usize>>> {
    /// A list of 0-based fold indices.
    pub fn fold_list() -> Self {
        ValueType::integer(0..=MAX_FOLDS - 1).into_list(MAX_FOLDS as usize).into_optional()
    }
}

impl ValueType<Vec<Vec<usize>>> {
    /// A list of groups, each of which is a list of channel counts.
    pub fn layer_groups() -> Self {
        const SUGGESTED_FIX: &str =
            "specify a list of groups, such as [[64, 64], [128, 128]]; a max pool follows each";
        let ValueType { schema, parse, .. } = ValueType::<usize>::integer(1..=MAX_CHANNELS);
        Self::new(build_array_schema(build_array_schema(schema)), move |value| {
            let groups = value.parse_list(MAX_LAYERS, |group| match group.kind {
                ValueKind::List(_) => group.parse_list(MAX_LAYERS, &parse),
                _ => Err(group.create_error(SUGGESTED_FIX)),
            })?;
            match groups.iter().map(Vec::len).sum() {
                0..=MAX_LAYERS => Ok(groups),
                layer_count => Err(ValueError::new(
                    &value.span,
                    format!("has {layer_count} layers"),
                    format!("use at most {MAX_LAYERS}"),
                )),
            }
        })
    }
}

impl ValueType<Dropout> {
    /// One rate, or a list with one rate per layer.
    pub fn dropout() -> Self {
        let (rate_type, rate_list_type) = (ValueType::rate(), ValueType::rate().into_list(MAX_LAYERS));
        Self::new(rate_list_type.schema, move |value| match value.kind {
            ValueKind::List(_) => (rate_list_type.parse)(value).map(Dropout::PerLayer),
            _ => (rate_type.parse)(value).map(Dropout::Uniform),
        })
    }
}

impl ValueType<StimulusSource> {
    /// A number of test images, or the name or path of a stimulus set.
    pub fn stimulus_source() -> Self {
        let image_count_type = ValueType::integer(1..=MAX_IMAGES);
        Self::new(
            build_union_schema(image_count_type.schema, build_string_schema()),
            move |value| match value.kind {
                ValueKind::String(_) => value.parse_string().map(StimulusSource::Named),
                _ => (image_count_type.parse)(value).map(StimulusSource::TestImages),
            },
        )
    }
}

impl ValueType<DataSource> {
    /// A built-in data set, a stored sweep, or a path.
    pub fn data_source() -> Self {
        Self {
            schema: build_string_schema(),
            parse: Box::new(parse_data_source),
            to_json: |source| match source {
                DataSource::Cifar10 => json!("cifar10"),
                DataSource::Gratings => json!("gratings"),
                DataSource::Sweep(sweep) => json!(format!("{STORED_SWEEP_PREFIX}{sweep}")),
                DataSource::Path(path) => json!(path),
            },
        }
    }
}

fn parse_data_source(value: &Value) -> ParseResult<DataSource> {
    let text = value.parse_string()?;
    Ok(match text.to_lowercase().as_str() {
        "cifar10" | "cifar-10" => DataSource::Cifar10,
        "gratings" => DataSource::Gratings,
        _ => match text.strip_prefix(STORED_SWEEP_PREFIX) {
            Some(sweep) => DataSource::Sweep(sweep.into()),
            None => DataSource::Path(text.into()),
        },
    })
}
