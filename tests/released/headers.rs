//! The C headers keep their names, values and layouts. The checks are in headers.c.

use crate::here;
use crate::support::Scratch;
use crate::support::process::{Process, command};

#[test]
fn a_program_for_the_released_headers_compiles_and_reads_the_stored_queue() {
    let scratch = Scratch::new();
    // tandem_mbox.h is for the kernel. headers.c has what it needs of these, so empty ones do.
    std::fs::create_dir(scratch.path("linux")).unwrap();
    scratch.file("linux/mailbox_client.h", "");
    scratch.file("linux/notifier.h", "");

    let (program, source) = (scratch.path("program"), here("headers.c"));
    let mut compiler = command("cc", &["-Wall", "-Wextra", "-Werror", "-o", &program, &source]);
    compiler.current_dir(env!("CARGO_MANIFEST_DIR"));
    compiler.args(["-Iguest/include", "-Iguest/linux", "-I", &scratch.path("")]);
    Process::spawn(&mut compiler).finish().assert_status(0);
    Process::spawn(&mut command(&program, &[&here("stored/queue.mem")])).finish().assert_status(0);
}
