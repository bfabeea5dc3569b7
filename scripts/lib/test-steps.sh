# shellcheck shell=bash
# The steps of scripts/test, which has built the tests and the guests.
# shellcheck disable=SC2154 # $repo and $results are set there

in_host() { CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=$repo/scripts/with-kvm "$@"; }

on_kvm() { if has_usable_kvm; then "$@"; else in_host "$@"; fi; }

linux_tests() { in_host cargo test --locked --test "$1" -- --include-ignored "${@:2}"; }

smoke() { cargo test --locked --bench suite -- --smoke --out "$results/bench-$1" "${@:2}"; }

step_lints() {
    local feature templates=crates/templates/embedded
    cargo fmt --all --check
    rustfmt --check --edition 2024 tests/guest/firmware.rs $templates/rust/{build,src/main}.rs
    cargo clippy --locked --quiet --all-targets -- -D warnings
    cargo clippy --locked --quiet --package tandem-fuzz --features libfuzzer --examples -- -D warnings
    # Only this package, since the fuzzer's would turn `system` on.
    for feature in '' boot-cache diagnostics gdb linux rpmsg system; do
        cargo clippy --locked --quiet --package tandem-vmm --no-default-features --features "$feature" \
            -- -D warnings
    done
    RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps --quiet
    shellcheck -x .ci/run scripts/lib/* scripts/[!l]* guest/rootfs/init guest/rootfs/bin/* \
        crates/emulator/src/{init,finish} $templates/*/test.sh
    gcc -fsyntax-only -Wall -Wextra -Wno-unused-parameter -Werror -mgeneral-regs-only \
        -Iguest/bare -Iguest/include -Iguest/probe guest/{bare,probe}/*.c {tests,benches}/guest/*.c \
        tests/guest/board/*.c $templates/*/firmware.c
    gcc -fsyntax-only -Wall -Wextra -Werror -Iguest/include guest/{agent,tools}/*.c tests/queue/*.c
    # The queue's header also serves firmware in plain C99, and C++.
    gcc -fsyntax-only -std=c99 -pedantic -ffreestanding -Wall -Wextra -Wconversion -Werror guest/include/tandem_queue.h
    g++ -fsyntax-only -Wall -Wextra -Werror -x c++ guest/include/tandem_linux.h
}

# Prints cargo's option for each test binary of every crate that a step runs, except those named.
test_binaries() {
    cargo metadata --locked --no-deps --format-version 1 | jq -r '
        [.packages[].targets[] | select(.kind == ["test"]).name] - ["soak", "debug_kernel"] - $ARGS.positional
        | "--test=" + unique[]' --args "$@"
}

build_tests() {
    local options binaries
    options=$(test_binaries)
    mapfile -t binaries <<<"$options"
    cargo test --locked --quiet --workspace --no-run --lib --bins "${binaries[@]}"
}

# Every test binary that has no step of its own.
step_any_kvm() {
    local options binaries skipped=()
    [[ $TANDEM_RELEASED ]] || skipped=(--skip released_binary::)
    options=$(test_binaries linux swap scripts emulated gdb templates)
    mapfile -t binaries <<<"$options"
    on_kvm cargo test --locked --workspace --no-fail-fast --lib --bins "${binaries[@]}" \
        -- --include-ignored "${skipped[@]}"
    cargo test --locked --workspace --doc
}

driver_tests=(driver:: loop_guard:: pair:: remoteproc:: rpmsg_attach::)

step_linux_drivers() { linux_tests linux "${driver_tests[@]}"; }

step_linux_others() { linux_tests linux "${driver_tests[@]/#/--skip=}"; }

step_swap() { TANDEM_HOST_SWAP=0 linux_tests swap; }

# These start emulated hosts themselves.
step_emulated() {
    cargo test --locked --no-fail-fast --test scripts --test emulated --test gdb --test templates -- --include-ignored
}

# Each at its smallest size.
step_benchmarks() {
    on_kvm smoke small --skip linux- --skip swap- ${TANDEM_RELEASED:+--against "$TANDEM_RELEASED"}
    # Outside, each part would start an emulated host of its own.
    in_host smoke linux linux-
    smoke swap swap-
}

step_readme() { scripts/check-readme; }

step_python() { scripts/test-python; }

step_install() { scripts/check-install; }
