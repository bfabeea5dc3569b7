//! Linux's own options can make it use any of the board's timers, interrupt controllers and tables.

use crate::kernel::tandem_with_linux;
use crate::support::Scratch;

const CLOCKS: &str = "cat /sys/devices/system/clocksource/*/current_clocksource \
    /sys/devices/system/clockevents/clockevent0/current_device";

/// Names each feature that the kernel does without, and shows the choices that only its log tells.
const CHOICES: &str = "grep -qw x2apic /proc/cpuinfo || echo no x2apic
    grep -q kvm-clock /sys/devices/system/clocksource/*/available_clocksource || echo no kvm-clock
    test -e /sys/firmware/acpi || echo no ACPI
    grep -q ECAM /proc/iomem || echo no ECAM
    dmesg | grep -o -e 'Disabling APIC timer' -e 'Ignoring host bridge windows'";

/// Boots with each option, and looks for the signs of its effect. The sleep needs a timer's interrupt,
/// and the share a PCI device's.
fn check(cases: &[(&str, &[&str])]) {
    let scratch = Scratch::new();
    scratch.file("file", "shared\n");
    let share = format!("{}:/mnt", scratch.path(""));
    let look = format!(
        "{CHOICES}; sleep 0.02 && cat /mnt/file && echo cpus $(nproc) && {CLOCKS} /proc/interrupts /proc/iomem"
    );
    for (option, signs) in cases {
        let cmdline = format!("quiet {option}");
        let finished = tandem_with_linux(&[
            "--cpus",
            "2",
            "--strict",
            "--share",
            &share,
            "--cmdline",
            &cmdline,
            "--exec",
            &look,
        ]);
        assert_eq!(finished.status, Some(0), "{option}: {}", finished.stderr);
        let text = finished.text();
        for sign in *signs {
            assert!(text.contains(sign), "{option}: no {sign:?} in {text}");
        }
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn any_interrupt_controller_will_do() {
    check(&[
        ("noapic", &["XT-PIC"]),
        ("nox2apic", &["no x2apic", "IO-APIC"]),
        ("pci=nomsi", &["11-fasteoi"]),
        ("noapic pci=nomsi", &["virtio0, virtio1"]),
    ]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn any_timer_will_do() {
    check(&[
        ("lapic=notscdeadline", &["\nlapic\n"]),
        ("nolapic_timer lapic=notscdeadline", &["Disabling APIC timer", "cpus 2"]),
        ("nolapic", &["\nhpet\n"]),
        ("nolapic hpet=disable", &["\npit\n"]),
        ("no-kvmclock", &["no kvm-clock", "cpus 2"]),
        // Each tick reads these clocks several times, by an exit. The emulated host cannot always keep
        // up with that for two CPUs.
        ("maxcpus=1 no-kvmclock notsc", &["cpus 1\nhpet\n"]),
        ("maxcpus=1 clocksource=hpet", &["cpus 1\nhpet\n"]),
        ("maxcpus=1 clocksource=acpi_pm", &["cpus 1\nacpi_pm\n"]),
    ]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn any_way_to_find_the_cpus_and_the_bus_will_do() {
    check(&[
        ("acpi=off", &["no ACPI", "cpus 2"]),
        ("nosmp", &["cpus 1"]),
        ("pci=noacpi,nomsi", &["11-fasteoi"]),
        ("pci=conf1", &["no ECAM", "PCI-MSIX"]),
        ("pci=nocrs", &["Ignoring host bridge windows", "fef00000-feffffff : PCI ECAM"]),
    ]);
}
