//! Renders panels as SVG with plotters, at journal size: 60 mm per panel, with 7-point text.

use anyhow::Result;
use itertools::Itertools;
use minijinja::HtmlEscape;
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::Color as _;
use plotters::style::colors::colormaps::ViridisRGB;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::panel::{
    AxisKind, Color, MAX_AXIS_CHARACTERS, Mark, Panel, Point, Series, describe_error_bars, get_panel_letter,
};
use super::scale::Scale;
use crate::escape::escape_controls;

/// SVG user units per millimeter. The value is large because plotters has only integer coordinates.
const UNITS_PER_MM: i32 = 15;
const MAX_COLUMN_COUNT: usize = 3;
const PANEL_WIDTH: i32 = 900;
const CHART_HEIGHT: i32 = 720;
const LINE_HEIGHT: i32 = 48;
/// Plotters divides a font's size by 1.24.
const FONT_SIZE: f64 = 37.0 * 1.24;
/// Text cannot be measured without a font file, so this is an upper estimate.
const CHARACTER_WIDTH: i32 = 19;
const LEGEND_KEY_WIDTH: i32 = 62;
const INDENT: i32 = 60;
/// A series with more points is drawn with an error band, because markers and error bars would occlude the line.
const MAX_MARKER_COUNT: usize = 12;
const REFERENCE_LINE_SEGMENT_COUNT: u32 = 48;

/// The Okabe-Ito palette, which is distinguishable with every type of color blindness.
const PALETTE: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(0, 0, 0),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type PixelPosition = (i32, i32);

/// Renders `panels` as one SVG document. Each panel is paired with its index, which determines its letter.
pub fn render_svg(title: &str, panels: &[(usize, Panel)]) -> Result<String> {
    let column_count = if panels.len() == 4 { 2 } else { panels.len().clamp(1, MAX_COLUMN_COUNT) };
    let compute_heading_height = |row: &[(usize, Panel)]| {
        let last_line_y =
            row.iter().flat_map(|(_, panel)| layout_legend(panel)).map(|(_, position)| position.1).max();
        last_line_y.unwrap_or(LINE_HEIGHT / 2) + LINE_HEIGHT / 2
    };
    let width = PANEL_WIDTH * column_count as i32;
    let height =
        panels.chunks(column_count).map(|row| compute_heading_height(row) + CHART_HEIGHT).sum::<i32>()
            + LINE_HEIGHT
            + 12;
    let mut document = String::new();
    {
        let canvas =
            SVGBackend::with_string(&mut document, (width as u32, height as u32)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut row_top_y = 0;
        for row in panels.chunks(column_count) {
            let heading_height = compute_heading_height(row);
            for (column_index, (index, panel)) in (0..).zip(row) {
                let area = canvas.clone().shrink(
                    (column_index * PANEL_WIDTH, row_top_y),
                    (PANEL_WIDTH, heading_height + CHART_HEIGHT),
                );
                draw_heading(&area, get_panel_letter(*index), panel)?;
                draw_chart(&area.margin(heading_height, 0, 0, 0), panel)?;
            }
            row_top_y += heading_height + CHART_HEIGHT;
        }
        let error_bar_caption = describe_error_bars(panels.iter().map(|(_, panel)| panel));
        draw_text(
            &canvas,
            &error_bar_caption,
            (12, row_top_y + LINE_HEIGHT / 2),
            create_font().color(&resolve_color(Color::Gray)),
        )?;
        canvas.present()?;
    }
    // Plotters' opening tag has no physical size or title, and its elements repeat default attributes.
    let body = document.split_once('\n').map_or("", |(_, body)| body);
    let default_attributes =
        [r#" opacity="1""#, r#" stroke="none""#, r#" stroke-width="1""#, r#" font-family="sans-serif""#];
    let body = default_attributes.iter().fold(body.to_owned(), |body, attribute| body.replace(attribute, ""));
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" width=\"{}mm\" height=\"{}mm\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"Helvetica, Arial, sans-serif\" \
         stroke-linejoin=\"round\">\n<title>{}</title>\n{body}",
        width / UNITS_PER_MM,
        height / UNITS_PER_MM,
        HtmlEscape(&escape_controls(title))
    ))
}

/// Positions the legend entries of the named series below the title, wrapping at the panel's width.
fn layout_legend(panel: &Panel) -> Vec<(&Series, PixelPosition)> {
    let (mut x, mut y) = (INDENT, 3 * LINE_HEIGHT / 2 + 8);
    let named_series = panel.series.iter().filter(|series| !series.name.is_empty());
    let entries = named_series.map(|series| {
        let width = LEGEND_KEY_WIDTH + CHARACTER_WIDTH * (series.name.chars().count() as i32 + 1);
        if x > INDENT && x + width > PANEL_WIDTH {
            (x, y) = (INDENT, y + LINE_HEIGHT);
        }
        x += width;
        (series, (x - width, y))
    });
    entries.collect()
}

fn draw_heading(area: &Area, letter: char, panel: &Panel) -> Result<()> {
    let bold_font = create_font().resize(1.25 * FONT_SIZE).style(FontStyle::Bold);
    draw_text(area, &letter.to_string(), (12, LINE_HEIGHT / 2), bold_font.into())?;
    draw_text(area, &panel.title, (INDENT, LINE_HEIGHT / 2), create_font().into())?;
    for (series, (x, y)) in layout_legend(panel) {
        let (color, center_x) = (resolve_color(series.color), x + LEGEND_KEY_WIDTH / 2);
        match series.mark {
            Mark::Scatter | Mark::Markers => area.draw(&Circle::new((center_x, y), 9, color.filled()))?,
            Mark::Heatmap => area
                .draw(&Rectangle::new([(center_x - 16, y - 16), (center_x + 16, y + 16)], color.filled()))?,
            _ => draw_line(area, series, vec![(x, y), (x + LEGEND_KEY_WIDTH - 10, y)])?,
        }
        draw_text(area, &series.name, (x + LEGEND_KEY_WIDTH, y), create_font().into())?;
    }
    Ok(())
}

fn draw_chart(area: &Area, panel: &Panel) -> Result<()> {
    let x_scale = Scale::new(
        &panel.x.kind,
        &panel.iter_data_points().map(|point| (point.x, [point.x; 2])).collect_vec(),
    )
    .with_max_label_width(MAX_AXIS_CHARACTERS);
    let y_scale = Scale::new(
        &panel.y.kind,
        &panel.iter_data_points().map(|point| (point.y, point.compute_error_bar())).collect_vec(),
    );
    let left_margin = (85 + CHARACTER_WIDTH * y_scale.measure_longest_label() as i32).max(165);
    let label_overflow = CHARACTER_WIDTH * x_scale.measure_longest_label() as i32 / 2 + 6;
    let is_heatmap = panel.series.iter().any(|series| series.mark == Mark::Heatmap);
    let right_margin =
        if is_heatmap { PANEL_WIDTH - left_margin - (CHART_HEIGHT - 153) } else { label_overflow.max(40) };
    let mut chart = ChartBuilder::on(area)
        .margin_top(15)
        .margin_bottom(45)
        .margin_left(12)
        .margin_right(right_margin)
        .x_label_area_size(105)
        .y_label_area_size(left_margin)
        .build_cartesian_2d(x_scale.clone(), y_scale.clone())?;
    chart
        .configure_mesh()
        .disable_mesh()
        .axis_style(BLACK.stroke_width(3))
        .set_all_tick_mark_size(10)
        .label_style(create_font())
        .x_desc(&panel.x.name)
        .y_desc(&panel.y.name)
        .draw()?;

    let origin = area.get_base_pixel();
    let is_dense = panel.series.iter().any(|series| series.points.len() > MAX_MARKER_COUNT);
    // Offset series that share an x position, whose error bars would overlap.
    let spacing = match panel.x.kind {
        AxisKind::Categories(_) => 10,
        _ if panel.iter_data_points().map(|point| point.x).all_equal() => {
            PANEL_WIDTH / 4 / panel.series.len() as i32
        }
        _ => 0,
    };
    for (index, series) in (0..).zip(&panel.series) {
        let x_offset = spacing * (2 * index + 1 - panel.series.len() as i32);
        let to_pixel_position = |x: f64, y: f64| {
            let (x, y) = chart.backend_coord(&(x, y));
            (x - origin.0 + x_offset, y - origin.1)
        };
        if series.mark != Mark::ReferenceLine {
            draw_series(area, series, is_dense, to_pixel_position)?;
        } else if is_within_axis_ranges(series, &x_scale, &y_scale) {
            draw_series(
                area,
                &subdivide_reference_line(series, &x_scale, &y_scale),
                is_dense,
                to_pixel_position,
            )?;
        }
    }
    Ok(())
}

/// Returns false for a horizontal or vertical reference line outside the axis ranges.
fn is_within_axis_ranges(Series { points, .. }: &Series, x_scale: &Scale, y_scale: &Scale) -> bool {
    let is_outside = |scale: &Scale, get_coordinate: fn(&Point) -> f64| {
        points.iter().map(get_coordinate).all_equal_value().is_ok_and(|value| !scale.contains(value))
    };
    !is_outside(x_scale, |point| point.x) && !is_outside(y_scale, |point| point.y)
}

/// A sloped reference line is straight in data coordinates, so it is a curve if exactly one axis is logarithmic.
/// Returns points on it that are evenly spaced along that axis.
fn subdivide_reference_line(line: &Series, x_scale: &Scale, y_scale: &Scale) -> Series {
    let (first, last) = match line.points[..] {
        [first, last] if x_scale.is_log() != y_scale.is_log() && first.x != last.x && first.y != last.y => {
            (first, last)
        }
        _ => return line.clone(),
    };
    let (start, end) = if x_scale.is_log() { (first.x, last.x) } else { (first.y, last.y) };
    let points = (0..=REFERENCE_LINE_SEGMENT_COUNT).map(|step| {
        let value = start * (end / start).powf(f64::from(step) / f64::from(REFERENCE_LINE_SEGMENT_COUNT));
        let fraction = (value - start) / (end - start);
        (first.x + fraction * (last.x - first.x), first.y + fraction * (last.y - first.y))
    });
    Series::from_points(&line.name, line.color, line.mark, points)
}

fn draw_series(
    area: &Area,
    series: &Series,
    is_dense: bool,
    to_pixel_position: impl Fn(f64, f64) -> PixelPosition,
) -> Result<()> {
    let (color, points) = (resolve_color(series.color), &series.points);
    let positions = points.iter().map(|point| to_pixel_position(point.x, point.y)).collect_vec();
    match series.mark {
        Mark::Scatter => positions
            .iter()
            .try_for_each(|&position| area.draw(&Circle::new(position, 5, color.mix(0.4).filled())))?,
        Mark::Heatmap => points.iter().try_for_each(|point| {
            area.draw(&Rectangle::new(
                [
                    to_pixel_position(point.x - 0.5, point.y + 0.5),
                    to_pixel_position(point.x + 0.5, point.y - 0.5),
                ],
                color.filled(),
            ))
        })?,
        Mark::Steps => {
            let vertices =
                positions.iter().tuple_windows().flat_map(|(a, b)| [a.1, b.1].map(|y| ((a.0 + b.0) / 2, y)));
            draw_line(area, series, vertices.collect())?;
        }
        Mark::ReferenceLine => draw_line(area, series, positions)?,
        Mark::Line | Mark::Dashed | Mark::Markers => {
            let error_bars = points.iter().map(|point| {
                (
                    to_pixel_position(point.x, point.compute_error_bar()[0]),
                    to_pixel_position(point.x, point.compute_error_bar()[1]),
                )
            });
            let has_markers = !is_dense || series.mark == Mark::Markers || points.len() == 1;
            if has_markers || !points.is_sorted_by_key(|point| point.x) {
                for (low, high) in error_bars.filter(|(low, high)| low != high) {
                    area.draw(&PathElement::new([low, high], color.stroke_width(3)))?;
                }
            } else if error_bars.clone().any(|(low, high)| low != high) {
                let outline = error_bars.clone().map(|bar| bar.0).chain(error_bars.rev().map(|bar| bar.1));
                area.draw(&Polygon::new(outline.collect_vec(), color.mix(0.2)))?;
            }
            if series.mark != Mark::Markers {
                draw_line(area, series, positions.clone())?;
            }
            if has_markers {
                let style = if series.mark == Mark::Dashed { color.stroke_width(3) } else { color.filled() };
                positions.iter().try_for_each(|&position| area.draw(&Circle::new(position, 8, style)))?;
            }
        }
    }
    Ok(())
}

fn draw_line(area: &Area, series: &Series, positions: Vec<PixelPosition>) -> Result<()> {
    let color = resolve_color(series.color);
    match series.mark {
        Mark::Dashed => area.draw(&DashedPathElement::new(positions, 20, 12, color.stroke_width(4)))?,
        Mark::ReferenceLine => {
            area.draw(&DashedPathElement::new(positions, 12, 14, color.stroke_width(3)))?
        }
        _ => area.draw(&PathElement::new(positions, color.stroke_width(4)))?,
    }
    Ok(())
}

fn draw_text(area: &Area, text: &str, position: PixelPosition, style: TextStyle) -> Result<()> {
    Ok(area.draw_text(text, &style.pos(Pos::new(HPos::Left, VPos::Center)), position)?)
}

fn create_font() -> FontDesc<'static> {
    (FontFamily::SansSerif, FONT_SIZE).into_font()
}

fn resolve_color(color: Color) -> RGBColor {
    match color {
        Color::Indexed(index, color_count) if color_count <= PALETTE.len() => PALETTE[index % PALETTE.len()],
        // The yellow end of the color map has too little contrast on white.
        Color::Indexed(index, color_count) => {
            ViridisRGB::get_color(0.85 * (1.0 - index as f64 / (color_count - 1) as f64))
        }
        Color::Diverging(level) => {
            let RGBColor(red, green, blue) = PALETTE[usize::from(level > 0.0)];
            let [red, green, blue] =
                [red, green, blue].map(|channel| (245.0 + level.abs() * (f64::from(channel) - 245.0)) as u8);
            RGBColor(red, green, blue)
        }
        Color::Gray => RGBColor(100, 100, 100),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identity_line_stays_on_y_equals_x_when_one_axis_is_logarithmic() {
        let create_scale = |max: f64| Scale::new(&AxisKind::AutoLog, &[(1.0, [1.0; 2]), (max, [max; 2])]);
        let (linear_scale, log_scale) = (create_scale(20.0), create_scale(400.0));
        let line = Series::from_points("", Color::Gray, Mark::ReferenceLine, [(1.0, 1.0), (20.0, 20.0)]);
        for (x_scale, y_scale) in [(&linear_scale, &log_scale), (&log_scale, &linear_scale)] {
            let to_pixels =
                |value: f64| [x_scale, y_scale].map(|scale| f64::from(scale.map(&value, (0, 1000))));
            let points = subdivide_reference_line(&line, x_scale, y_scale).points;
            assert!(points[0].x == 1.0 && (points[points.len() - 1].x - 20.0).abs() < 1e-9);
            for (start, end) in points.iter().tuple_windows() {
                assert_eq!(end.x, end.y);
                let [start, middle, end] = [start.x, (start.x + end.x) / 2.0, end.x].map(to_pixels);
                assert!((0..2).all(|axis| ((start[axis] + end[axis]) / 2.0 - middle[axis]).abs() <= 1.5));
            }
        }
    }
}
