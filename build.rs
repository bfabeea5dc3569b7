//! Compiles the freestanding guests: the probe for the binary, and those of the tests.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cli")]
    {
        build_guest(&["guest/probe/probe.c"], "probe.elf");
        // The published package has no tests.
        if std::path::Path::new("tests/guest").exists() {
            build_guest(&["tests/guest/puppet.c"], "puppet.elf");
            build_guest(
                &["tests/guest/ivshmem/exchange.c", "tests/guest/ivshmem/x86.c"],
                "exchange.elf",
            );
        }
    }
}

#[cfg(feature = "cli")]
fn build_guest(sources: &[&str], output: &str) {
    // The host's CFLAGS are left out: they are for programs that have a C library and SSE.
    const FLAGS: &str = "-std=gnu11 -O2 -Wall -Wextra -Wno-unused-parameter -ffreestanding \
        -mgeneral-regs-only -mno-red-zone -march=x86-64 -fno-pic -fno-stack-protector \
        -fcf-protection=none -fno-asynchronous-unwind-tables -Iguest/bare -Iguest/include \
        -nostdlib -static -no-pie -s -Wl,-T,guest/bare/link.ld,--build-id=none,-z,max-page-size=4096";

    for input in [sources, &["guest/bare", "guest/include"]].concat() {
        println!("cargo::rerun-if-changed={input}");
    }
    let compiler = cc::Build::new().get_compiler();
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let result = std::process::Command::new(compiler.path())
        .args(FLAGS.split_whitespace())
        .args(["guest/bare/start.S", "guest/bare/bare.c", "guest/bare/pci.c"])
        .args(sources)
        .args(["-o"])
        .arg(std::path::Path::new(&folder).join(output))
        .status();
    match result {
        Ok(status) => assert!(status.success(), "cannot compile {sources:?}"),
        Err(error) => panic!("cannot run {}: {error}; install gcc", compiler.path().display()),
    }
}
