//! Reads the host's settings that affect latency and memory use. Nothing here changes one.

use std::collections::BTreeSet;
use std::time::Duration;

use tandem_machine::HostFacts;

/// A setting of the host, in words. Programs should not parse them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The setting's name.
    pub name: &'static str,
    /// Its value on this host.
    pub value: String,
    /// What would make guests quicker, if anything would.
    pub advice: Option<&'static str>,
}

fn read(path: impl AsRef<std::path::Path>) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().into())
}

fn setting(
    name: &'static str,
    value: impl Into<String>,
    is_best: bool,
    advice: &'static str,
) -> Setting {
    Setting { name, value: value.into(), advice: (!is_best).then_some(advice) }
}

pub(super) fn all(facts: &HostFacts) -> Vec<Setting> {
    let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
    let huge_pages = huge_pages.as_deref().and_then(|it| it.split(['[', ']']).nth(1));
    let isolated = read("/sys/devices/system/cpu/isolated").filter(|list| !list.is_empty());
    let spare = facts.spare_cpus();
    vec![
        halt_polling(),
        interrupt_hardware(),
        mitigations(),
        governor(),
        setting(
            "isolated CPUs",
            isolated.as_deref().unwrap_or("none"),
            isolated.is_some(),
            "for the lowest p99, boot with isolcpus= and --pin guests there",
        ),
        setting("spare CPUs", spare.to_string(), spare >= 2, "two guests that poll need two"),
        setting(
            "huge pages",
            huge_pages.unwrap_or("none"),
            facts.has_huge_pages(),
            "set transparent_hugepage=madvise for --huge-pages",
        ),
        async_page_faults(facts.has_async_pf, &read("/proc/swaps").unwrap_or_default()),
    ]
}

fn halt_polling() -> Setting {
    let time = read("/sys/module/kvm/parameters/halt_poll_ns").and_then(|ns| ns.parse().ok());
    let value = time.map_or("unknown".into(), |ns| format!("{:?}", Duration::from_nanos(ns)));
    setting("halt polling", value, time != Some(0), "give --host-halt-poll 200us, or --low-latency")
}

fn interrupt_hardware() -> Setting {
    let switches =
        [("APICv", "kvm_intel/parameters/enable_apicv"), ("AVIC", "kvm_amd/parameters/avic")];
    let found = switches.into_iter().find_map(|(name, path)| {
        Some((name, matches!(read(format!("/sys/module/{path}"))?.as_str(), "Y" | "1")))
    });
    let value =
        found.map(|(name, is_on)| format!("{name} is {}", if is_on { "on" } else { "off" }));
    setting(
        "APICv or AVIC",
        value.as_deref().unwrap_or("neither"),
        found.is_none_or(|it| it.1),
        "where the CPU has it, kvm_intel.enable_apicv=1 or kvm_amd.avic=1 spares an exit for each interrupt",
    )
}

fn mitigations() -> Setting {
    let flaws = std::fs::read_dir("/sys/devices/system/cpu/vulnerabilities").into_iter().flatten();
    let mitigated =
        flaws.flatten().filter(|it| read(it.path()).is_some_and(|it| it.contains("Mitigation")));
    let names =
        BTreeSet::from_iter(mitigated.map(|it| it.file_name().to_string_lossy().into_owned()));
    let value =
        if names.is_empty() { "none".into() } else { Vec::from_iter(names.clone()).join(", ") };
    let advice = "they add to each exit; keep them wherever guests are not trusted";
    setting("mitigations", value, names.is_empty(), advice)
}

fn governor() -> Setting {
    let policies = std::fs::read_dir("/sys/devices/system/cpu/cpufreq").into_iter().flatten();
    let names = BTreeSet::from_iter(
        policies.flatten().filter_map(|it| read(it.path().join("scaling_governor"))),
    );
    let is_best = names.iter().all(|name| name == "performance");
    let value = if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") };
    setting("governor", value, is_best, "the governor \"performance\" gives steadier times")
}

/// `swaps` is the content of /proc/swaps.
fn async_page_faults(is_offered: bool, swaps: &str) -> Setting {
    let devices = Vec::from_iter(swaps.lines().skip(1));
    let (value, advice) = match (is_offered, devices.iter().all(|it| it.starts_with("/dev/zram"))) {
        (false, _) => ("cannot work: KVM lacks them", Some("use Linux 5.8 or later")),
        (true, _) if devices.is_empty() => ("idle: KVM has them, and the host has no swap", None),
        (true, true) => ("idle: KVM has them, and zram makes no guest wait", None),
        (true, false) => ("work: KVM has them, and the host swaps to disk", None),
    };
    Setting { name: "async page faults", value: value.into(), advice }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn async_page_faults_need_kvm_and_a_disk() {
        let verdict = |is_offered, devices: &str| {
            async_page_faults(is_offered, &format!("Filename Type\n{devices}")).value
        };
        assert!(verdict(false, "/swapfile file").starts_with("cannot work"));
        assert!(verdict(true, "").contains("no swap"));
        assert!(verdict(true, "/dev/zram0 partition").contains("zram"));
        assert!(verdict(true, "/dev/zram0 partition\n/dev/vda partition").starts_with("work"));
    }
}
