//! `tandem doctor`.

use crate::support::assert_has;
use crate::support::process::tandem;

#[test]
fn doctor_names_the_kind_of_kvm() {
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let is_hardware = flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    let text = tandem(&["doctor"]).assert_status(0).text();
    let kinds: &[&str] =
        if is_hardware { &["hardware KVM", "emulated host"] } else { &["software KVM"] };
    assert!(kinds.iter().any(|kind| text.starts_with(&format!("KVM: {kind}"))), "{text}");
    assert_has(&text, "KVM_CAP_IRQFD");
    assert_eq!(text.contains("tandem with-kvm"), !is_hardware);
}
