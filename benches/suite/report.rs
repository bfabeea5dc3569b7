//! Results: as tables, as JSON and as CSV.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::runner::Runner;
use crate::stats::{Estimate, percentile};
use crate::{Result, plot};

/// Of results.json. Fields may be added under the same version.
const VERSION: u32 = 1;
pub const RATIO: &str = "×";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Better {
    Lower,
    Higher,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub unit: String,
    pub better: Better,
    pub target: Option<f64>,
    #[serde(flatten)]
    pub estimate: Estimate,
    pub rounds: Vec<f64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Section {
    pub name: String,
    pub title: String,
    /// The kind of host, which for Linux guests may not be the report's.
    pub host: String,
    pub rows: Vec<Row>,
    /// What was not run and why, and what else a reader must know.
    pub notes: Vec<String>,
    pub failed: Option<String>,
    /// Nanoseconds, by series and round. They go to the CSV file, not to the JSON.
    #[serde(skip)]
    pub samples: Samples,
}

pub type Samples = BTreeMap<String, Vec<Vec<u64>>>;

impl Section {
    /// Adds one round's value to the row called `name`.
    pub fn record(&mut self, name: &str, unit: &str, better: Better, value: f64) -> &mut Row {
        let at = self.rows.iter().position(|row| row.name == name).unwrap_or_else(|| {
            let (name, unit, estimate) = (name.into(), unit.into(), Estimate::default());
            self.rows.push(Row { name, unit, better, target: None, estimate, rounds: Vec::new() });
            self.rows.len() - 1
        });
        let row = &mut self.rows[at];
        row.rounds.push(value);
        row.estimate = Estimate::of(&row.rounds);
        row
    }

    /// Adds one round to the rows "`series` p50" and "`series` p99".
    pub fn record_times(&mut self, series: &str, nanoseconds: Vec<u64>) {
        for percent in [50, 99] {
            let time = percentile(&nanoseconds, percent) as f64 / 1000.0;
            self.record(&format!("{series} p{percent}"), "µs", Better::Lower, time);
        }
        self.samples.entry(series.into()).or_default().push(nanoseconds);
    }

    pub fn row(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.name == name)
    }

    /// Divides round by round, so that the host's slow moments cancel. A rival that did not run gives no row.
    pub fn ratio(&mut self, above: &str, below: &str, better: Better, target: Option<f64>) {
        let Some((a, b)) = self.row(above).zip(self.row(below)) else { return };
        let ratios = Vec::from_iter(a.rounds.iter().zip(&b.rounds).map(|(a, b)| a / b));
        for ratio in ratios.into_iter().filter(|ratio| ratio.is_finite()) {
            self.record(&format!("{above} / {below}"), RATIO, better, ratio).target = target;
        }
    }

    pub fn not_run(&mut self, what: &str, why: impl fmt::Display) {
        self.notes.push(format!("not run: {what}: {why}"));
    }

    /// Takes in the rounds of a job that ran elsewhere.
    pub fn merge(&mut self, other: Self, samples: Samples) {
        for Row { name, unit, better, target, rounds, .. } in other.rows {
            rounds.into_iter().for_each(|it| self.record(&name, &unit, better, it).target = target);
        }
        self.host = other.host;
        self.notes.extend(other.notes);
        self.samples.extend(samples);
    }
}

/// With three digits that count.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {} ({})", self.name, self.title, self.host)?;
        let width = self.rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
        for Row { name, unit, better, target, estimate, rounds } in &self.rows {
            let [median, low, high] = [estimate.median, estimate.low, estimate.high].map(figure);
            let spread = format!("{low}–{high}, n={}", rounds.len());
            let verdict = target.map(|target| {
                let (word, best, meets): (_, _, fn(&f64, &f64) -> bool) = match better {
                    Better::Lower => ("at most", estimate.low, f64::le),
                    Better::Higher => ("at least", estimate.high, f64::ge),
                };
                let verdict = match [estimate.median, best].map(|it| meets(&it, &target)) {
                    [true, _] => "met",
                    [_, true] => "missed, within the noise",
                    _ => "missed",
                };
                format!("{word} {}: {verdict}", figure(target))
            });
            let line = format!(
                "  {name:<width$} {median:>9} {unit:<5} {spread:<22} {}",
                verdict.unwrap_or_default()
            );
            writeln!(f, "{}", line.trim_end())?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))?;
        self.failed.iter().try_for_each(|why| writeln!(f, "  FAILED: {why}"))
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct HostDescription {
    pub kind: String,
    pub cpu: String,
    pub cpus: usize,
    pub kernel: String,
    /// As `tandem doctor` gives them.
    pub settings: BTreeMap<String, String>,
}

impl fmt::Display for HostDescription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {} CPUs, {}, Linux {}", self.kind, self.cpus, self.cpu, self.kernel)?;
        self.settings.iter().try_for_each(|(name, value)| writeln!(f, "  {name}: {value}"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    version: u32,
    tandem: String,
    date: String,
    pub size: String,
    pub host: HostDescription,
    pub sections: Vec<Section>,
}

impl Report {
    pub fn new(runner: &Runner) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let settings = runner.host.iter().flat_map(|host| &host.settings);
        Self {
            version: VERSION,
            tandem: env!("CARGO_PKG_VERSION").into(),
            date: humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            size: format!("{:?}", runner.size).to_lowercase(),
            host: HostDescription {
                kind: runner.kind(),
                cpu: cpu.map_or("an unknown CPU", |it| it.1).into(),
                cpus: runner.cpus.len(),
                kernel: read("/proc/sys/kernel/osrelease").trim().into(),
                settings: settings.map(|it| (it.name.into(), it.value.clone())).collect(),
            },
            sections: Vec::new(),
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let parse = || -> Result<Self> {
            let text = std::fs::read_to_string(path)?;
            let json: serde_json::Value =
                serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            match &json["version"] {
                version if *version == VERSION => Ok(serde_json::from_value(json)?),
                version => {
                    Err(format!("its version is {version}, and this reads {VERSION}").into())
                }
            }
        };
        parse().map_err(|error| format!("cannot compare with {}: {error}", path.display()).into())
    }

    /// Writes the JSON, the CSV, and the plot of the last section.
    pub fn save(&self, folder: &Path) -> Result {
        let write = || -> Result {
            std::fs::write(
                folder.join("results.json"),
                serde_json::to_string_pretty(self)? + "\n",
            )?;
            let mut csv =
                std::io::BufWriter::new(std::fs::File::create(folder.join("samples.csv"))?);
            writeln!(csv, "part,series,round,nanoseconds")?;
            for Section { name, samples, .. } in &self.sections {
                for (series, rounds) in samples {
                    for (round, times) in rounds.iter().enumerate() {
                        times
                            .iter()
                            .try_for_each(|it| writeln!(csv, "{name},\"{series}\",{round},{it}"))?;
                    }
                }
            }
            csv.flush()?;
            let last = self.sections.last().filter(|section| !section.samples.is_empty());
            last.map_or(Ok(()), |it| plot::draw(it, &folder.join(&it.name).with_extension("svg")))
        };
        write().map_err(|error| format!("cannot write to {}: {error}", folder.display()).into())
    }
}
