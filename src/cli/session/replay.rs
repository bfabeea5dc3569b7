//! After a run with faults has failed: its seed, and the command that repeats it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Args, Command};
use tandem::{Fault, Outcome, Series, Verdict};
use tandem_spec::{GuestSpec, SystemSpec};

use crate::stdio;

/// Guests run on real CPUs, so the same faults need not fail each time. The command tries this often.
const TRIES: &str = "100";
/// The options that choose a run, and whether each takes a value.
const OF_THE_RUN: [(&str, bool); 3] = [("seed", true), ("repeat", true), ("no-shrink", false)];
const OF_FAULTS: [(&str, bool); 2] = [("fault", true), ("chaos", false)];

/// Tells of the faults on standard error, and returns the command that repeats a failure.
/// `before_search` is called before the search for the fewest faults, with the command known so far.
pub(super) fn explain(
    verdict: &Verdict,
    series: &Series,
    spec: &SystemSpec,
    is_repeated: bool,
    may_shrink: bool,
    before_search: impl FnOnce(&str),
) -> Option<String> {
    if !spec.guests.iter().any(|(_, guest)| guest.fault_rules.is_active()) {
        return None;
    }
    let count: usize = verdict.members.iter().map(|member| member.faults.len()).sum();
    let seed = verdict.seed.map(|seed| format!(", with seed {seed}")).unwrap_or_default();
    let is_failure = !verdict.passed()
        && !matches!(verdict.outcome, Outcome::Signalled(_) | Outcome::Stopped | Outcome::Quit);
    if !is_failure {
        (count == 0 && !is_repeated).then(|| stdio::say(&format!("no fault has struck{seed}")));
        return None;
    }
    stdio::say(&format!("{} struck{seed}", counted(count)));
    let fewest = (may_shrink && series.can_shrink()).then(|| {
        before_search(&command(std::env::args_os(), verdict.seed, None));
        stdio::say("looking for the fewest faults that fail; Ctrl-C or --no-shrink skips this");
        let fewest = series.shrink(verdict);
        stdio::say(&match &fewest {
            Some(faults) if faults.is_empty() => "it fails without any fault too".into(),
            Some(faults) => format!("it fails with {}", counted(faults.len())),
            None => "it has not failed again".into(),
        });
        fewest
    });
    let command = command(std::env::args_os(), verdict.seed, fewest.flatten().as_deref());
    stdio::say(&format!("to repeat it: {command}"));
    Some(command)
}

fn counted(faults: usize) -> String {
    format!("{faults} fault{}", if faults == 1 { "" } else { "s" })
}

/// `line` with `seed` or, if they are known, with only the `fewest` faults.
fn command(
    line: impl Iterator<Item = OsString>,
    seed: Option<u64>,
    fewest: Option<&[Fault]>,
) -> String {
    let replaced = OF_THE_RUN.iter().chain(fewest.map_or(&[][..], |_| &OF_FAULTS));
    let (mut words, mut operands) = without(line, &Vec::from_iter(replaced.copied()));
    let mut add = |more: &[&str]| words.extend(more.iter().map(OsString::from));
    match (fewest, seed) {
        (Some(faults), _) => {
            faults.iter().for_each(|fault| add(&["--fault", &fault.to_string()]));
            add(&["--repeat", TRIES]);
            (faults.len() > 1).then(|| add(&["--no-shrink"]));
        }
        (None, Some(seed)) => add(&["--seed", &seed.to_string()]),
        (None, None) => {}
    }
    words.append(&mut operands);
    Vec::from_iter(words.iter().map(|word| quoted(word.as_bytes()))).join(" ")
}

/// The words of `line` without `options`, in two parts: up to a `--`, and from there on.
fn without(
    mut line: impl Iterator<Item = OsString>,
    options: &[(&str, bool)],
) -> (Vec<OsString>, Vec<OsString>) {
    // A value that may begin with a hyphen can look like one of `options`.
    let guest = GuestSpec::augment_args(Command::new("guest"));
    let taking_any_text = guest.get_arguments().filter(|it| it.is_allow_hyphen_values_set());
    let taking_any_text = Vec::from_iter(taking_any_text.filter_map(Arg::get_long));
    let mut kept = Vec::new();
    while let Some(word) = line.next() {
        let text = word.to_string_lossy().into_owned();
        if text == "--" {
            return (kept, [word].into_iter().chain(line).collect());
        }
        let option = text.strip_prefix("--").unwrap_or_default();
        let option = option.strip_prefix("a-").or(option.strip_prefix("b-")).unwrap_or(option);
        let (name, is_whole) = option.split_once('=').map_or((option, false), |it| (it.0, true));
        match options.iter().find(|(it, _)| *it == name) {
            Some((_, true)) if !is_whole => drop(line.next()),
            Some(_) => {}
            None if taking_any_text.contains(&name) && !is_whole => {
                kept.extend([word].into_iter().chain(line.next()))
            }
            None => kept.push(word),
        }
    }
    (kept, Vec::new())
}

/// One word for a shell. What is not printable is spelt out, so that it cannot act on the terminal.
fn quoted(word: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=.,:/@%".contains(byte);
    match str::from_utf8(word) {
        Ok(text) if !word.is_empty() && word.iter().all(is_plain) => text.into(),
        Ok(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", word.escape_ascii()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_options_of_the_faults_change_and_each_word_stays_one() {
        let line = || {
            let words = "tandem|--chaos|--exec|--chaos|--seed=4|--a-fault|drop|--repeat|9|it's|a\n\x1b|--|--seed";
            words.split('|').map(OsString::from)
        };
        assert_eq!(
            command(line(), Some(7), None),
            r"tandem --chaos --exec --chaos --a-fault drop 'it'\''s' $'a\n\x1b' --seed 7 -- --seed"
        );
        assert_eq!(
            command(line(), Some(7), Some(&["drop,at=2".parse().unwrap()])),
            r"tandem --exec --chaos 'it'\''s' $'a\n\x1b' --fault drop,event=data,at=2 --repeat 100 -- --seed"
        );
    }
}
