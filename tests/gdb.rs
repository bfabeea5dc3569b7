//! A real gdb on firmware, on this machine's KVM and in the emulated host. These tests run outside of that.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use support::bugs::{BUGS, alone, line_of, pair};
use support::gdb::Gdb;
use support::process::{Process, tandem};
use support::rpmsg::built_firmware;
use support::{PATIENCE, Scratch, assert_has, prepared};
use tandem::{Host, Virtualization};

/// Makes a module of each scenario, with a test for each host. A scenario takes further options.
macro_rules! on_each_host {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn here() {
                super::$scenario(&[]);
            }

            #[test]
            #[ignore = "starts an emulated host; scripts/test runs it"]
            fn in_the_emulated_host() {
                super::$scenario(&["--emulate"]);
            }
        }
    )*};
}

on_each_host!(
    from_the_first_instruction_to_the_end,
    ctrl_c_detach_and_attach_at_a_port,
    a_crash_stops_in_the_debugger,
    a_breakpoint_outlasts_a_restart,
    user_mode_is_stepped_or_refused,
    two_gdbs_follow_one_round_trip,
    the_peer_and_the_deadline_stand_still,
);

struct Session {
    tandem: Process,
    gdb: Gdb,
    _scratch: Scratch,
}

fn debug(function: &str, more: &[&str]) -> Session {
    let scratch = Scratch::new();
    let mut tandem = alone(function, &[&["--gdb", &scratch.path("a 'socket'")], more].concat());
    Session { gdb: Gdb::attach(&mut tandem, "the guest"), tandem, _scratch: scratch }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some()
}

/// Runs `count` instructions. Bochs 2.7 keeps a step's trap pending across an exit to KVM, where
/// a CPU drops it, so some steps there end before their instruction.
fn step(gdb: &mut Gdb, count: usize) {
    for _ in 0..count {
        let before = gdb.run("output $pc");
        let has_moved = |_| {
            gdb.run("stepi");
            gdb.run("output $pc") != before
        };
        let steps = if is_set("TANDEM_IN_BOCHS") { 4 } else { 1 };
        assert!((0..steps).any(has_moved), "a step has stayed at {before}");
    }
}

/// Whether this host is known to give its guests debug registers. Bochs does, and so does the QEMU
/// that Tandem fetches on Debian 12.
fn must_have_debug_registers(host: &[&str]) -> bool {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    is_set("TANDEM_IN_BOCHS")
        || !host.is_empty() && !is_set("TANDEM_HOST_QEMU") && release.contains("CODENAME=bookworm")
}

fn from_the_first_instruction_to_the_end(host: &[&str]) {
    let Session { mut tandem, mut gdb, _scratch } =
        debug("squares", &[host, &["--cpus", "2"]].concat());
    gdb.expect(
        "info threads\nprint $pc\nprint $efer",
        &["(vCPU 0)", "(vCPU 1, not started)", "<start32>", "$2 = 0\n"],
    );
    step(&mut gdb, 12);
    gdb.expect("print/x $efer & 0x400", &["= 0x400\n"]);
    step(&mut gdb, 1);
    gdb.expect("print $pc", &["<start64>"]);

    gdb.expect(
        "break square\ncontinue\nbacktrace",
        &["square (number=number@entry=1)", "in squares ()", "in guest_main"],
    );
    gdb.expect(
        "set var number = 5\nnext\nprint counter\nfinish",
        &["square's end", "= 5\n", "Value returned is $6 = 25"],
    );
    gdb.expect(
        "set var counter = 77\nprint counter\nx/x 0xdead00000",
        &["= 77\n", "Cannot access memory"],
    );
    gdb.expect("print square(9)", &["Breakpoint 1, square"]);
    gdb.expect("delete\nfinish", &["= 81\n"]);

    // The printed command has gdb step in place of watchpoints, where the host has none.
    gdb.expect(
        "break square\ncontinue\ndelete\nwatch counter\ncontinue",
        &["Old value = 9", "New value = 2"],
    );
    let mut ask_the_host = |request: &str, success: &str, refusal: &str| {
        let printed =
            gdb.run(&format!("delete\nset can-use-hw-watchpoints 1\n{request}\ncontinue"));
        if printed.contains("Could not insert") && !must_have_debug_registers(host) {
            tandem.stderr.until(refusal);
        } else {
            assert_has(&printed, success);
        }
    };
    ask_the_host("hbreak square", "number=number@entry=3", "has no hardware breakpoints");
    ask_the_host("watch counter", "New value = 3", "has no watchpoints");

    gdb.expect("delete\ncontinue", &["exited normally"]);
    assert_eq!(tandem.finish().assert_status(0).text(), "2549PASS\n");
}

fn ctrl_c_detach_and_attach_at_a_port(host: &[&str]) {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // In Bochs, nothing else gets the one CPU while a guest spins without an exit.
    let function = if is_set("TANDEM_IN_BOCHS") { "loop_with_exits" } else { "endless_loop" };
    let mut tandem = alone(function, &[host, &["--gdb", &port.to_string()]].concat());
    let line = Gdb::invitation(&mut tandem, "the guest");
    assert_has(&line, &format!("127.0.0.1:{port}"));
    let mut gdb = Gdb::start(&line);
    gdb.begin("continue");
    tandem.stdout.until("looping\n");
    gdb.0.signal(Signal::SIGINT);
    assert_has(&gdb.finish(), "SIGINT");
    gdb.expect("break pass\ndetach", &["detached"]);

    // One that dies takes its breakpoints along, as one that detaches does.
    Gdb::start(&line).expect("set breakpoint always-inserted on\nbreak pass", &["Breakpoint 1 at"]);
    Gdb::start(&line).expect("set var is_done = 1\ndetach", &["detached"]);
    assert_eq!(tandem.finish().assert_status(0).text(), "PASS\n");
}

fn a_crash_stops_in_the_debugger(host: &[&str]) {
    let Session { tandem, mut gdb, _scratch } = debug("null_pointer", host);
    let parts =
        ["a null pointer", "SIGSEGV", "store_reading (to=0x0", &line_of("null_pointer's caller")];
    gdb.expect("continue\nbacktrace", &parts);
    gdb.expect("continue", &["exited with code 0173"]);
    assert_has(&tandem.finish().assert_status(123).stderr, &line_of("null_pointer"));
}

fn a_breakpoint_outlasts_a_restart(host: &[&str]) {
    let Session { tandem, mut gdb, _scratch } =
        debug("reset", &[host, &["--on-reset", "restart"]].concat());
    gdb.expect(
        "break square\nignore 1 3\ncontinue\ninfo breakpoints\nprint counter",
        &["hit 4 times", "= 0\n"],
    );
    gdb.expect("kill", &["killed"]);
    assert_eq!(tandem.finish().assert_ended(143, "stopped").result["boots"], 4);
}

fn user_mode_is_stepped_or_refused(host: &[&str]) {
    let Session { tandem, mut gdb, _scratch } = debug("user_squares", host);
    gdb.expect("break square\ncontinue\nprint $cs & 3", &["number@entry=1", "= 3\n"]);
    let is_software = host.is_empty()
        && Host::probe().is_ok_and(|it| it.virtualization == Virtualization::Software);
    gdb.expect(
        "continue",
        &[if is_software { "cannot step in user mode" } else { "number@entry=2" }],
    );
    gdb.expect("delete\ncontinue", &["exited normally"]);
    assert_eq!(tandem.finish().assert_status(0).text(), "149PASS\n");
}

fn two_gdbs_follow_one_round_trip(host: &[&str]) {
    let project = pair(["ping", "answer"], ["gdb = 'a.gdb'", "gdb = 'b.gdb'", ""]);
    let mut tandem = project.start(&[host, &["--check"]].concat());
    let mut lines = [(); 2].map(|()| Gdb::invitation(&mut tandem, ""));
    lines.sort_by_key(|line| line.contains("b.gdb"));
    let [mut a, mut b] = lines.map(|line| Gdb::start(&line));

    a.expect(&format!("break {}\ncontinue\nnext", line_of("ping sends")), &["mailbox_receive"]);
    b.expect(
        "monitor events\nmonitor vectors",
        &["link l:", "hold DATA 3", "MSI-X is not enabled"],
    );
    b.expect(
        "break square\ncontinue\nmonitor registers",
        &["=12)", "DATA from the peer: 0x1 0x1 0x1 0xc"],
    );
    a.begin(&format!("break {}\ncontinue", line_of("ping passes")));
    b.expect("finish", &["= 144\n"]);
    b.begin("continue");
    assert_has(&a.finish(), "ping passes");
    let events = a.run("monitor events");
    for event in [
        "signal DATA 3, word 0xc",
        "deliver TX_DONE 3",
        "deliver DATA 3",
        "signal TX_DONE 3, word 0x90",
    ] {
        assert_eq!(events.matches(event).count(), 1, "{events}");
    }
    a.expect("continue", &["exited normally"]);
    tandem.finish().assert_status(0);
}

/// The guest `a` gives its peer three seconds, by its own clock.
fn the_peer_and_the_deadline_stand_still(host: &[&str]) {
    let project = pair(["impatient_ping", "answer"], ["", "gdb = 'b.gdb'", ""]);
    let mut tandem = project.start(&[host, &["--timeout", "5"]].concat());
    let mut gdb = Gdb::attach(&mut tandem, "guest b");
    // The time itself is what this test is about.
    gdb.expect("break square\ncontinue\nshell sleep 6\ndetach", &["=12)"]);
    tandem.finish().assert_status(0);
}

#[test]
fn with_gdb_alone_the_peer_runs_on() {
    let project = pair(["impatient_ping", "answer"], ["", "gdb = 'b.gdb'\ngdb_alone = true", ""]);
    let mut tandem = project.start(&[]);
    Gdb::invitation(&mut tandem, "guest b");
    assert_has(&tandem.finish().assert_status(122).text(), "FAIL: no answer");
}

#[test]
fn a_32_bit_guest_has_32_bit_registers() {
    let scratch = Scratch::new();
    let mut tandem = Process::guest(
        concat!(env!("OUT_DIR"), "/board-rsdt"),
        &["--gdb", &scratch.path("socket")],
    );
    let mut gdb = Gdb::attach(&mut tandem, "the guest");
    gdb.expect(
        "show architecture\nprint/x $eax\nstepi\ncontinue",
        &["\"i386\"", "= 0x2badb002", "exited with code 0125"],
    );
}

/// Any program of this machine can reach a port, so the stub must bear more than gdb would send.
#[test]
fn packets_with_any_numbers_leave_the_stub_serving() {
    const FORMS: [&str; 14] = [
        "m@,@",
        "M@,1:00",
        "p@",
        "P@=00",
        "G@",
        "Hg@",
        "T@",
        "Z0,@,@",
        "Z1,@,@",
        "Z2,@,@",
        "z0,@,@",
        "z2,@,@",
        "qThreadExtraInfo,@",
        "qXfer:features:read:target.xml:@,@",
    ];
    const NUMBERS: [u64; 8] = [0, 1, 3, 0xfff, 1 << 32, 1 << 63, u64::MAX - 1, u64::MAX];
    let scratch = Scratch::new();
    let mut tandem = alone("endless_loop", &["--gdb", &scratch.path("socket")]);
    let line = Gdb::invitation(&mut tandem, "the guest");
    let mut random = fastrand::Rng::with_seed(1);
    for form in FORMS.iter().cycle().take(500) {
        let mut number = |_| format!("{:x}", random.choice(NUMBERS).unwrap());
        let packet = String::from_iter(
            form.chars().map(|it| if it == '@' { number(it) } else { it.into() }),
        );
        let mut stream = UnixStream::connect(scratch.path("socket")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(stream, "${packet}#{:02x}", packet.bytes().fold(0, u8::wrapping_add)).unwrap();
        // The stub answers, or hangs up.
        BufReader::new(stream).skip_until(b'#').expect(&packet);
    }
    Gdb::start(&line).expect("set var is_done = 1\ndetach", &["detached"]);
    assert_has(&tandem.finish().assert_status(0).text(), "PASS");
}

#[test]
fn an_address_that_cannot_be_had_is_refused() {
    let (scratch, taken) = (Scratch::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    for address in [scratch.file("file", "mine"), taken.local_addr().unwrap().to_string()] {
        tandem(&["--kernel", BUGS, "--gdb", &address])
            .assert_refused(&["cannot listen for gdb", &address]);
    }
    assert_has(&tandem(&["--gdb", "0.0.0.0:1234"]).assert_status(2).stderr, "only on this machine");
}

/// gdb runs here, and Linux moves into the emulated host if it must.
#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn linux_and_its_remote_processor_each_have_a_gdb() {
    let scratch = Scratch::new();
    let remote = format!("{},gdb={}", built_firmware("c.elf"), scratch.path("remote"));
    let command = "until [ -e /dev/rpmsg0 ]; do sleep 0.1; done; exec 3<>/dev/rpmsg0; echo hi >&3; head -n 1 <&3; sync";
    let kernel = prepared("GUEST").replace("bzImage", "vmlinux");
    let options = ["--gdb", &scratch.path("linux"), "--remoteproc", &remote, "--exec", command];
    let mut tandem = Process::guest(
        &kernel,
        &[&options[..], &["--check", "--cmdline", "quiet", "--boot-timeout", "600"]].concat(),
    );

    // That address is not mapped at the first instruction.
    let mut linux = Gdb::attach(&mut tandem, "the guest");
    linux.expect(
        "break start_kernel\ncontinue\nstepi\nprint $pc",
        &["in start_kernel ()", "<start_kernel+"],
    );
    linux.begin("delete\ncontinue");
    let mut remote = Gdb::attach(&mut tandem, "remote processor c");
    linux.0.signal(Signal::SIGINT);
    assert_has(&linux.finish(), "SIGINT");
    linux.begin("break ksys_sync\ncontinue\nbacktrace");
    remote.expect("break rpmsg_send\ncontinue\nprint message.length", &["= 3\n"]);
    remote.expect("detach", &["detached"]);
    assert_has(&linux.finish(), "sys_sync ()");
    linux.expect("delete\ncontinue", &["The run is over", "exited"]);
    assert_eq!(tandem.finish().assert_status(0).text(), "hi\n");
}
