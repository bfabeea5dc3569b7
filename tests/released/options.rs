//! Every command still takes its released options, which options.txt lists.

use crate::samples::Workplace;
use crate::support::process::TANDEM;

/// Each command line, with its exit status.
pub fn command_lines() -> Vec<(i32, String)> {
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let text = include_str!("options.txt").replace("\\\n", "").replace("CPU", &cpu);
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let split = |line: &str| {
        let (status, arguments) = line.split_once(' ').unwrap();
        (status.parse().unwrap(), arguments.into())
    };
    lines.map(split).collect()
}

pub fn check_options(binary: &str) {
    let place = Workplace::new(binary);
    for (status, arguments) in command_lines() {
        let finished = place.run(&arguments);
        assert_eq!(finished.status, Some(status), "tandem {arguments}\n{}", finished.stderr);
    }
}

#[test]
fn every_released_command_line_gives_its_status() {
    check_options(TANDEM);
}
