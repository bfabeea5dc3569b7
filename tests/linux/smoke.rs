//! One boot that any kernel must pass on any host. `scripts/test --hosts` runs it on each.

use crate::kernel::tandem_with_linux;

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn both_cpus_start_and_the_kernel_has_no_complaint() {
    let complaints = "WARNING|BUG|Firmware Bug|unchecked MSR|ACPI.*(Error|Warning)";
    let look = format!("nproc; dmesg | grep -E '{complaints}'; dmesg | grep -c 'Linux version'");
    let finished = tandem_with_linux(&["--cpus", "2", "--cmdline", "quiet", "--exec", &look]);
    assert_eq!(finished.assert_status(0).text(), "2\n1\n");
}
