//! Parses numbers that use either a point or a comma as the decimal mark.

use anyhow::{Result, bail};

const MISSING_VALUE_TOKENS: [&str; 13] =
    ["", "nan", "-nan", "na", "n/a", "#n/a", "#na", "<na>", "null", "none", "<missing>", "<undefined>", "-"];

/// Returns whether `cell` is empty or a missing-value token, such as `NaN`, `NA` or `#N/A`, in any letter case.
pub fn is_missing(cell: &str) -> bool {
    !cell.starts_with(|c: char| c.is_ascii_digit())
        && MISSING_VALUE_TOKENS.iter().any(|token| cell.eq_ignore_ascii_case(token))
}

/// Parses `cell` with `decimal_mark`. Any other separator must delimit groups of three digits.
fn parse_with_decimal_mark(cell: &str, decimal_mark: char) -> Option<f64> {
    if decimal_mark == '.'
        && let Ok(value) = cell.parse()
    {
        return Some(value);
    }
    let cell = cell.replace('\u{2212}', "-");
    let (integer_part, fraction) = cell.split_once(decimal_mark).unwrap_or((&cell, ""));
    let is_group_separator = |c: char| ".,' \u{a0}\u{202f}\u{2019}".contains(c);
    let mut groups = integer_part.trim_start_matches(['-', '+']).split(is_group_separator);
    let first_group = groups.next()?;
    let is_valid_first_group = (1..=3).contains(&first_group.len()) && !first_group.starts_with('0');
    if !groups.all(|group| {
        is_valid_first_group && group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit())
    }) {
        return None;
    }
    let decimal_point = if cell.contains(decimal_mark) { "." } else { "" };
    format!("{}{decimal_point}{fraction}", integer_part.replace(is_group_separator, "")).parse().ok()
}

/// Returns whether `cell` parses as a number with either decimal mark, and is not a missing-value token.
pub fn is_number(cell: &str) -> bool {
    !is_missing(cell)
        && parse_with_decimal_mark(cell, '.').or_else(|| parse_with_decimal_mark(cell, ',')).is_some()
}

/// The decimal mark that a file uses, which disambiguates cells such as `1,234`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
    /// No cell determines the mark: `1.234` has a decimal point, and `1,234` is an error.
    Unobserved,
    /// The cells conflict, or the delimiter is a semicolon: both `1.234` and `1,234` are errors.
    Ambiguous,
}

/// Infers the decimal mark from the `cells` that parse with only one mark. `separator` is the field delimiter.
pub fn detect_decimal_mark<'a>(cells: impl Iterator<Item = &'a str>, separator: u8) -> DecimalMark {
    let (mut uses_point, mut uses_comma) = (false, false);
    for cell in cells {
        uses_point = uses_point
            || cell.contains('.')
                && parse_with_decimal_mark(cell, '.').is_some()
                && parse_with_decimal_mark(cell, ',').is_none();
        uses_comma = uses_comma
            || cell.contains(',')
                && parse_with_decimal_mark(cell, ',').is_some()
                && parse_with_decimal_mark(cell, '.').is_none();
    }
    match (uses_point, uses_comma) {
        (true, false) => DecimalMark::Point,
        (false, true) => DecimalMark::Comma,
        // In semicolon-delimited files, a point is often the thousands separator.
        (false, false) if separator != b';' => DecimalMark::Unobserved,
        _ => DecimalMark::Ambiguous,
    }
}

/// Parses `cell`. Returns NaN for a missing value, `None` for text, and an error if ambiguous under `decimal_mark`.
pub fn parse_number(cell: &str, decimal_mark: DecimalMark) -> Result<Option<f64>> {
    if let Ok(integer) = cell.parse::<i32>() {
        return Ok(Some(integer.into()));
    }
    if is_missing(cell) {
        return Ok(Some(f64::NAN));
    }
    let point_value = parse_with_decimal_mark(cell, '.');
    if point_value.is_some()
        && (decimal_mark == DecimalMark::Point
            || decimal_mark == DecimalMark::Unobserved && !cell.contains(','))
    {
        return Ok(point_value);
    }
    match (point_value, parse_with_decimal_mark(cell, ',')) {
        (Some(point_value), Some(comma_value))
            if point_value != comma_value && decimal_mark != DecimalMark::Comma =>
        {
            bail!(
                "`{cell}` could be {point_value} or {comma_value}; save the file with a decimal point and \
                 no thousands separator"
            )
        }
        (point_value, comma_value) => Ok(comma_value.or(point_value)),
    }
}
