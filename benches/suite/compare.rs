//! A new run against a saved one.

use crate::results::{Better, RATIO, Report};
use crate::stats::{Change, change};
use crate::table::figure;

/// Prints each row of both runs, and returns whether no ratio got worse. A time alone moves with
/// the host's other work, so it is shown but not judged.
pub fn print(saved: &Report, new: &Report) -> bool {
    println!("\nAgainst the saved run:");
    let machine =
        |it: &Report| (it.host.kind.clone(), it.host.cpu.clone(), it.host.cpus, it.size.clone());
    if machine(saved) != machine(new) {
        println!(
            "  It is of another host or size, {:?}, so this says little of Tandem.",
            machine(saved)
        );
    }
    let (mut compared, mut worse) = (0, 0);
    for section in &new.sections {
        let before =
            saved.sections.iter().find(|it| it.name == section.name && it.host == section.host);
        for row in &section.rows {
            let Some(old) = before.and_then(|it| it.row(&row.name)) else { continue };
            let verdict = match (change(&old.rounds, &row.rounds), row.better) {
                (Change::TooFewRounds, _) => "too few rounds to tell",
                (Change::WithinNoise, _) => "the same, within the noise",
                (Change::Lower, Better::Lower) | (Change::Higher, Better::Higher) => "better",
                _ => "worse",
            };
            let is_judged =
                row.unit == RATIO && change(&old.rounds, &row.rounds) != Change::TooFewRounds;
            compared += usize::from(is_judged);
            worse += usize::from(is_judged && verdict == "worse");
            let [old, new] = [old, row].map(|it| figure(it.estimate.median));
            println!("  {}: {}: {old} → {new} {}: {verdict}", section.name, row.name, row.unit);
        }
    }
    match compared {
        0 => println!("No verdict: the runs share no ratio with enough rounds."),
        _ => println!("Verdict: {worse} of {compared} ratios are worse."),
    }
    compared > 0 && worse == 0
}
