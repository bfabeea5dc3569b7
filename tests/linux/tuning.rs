//! What Linux makes of the tuning options, and of the balloon.

use std::time::Duration;

use tandem::{Share, Vm};

use crate::kernel::{built, tandem_with_linux};
use crate::support::exec::output_of;
use crate::support::{assert_has, prepared};

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_guest_idles_with_haltpoll_when_asked_and_has_no_balloon_at_low_latency() {
    let look = "cat /sys/devices/system/cpu/cpuidle/current_driver; \
        ls /sys/bus/virtio/drivers/virtio_balloon | grep -c virtio; sleep 0.1";
    let run = |more: &[&str]| tandem_with_linux(&[&["--exec", look], more].concat());
    assert_eq!(run(&[]).assert_status(0).text(), "none\n1\n");
    let tuned = run(&["--guest-halt-poll", "on", "--low-latency", "--memory", "96"]);
    assert_eq!(tuned.assert_status(0).text(), "haltpoll\n0\n");
    assert_has(&tuned.stderr, "guest halt polling");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn freed_memory_goes_back_to_the_host_and_is_intact_when_used_again() {
    let guest = Vm::builder(built("bzImage")).cmdline("quiet").memory_bytes(640 << 20);
    let vm = guest.share(Share::new(prepared("PROGRAMS")).read_only()).start().unwrap();
    let run = |command: &str| output_of(&vm, command);
    let uptime =
        || Duration::from_secs_f64(run("cut -d' ' -f1 /proc/uptime").trim().parse().unwrap());
    run("mkfifo /tmp/full; ./pressure 512 say=full walk=1000 >/tmp/full & head -1 /tmp/full");
    let (full, freed_at) = (vm.stats().memory.resident_bytes, uptime());
    assert!(full > 512 << 20, "{full}");
    run("killall pressure");
    while full.saturating_sub(vm.stats().memory.resident_bytes) < (512 << 20) / 5 * 4 {
        assert!(uptime() - freed_at < Duration::from_secs(30), "{:?}", vm.stats().memory);
    }
    assert!(vm.stats().memory.reported_free_bytes > 400 << 20);
    // The rest is still being reported meanwhile.
    run("./pressure 512 walk=3 check");
}
