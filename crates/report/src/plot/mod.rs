//! The contents of a figure as plain data, and its rendering as SVG.

mod panel;
mod scale;
mod svg;

pub use panel::{
    Axis, AxisKind, Color, MAX_AXIS_CHARACTERS, Mark, Panel, Point, Series, describe_error_bars,
    get_panel_letter,
};
pub use svg::render_svg;
