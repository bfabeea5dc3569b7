//! A section's latency distributions, with the tail stretched out.

use std::path::Path;

use hdrhistogram::Histogram;
use plotters::prelude::*;

use crate::error::Result;
use crate::results::Section;

/// The axis counts nines: 1 is the 90th percentile and 3 the 99.9th.
const NINES: f64 = 3.0;
/// Okabe and Ito's, which readers with colour blindness can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// The points of one line: x is the percentile in nines, and y the logarithm of the microseconds.
fn curve(rounds: &[Vec<u64>]) -> Result<Vec<(f64, f64)>> {
    let mut histogram = Histogram::<u64>::new(3)?;
    rounds.iter().flatten().try_for_each(|&time| histogram.record(time.max(1)))?;
    let nines = (1..=120).map(|step| f64::from(step) * NINES / 120.0);
    let time = |nines: f64| histogram.value_at_quantile(1.0 - 0.1f64.powf(nines)) as f64 / 1000.0;
    Ok(nines.map(|nines| (nines, time(nines).log10())).collect())
}

pub fn draw(section: &Section, path: &Path) -> Result {
    // Names that begin with a number are sorted by its value: 9 before 10.
    let mut series = Vec::from_iter(&section.samples);
    series.sort_by_key(|(name, _)| name.chars().take_while(char::is_ascii_digit).count());
    let curves = series.iter().map(|(_, rounds)| curve(rounds)).collect::<Result<Vec<_>>>()?;
    let times = curves.iter().flatten().map(|point| point.1);
    let (least, most) = (times.clone().fold(f64::MAX, f64::min), times.fold(f64::MIN, f64::max));

    let height = 420.max(70 + 18 * u32::try_from(curves.len())?);
    let page = SVGBackend::new(path, (960, height)).into_drawing_area();
    page.fill(&WHITE)?;
    let page = page.titled(&format!("{} ({})", section.title, section.host), ("sans-serif", 20))?;
    let (left, legend) = page.split_horizontally(670);
    let percentiles = Axis(0.0..NINES, vec![2f64.log10(), 1.0, 2.0, 3.0]);
    let steps: &[f64] =
        if most - least < 1.5 { &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0] } else { &[1.0, 3.0] };
    let marks =
        (-3..8).flat_map(|power| steps.iter().map(move |step| f64::from(power) + step.log10()));
    let span = least - 0.1..most + 0.1;
    let times = Axis(span.clone(), marks.filter(|mark| span.contains(mark)).collect());
    let mut chart = ChartBuilder::on(&left)
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(percentiles, times)?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 15))
        .x_desc("percentile")
        .x_label_formatter(&|nines| {
            format!("{}", (1000.0 - 1000.0 * 0.1f64.powf(*nines)).round() / 10.0)
        })
        .y_desc("µs")
        .y_label_formatter(&|time| format!("{}", (10f64.powf(*time) * 1000.0).round() / 1000.0))
        .draw()?;
    for ((index, name), curve) in (0..).zip(series.iter().map(|it| it.0)).zip(curves) {
        // Past the last colour, lines have dashes.
        let (style, dash) = (
            COLOURS[index % COLOURS.len()].stroke_width(2),
            [1000, 8, 2][index / COLOURS.len() % 3],
        );
        chart.draw_series(DashedLineSeries::new(curve, dash, 4, style))?;
        let y = 24 + 18 * i32::try_from(index)?;
        legend.draw(&plotters::element::DashedPathElement::new(
            [(0, y), (26, y)],
            dash,
            4,
            style,
        ))?;
        legend.draw(&Text::new(name.clone(), (32, y - 6), ("sans-serif", 15)))?;
    }
    Ok(page.present()?)
}

/// A range, with marks at these places.
struct Axis(std::ops::Range<f64>, Vec<f64>);

impl Ranged for Axis {
    type FormatOption = plotters::coord::ranged1d::DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        plotters::coord::types::RangedCoordf64::from(self.range()).map(value, limit)
    }

    fn key_points<Hint: plotters::coord::ranged1d::KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.1.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.0.clone()
    }
}
