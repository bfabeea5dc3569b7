//! What a command finds around it: `--env`, `--stdin` and `--rootfs`, and which kernel it runs on.

use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::{PATIENCE, Scratch, prepared};

const QUIET: [&str; 2] = ["--cmdline", "quiet"];

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn variables_and_input_arrive_byte_for_byte() {
    const VALUE: &str = "a 'b' \"$(c)\" \\\n=d";
    let line = r#"printf '%s|' "$GIVEN" "$PASSED" "${ABSENT-unset}" >&2; cat"#;
    let given = format!("GIVEN={VALUE}");
    let mut guest = command(
        TANDEM,
        &["--env", &given, "--env", "PASSED", "--env", "ABSENT", "--stdin", "--exec", line],
    );
    let mut guest = Process::spawn(guest.args(QUIET).env("PASSED", "host's"));
    guest.send("first\n");
    guest.stdout.until("first\n");
    let input = Vec::from_iter((0..=255).cycle().take(3 << 20));
    guest.send(&input);
    guest.child.stdin = None;
    let finished = guest.finish();
    assert!(finished.assert_status(0).stdout == input);
    assert_eq!(finished.stderr, format!("{VALUE}|host's|unset|"));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_command_need_not_read_all_of_its_input() {
    let mut guest =
        command(TANDEM, &["--stdin", "--exec", "head -c 3 | wc -c; exec <&-; sleep 0.2; exit 7"]);
    let finished =
        Process::spawn(guest.args(QUIET).stdin(std::fs::File::open("/dev/zero").unwrap())).finish();
    assert_eq!(finished.assert_status(7).text(), "3\n");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_hosts_own_programs_run_and_change_nothing_there() {
    let shared = Scratch::new();
    let share = format!("{}:/mnt/out", shared.path(""));
    let line = "bash -c 'echo new >>/etc/passwd'; tail -n 1 /etc/passwd; pwd; touch made; lsmod >/dev/null";
    let before = std::fs::read("/etc/passwd").unwrap();
    let finished =
        tandem(&[&QUIET[..], &["--rootfs", "/", "--share", &share, "--exec", line]].concat());
    assert_eq!(finished.assert_status(0).text(), "new\n/mnt/out\n");
    assert_eq!(std::fs::read("/etc/passwd").unwrap(), before);
    assert_eq!(shared.names(), ["made"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_root_without_a_shell_still_runs_commands() {
    let root = Scratch::new();
    root.file("note", "inside");
    let guest = tandem::Guest::linux()
        .cmdline("quiet")
        .rootfs(root.path(""))
        .env("A", "b")
        .start()
        .unwrap();
    let output = guest.run("echo $A $(cat /note) $(pwd); rm /note", PATIENCE).unwrap();
    assert_eq!((output.stdout, output.status.code()), (b"b inside /\n".into(), Some(0)));
    assert_eq!(root.names(), ["note"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn debians_generic_kernel_needs_no_initrd() {
    let (kernel, shared) = (prepared("GENERIC"), Scratch::new());
    let share = shared.path("");
    let finished = tandem(
        &[&QUIET[..], &["--kernel", &kernel, "--share", &share, "--exec", "uname -r >release"]]
            .concat(),
    );
    finished.assert_status(0);
    let release = kernel.rsplit_once("/vmlinuz-").unwrap().1;
    assert_eq!(std::fs::read_to_string(shared.path("release")).unwrap().trim(), release);
}
