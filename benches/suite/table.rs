//! Results as text for the terminal.

use std::fmt;

use crate::results::{Better, HostDescription, Row, Section};

/// Formats `value` with three significant digits, or more if it is 1,000 or above.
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

impl fmt::Display for HostDescription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {} CPUs, {}, Linux {}", self.kind, self.cpus, self.cpu, self.kernel)?;
        self.settings.iter().try_for_each(|(name, value)| writeln!(f, "  {name}: {value}"))
    }
}
