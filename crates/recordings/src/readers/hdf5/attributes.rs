//! Reads the HDF5 attributes that declare a dataset's unit, dimensions and netCDF or NWB encoding.

use std::collections::HashMap;

use hdf5_reader::group::Group;
use hdf5_reader::reference::read_object_references;
use hdf5_reader::{Attribute, Dataset};
use mcctl_formats::element::{ElementKind, ElementType};

use super::decode::{decode_numbers, get_base_name};
use crate::interpret::arrays::source::{DIMENSION_KEYS, split_dimension_names};
use crate::names::is_rate;

/// A decoded value within this fraction of the offset from zero is rounded to zero.
const OFFSET_TOLERANCE: f64 = 1e-6;
/// A dataset's HDF5 fill value marks missing data only outside this range, where it cannot be a count.
const PLAUSIBLE_COUNT_RANGE: std::ops::Range<f64> = 0.0..255.0;

/// Typed access to the attributes of a dataset or group.
pub trait Attributes {
    /// Returns the attribute `name`, or `None` if it is absent.
    fn get_attribute(&self, name: &str) -> Option<Attribute>;

    /// Returns the attribute `name` if it is a string.
    fn get_text(&self, name: &str) -> Option<String> {
        self.get_attribute(name)?.read_string().ok()
    }

    /// Returns the declared unit, or else a description that identifies the values as rates.
    fn get_unit(&self) -> Option<String> {
        let descriptions = ["long_name", "standard_name"].iter().filter_map(|name| self.get_text(name));
        let units = ["units", "unit"].iter().filter_map(|name| self.get_text(name));
        units.chain(descriptions.filter(|description| is_rate(description))).next()
    }

    /// Returns an empty vector if the attribute is absent or not numeric.
    fn get_numbers(&self, name: &str) -> Vec<f64> {
        self.get_attribute(name)
            .map_or(Vec::new(), |attribute| decode_numbers(&attribute.datatype, &attribute.raw_data))
    }

    /// Returns the first value of the attribute `name` if it is a finite number.
    fn get_number(&self, name: &str) -> Option<f64> {
        self.get_numbers(name).first().copied().filter(|number| number.is_finite())
    }
}

impl Attributes for Dataset {
    fn get_attribute(&self, name: &str) -> Option<Attribute> {
        self.attribute(name).ok()
    }
}

impl Attributes for Group {
    fn get_attribute(&self, name: &str) -> Option<Attribute> {
        self.attribute(name).ok()
    }
}

/// Replaces fill values and out-of-range values with NaN, and applies the scale and offset, in place.
pub fn apply_encoding(dataset: &Dataset, element_type: ElementType, values: &mut [f64]) {
    let fill_value = dataset
        .fill_value()
        .and_then(|fill_value| fill_value.value.as_ref())
        .map(|raw_bytes| decode_numbers(dataset.dtype(), raw_bytes));
    let mut missing_values =
        ["_FillValue", "fill_value", "missing_value"].map(|name| dataset.get_numbers(name)).concat();
    missing_values.extend(
        fill_value.into_iter().flatten().filter(|fill_value| !PLAUSIBLE_COUNT_RANGE.contains(fill_value)),
    );
    missing_values.retain(|value| !value.is_nan());
    let valid_range = dataset.get_numbers("valid_range");
    let valid_min = valid_range.first().copied().or(dataset.get_number("valid_min"));
    let valid_max = valid_range.get(1).copied().or(dataset.get_number("valid_max"));
    if !missing_values.is_empty() || valid_min.or(valid_max).is_some() {
        let is_missing = |value: f64| {
            missing_values.contains(&value)
                || valid_min.is_some_and(|min| value < min)
                || valid_max.is_some_and(|max| value > max)
        };
        values.iter_mut().filter(|value| is_missing(**value)).for_each(|value| *value = f64::NAN);
    }
    if element_type.kind == ElementKind::Signed && dataset.get_text("_Unsigned").as_deref() == Some("true") {
        let modulus = 2f64.powi(8 * element_type.byte_count as i32);
        values.iter_mut().filter(|value| **value < 0.0).for_each(|value| *value += modulus);
    }
    let (scale, offset) = match dataset.get_number("conversion") {
        Some(conversion) => (conversion, dataset.get_number("offset")),
        None => (dataset.get_number("scale_factor").unwrap_or(1.0), dataset.get_number("add_offset")),
    };
    let offset = offset.unwrap_or(0.0);
    if (scale, offset) != (1.0, 0.0) {
        for value in values {
            let decoded_value = *value * scale + offset;
            // A zero that rounds to a negative value would disable the Fano factor.
            *value = if decoded_value.abs() <= OFFSET_TOLERANCE * offset.abs() { 0.0 } else { decoded_value };
        }
    }
}

/// Returns whether `dataset` only declares a netCDF dimension, and contains no coordinates.
pub fn is_dimension_placeholder(dataset: &Dataset) -> bool {
    dataset.get_text("NAME").is_some_and(|name| name.starts_with("This is a netCDF dimension but not"))
}

/// Returns the name of each axis, or an empty vector if `dataset` declares no dimension names.
pub fn read_dimension_names(
    dataset: &Dataset,
    paths_by_address: &HashMap<u64, &str>,
    offset_size: u8,
) -> Vec<String> {
    let read_dimension_attribute = |name: &&str| {
        let names = dataset.get_attribute(name)?.read_strings().ok()?;
        let names = if names.len() == dataset.ndim() { names } else { split_dimension_names(names) };
        (names.len() == dataset.ndim()).then_some(names)
    };
    // Each axis has a list of references to its scales.
    let read_scale_names = || {
        let reference_lists = dataset.get_attribute("DIMENSION_LIST")?.raw_data;
        let get_scale_name = |reference_list: &[u8]| {
            let references = dataset.resolve_vlen_reference_bytes(reference_list, offset_size.into()).ok()?;
            Some(
                get_base_name(
                    paths_by_address.get(read_object_references(&references, offset_size).ok()?.first()?)?,
                )
                .to_owned(),
            )
        };
        Some(
            reference_lists
                .chunks(dataset.vlen_reference_size())
                .map(|reference_list| get_scale_name(reference_list).unwrap_or_default())
                .collect(),
        )
    };
    let is_scale = dataset.ndim() == 1 && dataset.get_text("CLASS").as_deref() == Some("DIMENSION_SCALE");
    let get_self_dimension = || is_scale.then(|| vec![get_base_name(dataset.name()).to_owned()]);
    DIMENSION_KEYS
        .iter()
        .find_map(read_dimension_attribute)
        .or_else(read_scale_names)
        .or_else(get_self_dimension)
        .unwrap_or_default()
}
