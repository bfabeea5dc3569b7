//! The CPUID of each vCPU. The topology is one package, whose cores have one thread each.

use std::arch::x86_64::__cpuid;
use std::io;

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};
use tandem_devices::host::Result;
use tandem_os::Context;
use tandem_spec::Tuning;

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const KVM_FEATURES: u32 = 0x4000_0001;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_TOPOLOGY_V2: u32 = 0x8000_0026;

const VMX: u32 = 1 << 5;
const SVM: u32 = 1 << 2;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;

/// KVM_FEATURE_ASYNC_PF and KVM_FEATURE_ASYNC_PF_INT. Linux uses the first only with the second.
const ASYNC_PF: u32 = 1 << 4 | 1 << 14;
const ASYNC_PF_WHEN_NESTED: u32 = 1 << 10;
const PV_UNHALT: u32 = 1 << 7;
const DEDICATED_CPU_HINT: u32 = 1;

pub(super) fn has_virtualization_extensions() -> bool {
    __cpuid(FEATURES).ecx & VMX != 0 || __cpuid(EXTENDED_FEATURES).ecx & SVM != 0
}

/// The CPUID leaves that KVM supports, before the topology is filled in.
pub(crate) struct Cpuid(Vec<kvm_cpuid_entry2>);

impl Cpuid {
    pub(crate) fn new(kvm: &Kvm) -> Result<Self> {
        let supported =
            kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("read KVM's CPUID")?;
        let mut leaves = supported.as_slice().to_vec();
        let timer = if kvm.check_extension(Cap::TscDeadlineTimer) { TSC_DEADLINE } else { 0 };
        for leaf in leaves.iter_mut().filter(|leaf| leaf.function == FEATURES) {
            leaf.ecx |= HYPERVISOR | timer;
        }
        Ok(Self(leaves))
    }

    pub(crate) fn has_async_pf(&self) -> bool {
        self.leaf(KVM_FEATURES).is_some_and(|leaf| leaf.eax & ASYNC_PF == ASYNC_PF)
    }

    pub(super) fn tuned(&self, tuning: &Tuning) -> Self {
        let mut leaves = self.0.clone();
        let when = |condition: bool, bits: u32| if condition { bits } else { 0 };
        for leaf in leaves.iter_mut().filter(|leaf| leaf.function == KVM_FEATURES) {
            leaf.eax &= !when(!tuning.async_pf, ASYNC_PF | ASYNC_PF_WHEN_NESTED);
            // Without HLT exits, KVM does not know that a vCPU is halted, so a hypercall cannot
            // wake it.
            leaf.eax &= !when(!tuning.idle_exits, PV_UNHALT);
            leaf.edx |= when(tuning.guest_halt_poll, DEDICATED_CPU_HINT);
        }
        Self(leaves)
    }

    /// The width of the physical addresses that a guest can use.
    pub(super) fn address_bits(&self) -> u32 {
        let sizes = self.leaf(SIZES).map(|leaf| leaf.eax.to_le_bytes());
        match sizes {
            Some([_, _, mappable @ (1..), _] | [mappable, ..]) => mappable.into(),
            None => 36,
        }
    }

    pub(super) fn for_vcpu(&self, id: u8, cpus: u8) -> Result<CpuId> {
        let (id, cpus) = (u32::from(id), u32::from(cpus));
        let (ids, id_bits) = (cpus.next_power_of_two(), cpus.next_power_of_two().ilog2());
        // The cores share the last level of cache and nothing else.
        let sharers = |cache: u32| if cache >> 5 & 7 >= 3 { ids - 1 } else { 0 };
        let is_amd = self.leaf(0).is_some_and(|leaf| leaf.ebx != u32::from_le_bytes(*b"Genu"));

        let mut leaves = self.0.clone();
        leaves.retain(|leaf| !matches!(leaf.function, TOPOLOGY | TOPOLOGY_V2 | AMD_TOPOLOGY_V2));
        for leaf in &mut leaves {
            let is_cache = leaf.eax & 0x1f != 0;
            match leaf.function {
                FEATURES => {
                    leaf.ebx = id << 24 | ids << 16 | leaf.ebx & 0xffff;
                    leaf.edx = leaf.edx & !HTT | if cpus > 1 { HTT } else { 0 };
                }
                INTEL_CACHES if is_cache => {
                    leaf.eax = (ids - 1) << 26 | sharers(leaf.eax) << 14 | leaf.eax & 0x3fff;
                }
                AMD_CACHES if is_cache => leaf.eax = sharers(leaf.eax) << 14 | leaf.eax & 0x3fff,
                SIZES if is_amd => leaf.ecx = id_bits << 12 | (cpus - 1),
                AMD_TOPOLOGY => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
                _ => {}
            }
        }
        for function in [TOPOLOGY, TOPOLOGY_V2].into_iter().filter(|&f| self.leaf(f).is_some()) {
            // The subleaves are the thread level, the core level and the terminator. Each has an
            // APIC ID shift, a processor count and a level type.
            for (index, (eax, ebx, kind)) in (0..).zip([(0, 1, 1), (id_bits, cpus, 2), (0, 0, 0)]) {
                let (flags, ecx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kind << 8 | index);
                let padding = Default::default();
                leaves.push(kvm_cpuid_entry2 {
                    function,
                    index,
                    flags,
                    eax,
                    ebx,
                    ecx,
                    edx: id,
                    padding,
                });
            }
        }
        CpuId::from_entries(&leaves).map_err(io::Error::other).context("build a vCPU's CPUID")
    }

    fn leaf(&self, function: u32) -> Option<&kvm_cpuid_entry2> {
        self.0.iter().find(|leaf| leaf.function == function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Our Linux tests see AMD's leaves; these are Intel's, from a host with 2 threads a core.
    #[test]
    fn an_intel_hosts_topology_does_not_show_through() {
        let leaf = |function, index, eax, ebx| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx,
            ..Default::default()
        };
        let template = Cpuid(vec![
            leaf(0, 0, 0x1f, u32::from_le_bytes(*b"Genu")),
            leaf(FEATURES, 0, 0, 0x1740_0800),
            leaf(INTEL_CACHES, 0, 0x7c00_4121, 0),
            leaf(INTEL_CACHES, 3, 0x7c0f_c163, 0),
            leaf(TOPOLOGY, 0, 1, 2),
        ]);
        let cpuid = template.for_vcpu(5, 6).unwrap();
        let get = |function, index| {
            let leaves = cpuid.as_slice().iter();
            let leaf = leaves.clone().find(|l| (l.function, l.index) == (function, index)).unwrap();
            [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
        };
        assert_eq!(get(FEATURES, 0)[1], 0x0508_0800);
        assert_eq!(get(INTEL_CACHES, 0)[0], 0x1c00_0121);
        assert_eq!(get(INTEL_CACHES, 3)[0], 0x1c01_c163);
        assert_eq!(get(TOPOLOGY, 0), [0, 1, 0x100, 5]);
        assert_eq!(get(TOPOLOGY, 1), [3, 6, 0x201, 5]);
    }
}
