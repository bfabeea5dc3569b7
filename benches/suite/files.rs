//! Results as files: results.json, samples.csv and the plots.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::error::Result;
use crate::plot;
use crate::results::{Report, Section};

/// It is called after each part, so only the last section still needs its plot.
pub fn save(report: &Report, folder: &Path) -> Result {
    let write = || -> Result {
        std::fs::write(folder.join("results.json"), serde_json::to_string_pretty(report)? + "\n")?;
        write_samples(report, &folder.join("samples.csv"))?;
        if let Some(last) = report.sections.last()
            && !last.samples.is_empty()
        {
            plot::draw(last, &folder.join(&last.name).with_extension("svg"))?;
        }
        Ok(())
    };
    write().map_err(|error| format!("cannot write to {}: {error}", folder.display()).into())
}

fn write_samples(report: &Report, path: &Path) -> Result {
    let mut csv = BufWriter::new(File::create(path)?);
    writeln!(csv, "part,series,round,nanoseconds")?;
    for Section { name, samples, .. } in &report.sections {
        for (series, rounds) in samples {
            for (round, times) in rounds.iter().enumerate() {
                for time in times {
                    writeln!(csv, "{name},\"{series}\",{round},{time}")?;
                }
            }
        }
    }
    Ok(csv.flush()?)
}
