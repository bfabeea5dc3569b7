use crate::kernel::built;
use crate::shell::Shell;
use crate::support::process::Process;
use crate::support::terminal::Terminal;

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn commands_typed_while_the_kernel_floods_the_console_all_run() {
    let mut shell = Shell::start(&built("bzImage"), &["--cmdline", "printk.devkmsg=on"]);
    shell.run("mkfifo /go; { cat /go; while [ ! -e /stop ]; do echo '<1>flood' >/dev/kmsg; done; } & true");
    shell.0.send("echo >/go\n");
    for number in 0..100 {
        shell.0.stdout.until("flood");
        shell.0.send(format!("echo {number} >>/ran\n"));
    }
    shell.run("touch /stop; wait");
    assert_eq!(
        shell.run("cat /ran"),
        (0..100).map(|n| n.to_string()).collect::<Vec<_>>().join("\n")
    );
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_kernel_alone_gives_an_interactive_shell() {
    let mut terminal = Terminal::new();
    let process =
        Process::guest_with(&built("bzImage"), &["--cmdline", "quiet"], |it| terminal.attach(it));
    terminal.screen.until("# ");
    terminal.press("sh -c 'echo $((6 * 7)); exec sleep 1000'\r");
    terminal.screen.until("42");
    terminal.press("\x03");
    terminal.screen.until("# ");
    terminal.press("exit\r");
    process.finish().assert_ended(0, "poweroff");
    assert!(terminal.is_restored());
}
