# shellcheck shell=bash
# What the scripts share: messages, the cache, and Debian's packages.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=$(realpath -m "${TANDEM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tandem}")
export repo cache

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 125
}

# Prints a short name for standard input's content.
digest() { sha256sum | cut -c1-16; }

# Holds the cache's lock called $1 until this shell or subshell ends.
lock() {
    mkdir -p "$cache/locks"
    exec {lock_fd}>"$cache/locks/$1"
    flock -w 2 "$lock_fd" || { say "waiting for another script that holds $cache/locks/$1" && flock "$lock_fd"; }
}

is_debian() { grep -qsx 'ID=debian' /etc/os-release; }

# Ubuntu has the tools under Debian's names, but not Debian's kernels.
is_like_debian() { grep -qsxE 'ID(_LIKE)?=.*\<debian\>.*' /etc/os-release; }

has_usable_kvm() { [[ -r /dev/kvm && -w /dev/kvm ]]; }

has_hardware_kvm() { has_usable_kvm && grep -qwE 'vmx|svm' /proc/cpuinfo; }

apt_get() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" \
        </dev/null >/dev/null
}

# Takes PACKAGE:PROOF pairs, where PROOF is a command, a header or an absolute path that the
# package brings. Installs the missing ones on Debian and Ubuntu, and names them elsewhere.
require() {
    local pair proof missing=()
    for pair; do
        proof=${pair#*:}
        command -v "$proof" >/dev/null || [[ -e /usr/include/$proof || $proof == /* && -e $proof ]] ||
            missing+=("${pair%%:*}")
    done
    ((${#missing[@]})) || return 0
    is_like_debian || die "install these packages (Debian's names) and try again: ${missing[*]}"
    say "installing ${missing[*]}"
    apt_get update || say "apt-get update failed; trying the lists that are here"
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        die "cannot install ${missing[*]}; install them as root and try again"
}

require_kernel_tools() {
    require gcc:gcc libc6-dev:stdio.h make:make flex:flex bison:bison bc:bc perl:perl \
        libelf-dev:gelf.h xz-utils:xz lz4:lz4 zstd:zstd curl:curl
}

require_emulator() { has_hardware_kvm || require qemu-system-x86:qemu-system-x86_64 xz-utils:xz; }

require_venv() {
    require python3:/usr/bin/python3
    /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || require python3-venv:/no/proof
}

# Prints field $2 of the version of package $1 that apt would install.
package_field() {
    { apt-cache show --no-all-versions "$1" 2>/dev/null || true; } | sed -n "s/^$2: //p"
}

# Unpacks Debian's package $1 into the cache, without installing it, and prints
# the folder. A package is fetched once: delete the folder to take a newer one.
unpacked() (
    local package=$1 folder=$cache/debian/$1
    lock "debian-$package"
    if [[ ! -d $folder ]]; then
        is_debian || { is_like_debian && [[ $package != linux-* ]]; } ||
            die "this step needs Debian's package $package; unpack it into $folder"
        say "fetching $package"
        rm -rf "$folder.new" && mkdir -p "$folder.new" && cd "$folder.new" || exit
        download "$package" || { apt_get update; download "$package"; } ||
            die "cannot download $package with apt-get"
        dpkg -x ./*.deb root && mv root "$folder" && rm -r "$folder.new" || exit
    fi
    echo "$folder"
)

# linux-amd64 and linux-cloud-amd64 stand for Debian's current 6.12 images, and linux-6.1-amd64 for
# its newest 6.1, which only Debian 12 has.
download() {
    local package=$1 flavour=${1#linux-}
    if [[ $package == linux-amd64 || $package == linux-cloud-amd64 ]]; then
        package=$(package_field "linux-image-6.12-$flavour" Depends)
        [[ $package ]] || package=$(package_field "linux-image-$flavour" Depends)
    elif [[ $package == linux-6.1-amd64 ]]; then
        package=$(apt-cache pkgnames linux-image-6.1.0- | sed -n '/-[0-9]*-amd64$/p' | sort -V | tail -n 1)
    fi
    [[ $package ]] && apt-get -qq download "${package%% *}" &>/dev/null
}

# Copies the modules $3... of Debian's unpacked kernel $1, and those that they need, into the folder
# $2. They are numbered in the order in which to load them, and unpacked here, where it is quick.
copy_modules() (
    local package=${1%/boot/*} release=${1##*/vmlinuz-} count=10 module
    lock "modules-$release"
    [[ -d $package/lib ]] || ln -s usr/lib "$package/lib"
    [[ -e $package/lib/modules/$release/modules.dep.bin ]] || /sbin/depmod -b "$package" "$release"
    mkdir -p "$2"
    /sbin/modprobe -d "$package" -S "$release" -C /dev/null --show-depends -a "${@:3}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            count=$((count + 1))
            xz -dcf "$module" >"$2/$count-$(basename "$module" .xz)"
        done
)

# Prints the path of a statically linked busybox.
static_busybox() {
    local found
    if found=$(command -v busybox) && ! ldd "$found" &>/dev/null; then
        echo "$found"
    else
        is_like_debian || die "install a statically linked busybox (Debian's name: busybox-static)"
        found=$(unpacked busybox-static) && find "$found" -type f -path '*/bin/busybox'
    fi
}

# Debian's own Rust is too old, and rustup is the user's to install.
require_rust() {
    command -v cargo >/dev/null || PATH=$HOME/.cargo/bin:$PATH
    command -v cargo >/dev/null || die "install Rust 1.95 or later (see https://rustup.rs) and try again"
}

# Prints $TANDEM_BINARY, or else the path of this checkout's Tandem, which it builds first.
tandem_binary() (
    [[ -z ${TANDEM_BINARY-} ]] || { echo "$TANDEM_BINARY" && exit; }
    require_rust
    require gcc:gcc libc6-dev:stdio.h
    cd "$repo" || exit
    cargo build --locked --quiet --bin tandem >&2 </dev/null || die "cannot build Tandem"
    realpath "${CARGO_TARGET_DIR:-target}/debug/tandem"
)

# Reads cargo's JSON messages, and prints the folder in which build.rs has put the freestanding guests.
small_guests_folder() { jq -r 'select(.out_dir and (.package_id | contains("tandem-vmm"))).out_dir'; }

# Points cargo at the cache's build folder for copies of Tandem, and locks it. The copies share
# their dependencies, and are not optimised, since each takes longer to build than to test.
# Tandem's own files are removed, or cargo could take one copy's for another's.
use_shared_target() {
    lock install-target
    export CARGO_TARGET_DIR=$cache/install-target CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
    [[ ! -d $CARGO_TARGET_DIR ]] || find "$CARGO_TARGET_DIR" -mindepth 1 -name '*tandem*' -prune -exec rm -rf {} +
}
