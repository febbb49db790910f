//! Draws the ratios as an SVG picture: a panel for each kind of work, a line for each case.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::case::show_size;
use super::score::Score;

const PANEL: (u32, u32) = (640, 380);
const FONT: &str = "sans-serif";
/// Colours that differ to colour-blind readers too.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
];

pub fn svg(scores: &[Score]) -> Result<String> {
    let panel_of = |score: &Score| (score.case.row, score.case.collective);
    let panels: Vec<_> = scores.chunk_by(|a, b| panel_of(a) == panel_of(b)).collect();
    let columns = panels.len().min(2);
    let rows = panels.len().div_ceil(columns);
    let mut svg = String::new();
    {
        let size = (PANEL.0 * columns as u32, PANEL.1 * rows as u32);
        let picture = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        picture.fill(&WHITE)?;
        for (area, scores) in picture.split_evenly((rows, columns)).iter().zip(panels) {
            panel(area, scores)?;
        }
        picture.present()?;
    }
    Ok(svg)
}

/// Sizes are evenly spaced, and ratios are drawn by their logarithms.
fn panel(area: &DrawingArea<SVGBackend, Shift>, scores: &[Score]) -> Result<()> {
    let mut sizes: Vec<u64> = scores.iter().flat_map(|score| score.case.sizes.clone()).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let logs = || scores.iter().flat_map(Score::ratios).map(f64::log2);
    let (low, high) = (logs().fold(-1.0, f64::min).floor(), logs().fold(1.0, f64::max).ceil());
    let (left, right) = (-0.4, sizes.len() as f64 - 0.6);
    let whole = |x: &f64| (x - x.round()).abs() < 1e-6;

    let (area, legend) = area.split_horizontally(PANEL.0 - 190);
    let mut chart = ChartBuilder::on(&area)
        .caption(scores[0].case.work(), (FONT, 20))
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(56)
        .build_cartesian_2d(left..right, low..high)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .label_style((FONT, 14))
        .x_labels(sizes.len())
        .y_labels((high - low) as usize + 1)
        .x_label_formatter(&|x| {
            if whole(x) { show_size(sizes[x.round() as usize]) } else { String::new() }
        })
        .y_label_formatter(&|y| match y.round() {
            _ if !whole(y) => String::new(),
            y if y < 0.0 => format!("1/{}", (-y).exp2()),
            y => format!("{}x", y.exp2()),
        })
        .y_desc("fastest other's time / distworld's")
        .draw()?;
    chart.draw_series(LineSeries::new([(left, 0.0), (right, 0.0)], BLACK))?;

    for (index, score) in scores.iter().enumerate() {
        let (case, colour) = (&score.case, COLOURS[index % COLOURS.len()]);
        let x = |size: &u64| sizes.partition_point(|other| other < size) as f64;
        let points: Vec<_> =
            case.sizes.iter().map(x).zip(score.ratios().into_iter().map(f64::log2)).collect();
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;

        let label = format!("{}: {:.2}x", case.setting(), score.geometric_mean());
        let y = 50 + 20 * index as i32;
        legend.draw(&Circle::new((6, y + 5), 4, colour.filled()))?;
        legend.draw(&Text::new(label, (16, y), (FONT, 14)))?;
    }
    Ok(())
}
