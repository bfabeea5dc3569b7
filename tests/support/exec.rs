//! Commands that must succeed in a Linux guest.

use tandem::Guest;

use super::PATIENCE;

/// The command's standard output, exactly.
#[track_caller]
pub fn output_of(guest: &Guest, command: &str) -> String {
    // The first command also waits for the boot, and some move a hundred MiB.
    let output = guest.run(command, 3 * PATIENCE).unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// The command's standard output, trimmed.
#[track_caller]
pub fn run(guest: &Guest, command: &str) -> String {
    output_of(guest, command).trim().into()
}
