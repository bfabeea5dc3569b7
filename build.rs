//! Compiles the freestanding guests: the probe for the binary, and those of the tests.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cli")]
    {
        const KIT: &str = "guest/bare/user.c guest/probe/link.c guest/probe/report.c";
        build_guest(&format!("{KIT} guest/probe/probe.c"), "probe.elf");
        // The published package has no tests.
        if std::path::Path::new("tests/guest").exists() {
            build_guest("tests/guest/chaos.c", "chaos.elf");
            build_guest("tests/guest/node.c", "node.elf");
            build_guest("tests/guest/puppet.c", "puppet.elf");
            build_guest("tests/guest/ivshmem/exchange.c tests/guest/ivshmem/x86.c", "exchange.elf");
            build_guest(&format!("{KIT} benches/guest/workloads.c"), "workloads.elf");
            link_into_tests("tests/queue/c_end.c");
        }
    }
}

#[cfg(feature = "cli")]
fn link_into_tests(source: &str) {
    println!("cargo::rerun-if-changed={source}");
    let mut build = cc::Build::new();
    for object in build.file(source).include("guest/include").opt_level(2).compile_intermediates() {
        println!("cargo::rustc-link-arg-tests={}", object.display());
    }
}

#[cfg(feature = "cli")]
fn build_guest(sources: &str, output: &str) {
    // The host's CFLAGS are left out: they are for programs that have a C library and SSE.
    const FLAGS: &str = "-std=gnu11 -O2 -Wall -Wextra -Wno-unused-parameter -ffreestanding \
        -mgeneral-regs-only -mno-red-zone -march=x86-64 -fno-pic -fno-stack-protector \
        -fcf-protection=none -fno-asynchronous-unwind-tables -Iguest/bare -Iguest/include -Iguest/probe \
        -nostdlib -static -no-pie -s -Wl,-T,guest/bare/link.ld,--build-id=none,-z,max-page-size=4096";

    for input in sources.split(' ').chain(["guest/bare", "guest/include", "guest/probe"]) {
        println!("cargo::rerun-if-changed={input}");
    }
    let compiler = cc::Build::new().get_compiler();
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let result = std::process::Command::new(compiler.path())
        .args(FLAGS.split_whitespace())
        .args(["guest/bare/start.S", "guest/bare/bare.c", "guest/bare/pci.c"])
        .args(sources.split(' '))
        .args(["-o"])
        .arg(std::path::Path::new(&folder).join(output))
        .status();
    match result {
        Ok(status) => assert!(status.success(), "cannot compile {sources}"),
        Err(error) => panic!("cannot run {}: {error}; install gcc", compiler.path().display()),
    }
}
