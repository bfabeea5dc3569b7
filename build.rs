//! Compiles the freestanding guests: the probe for the binary, and those of the tests.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cli")]
    {
        const PROBE: &str = "guest/probe/link.c guest/probe/report.c";
        build_guest(&format!("{PROBE} guest/probe/probe.c"), "probe.elf");
        // The published package has no tests.
        if std::path::Path::new("tests/guest").exists() {
            build_guest("tests/guest/random_access.c", "random_access.elf");
            build_guest("tests/guest/node.c", "node.elf");
            build_guest("tests/guest/puppet.c", "puppet.elf");
            build_guest("tests/guest/relay.c", "relay.elf");
            build_guest("tests/guest/ivshmem/exchange.c tests/guest/ivshmem/x86.c", "exchange.elf");
            let workloads = ["workloads", "queues", "rpmsg", "interrupts"]
                .map(|it| format!("benches/guest/{it}.c"));
            build_guest(&format!("{PROBE} {}", workloads.join(" ")), "workloads.elf");
            build_guest("-g tests/guest/firmware.c", "firmware.elf");
            build_guest("-g tests/guest/bugs.c", "bugs.elf");
            let board = ["main", "tables", "chips", "devices"]
                .map(|it| format!("tests/guest/board/{it}.c"));
            build_guest(&board.join(" "), "board.elf");
            build_entry_cases();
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
fn build_entry_cases() {
    const USUAL: &str = "-m32 -Wl,-Ttext=0x100000";
    println!("cargo::rerun-if-changed=tests/guest/board");
    let usual =
        ["hpet", "rsdt", "second_cpu", "cpu_count", "firmware_tick"].map(|name| (name, USUAL));
    for (name, flags) in usual.into_iter().chain([
        ("low", "-m32 -Wl,-Ttext=0x1000"),
        ("wide", "-m32 -Wl,-Ttext=0x1000"),
        ("note_name", "-m64 -Wl,-Ttext=0x100000"),
        ("bzimage", "-m32 -Wl,-Ttext=0xffc00,--oformat=binary"),
    ]) {
        let case = name.to_uppercase();
        let link = "-nostdlib -static -no-pie -Wl,-N,--build-id=none";
        compile(
            &format!("{flags} {link} -D{case} tests/guest/board/entry.S"),
            &format!("board-{name}"),
        );
    }
}

#[cfg(feature = "cli")]
fn build_guest(sources: &str, output: &str) {
    // The host's CFLAGS are left out: they are for programs that have a C library and SSE.
    const FLAGS: &str = "-std=gnu11 -O2 -Wall -Wextra -Wno-unused-parameter -ffreestanding \
        -mgeneral-regs-only -mno-red-zone -march=x86-64 -fno-pic -fno-stack-protector \
        -fcf-protection=none -fno-asynchronous-unwind-tables -Iguest/bare -Iguest/include -Iguest/probe \
        -ffunction-sections -fdata-sections -Wl,--gc-sections \
        -nostdlib -static -no-pie -Wl,-T,guest/bare/link.ld,--build-id=none,-z,max-page-size=4096";

    // Only a guest that asks for `-g` keeps its symbols.
    let strip = if sources.starts_with("-g ") { "" } else { "-s" };
    for input in sources.trim_start_matches("-g ").split(' ').chain([
        "guest/bare",
        "guest/include",
        "guest/probe",
    ]) {
        println!("cargo::rerun-if-changed={input}");
    }
    let files = std::fs::read_dir("guest/bare").expect("the kit is there").flatten();
    let files = files.map(|file| file.path().display().to_string());
    let mut kit = Vec::from_iter(files.filter(|file| file.ends_with(['c', 'S'])));
    kit.sort();
    compile(&format!("{FLAGS} {strip} {} {sources}", kit.join(" ")), output);
}

#[cfg(feature = "cli")]
fn compile(arguments: &str, output: &str) {
    let compiler = cc::Build::new().get_compiler();
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let result = std::process::Command::new(compiler.path())
        .args(arguments.split_whitespace())
        .args(["-o"])
        .arg(std::path::Path::new(&folder).join(output))
        .status();
    match result {
        Ok(status) => assert!(status.success(), "cannot compile {output}"),
        Err(error) => panic!("cannot run {}: {error}; install gcc", compiler.path().display()),
    }
}
