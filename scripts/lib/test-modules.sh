# shellcheck shell=bash
# Builds the modules that tests load. It needs common.sh.
# shellcheck disable=SC2154 # $repo and $cache are set there

# Builds the modules in tests/guest/$2 for our kernel $1, as a user would, and prints their folder.
build_test_modules() (
    local guest=${1%/*} build modules
    build=$(realpath "$guest/build")
    modules=$cache/test-$2-${build##*/}
    lock "${build##*/}"
    mkdir -p "$modules" && cp -u "$repo/tests/guest/$2"/* "$modules"
    make -s -C "$build" M="$modules" KBUILD_EXTRA_SYMBOLS="$guest/Module.symvers" \
        KCFLAGS="-I$repo/guest/linux" >&2
    echo "$modules"
)

# Builds tests/guest/faulty for Debian's kernel $1, which cannot mount a share. Prints the path of an
# initrd: our initramfs $2 with /faulty.ko added.
build_stock_faulty() (
    local release=${1##*/vmlinuz-} root package
    local common=linux-headers-${release%-cloud-amd64}-common
    root=$cache/stock-headers-$release
    lock stock-headers
    if [[ ! -d $root ]]; then
        rm -rf "$root.new" && mkdir "$root.new"
        for package in "linux-headers-$release" "$common" "linux-kbuild-${release%-cloud-amd64}"; do
            package=$(unpacked "$package")
            cp -al "$package/." "$root.new"
        done
        # It names its other half by the path at which that would be installed.
        sed -i "s| /usr/src/| $root/usr/src/|" "$root.new/usr/src/linux-headers-$release/Makefile"
        mv "$root.new" "$root"
    fi
    mkdir -p "$root/faulty" && cd "$root/faulty" && cp -u "$repo"/tests/guest/faulty/* .
    make -s -C "$root/usr/src/linux-headers-$release" M="$PWD" CC=gcc CONFIG_DEBUG_INFO_BTF_MODULES= >&2
    { cat "$2" && echo faulty.ko | cpio --quiet -o -H newc; } >initrd.new
    mv initrd.new initrd.cpio
    echo "$PWD/initrd.cpio"
)
