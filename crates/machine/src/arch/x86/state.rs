//! A vCPU's state, as plain data.

use std::io;
use std::ops::Range;

use kvm_bindings::{
    Msrs, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_sregs, kvm_vcpu_events,
    kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use serde::{Deserialize, Serialize};
use tandem_devices::host::Result;
use tandem_os::Context;

use super::registers::{Registers, TSC, set_special, set_tsc};

/// KVM keeps the memory type ranges for a guest, but does not list them.
const MTRRS: [Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// KVM lists those of Hyper-V, which no guest of ours is offered.
const HYPER_V_MSRS: Range<u32> = 0x4000_0000..0x4000_0200;

/// All that KVM keeps for one vCPU. The VM's interrupt controllers and clock are not part of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VcpuState {
    mp_state: kvm_mp_state,
    registers: Registers,
    xsave: Vec<u32>,
    /// `None` where KVM has no extended control registers.
    xcrs: Option<kvm_xcrs>,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    /// Without the time-stamp counter.
    msrs: Vec<kvm_msr_entry>,
    pub(crate) tsc: u64,
    events: kvm_vcpu_events,
}

impl VcpuState {
    pub(crate) fn save(kvm: &Kvm, vcpu: &VcpuFd) -> Result<Self> {
        let action = "save a vCPU";
        let listed = kvm.get_msr_index_list().context(action)?;
        let listed = listed.as_slice().iter().copied().filter(|it| !HYPER_V_MSRS.contains(it));
        let indices = Vec::from_iter(listed.chain(MTRRS.into_iter().flatten()));
        // Read this first, because KVM_GET_MP_STATE processes a pending INIT or SIPI.
        let mp_state = vcpu.get_mp_state().context(action)?;
        let mut msrs = read_msrs(vcpu, &indices).context(action)?;
        Ok(Self {
            mp_state,
            registers: Registers::read(vcpu)?,
            xsave: vcpu.get_xsave().context(action)?.region.into(),
            xcrs: if kvm.check_extension(Cap::Xcrs) {
                Some(vcpu.get_xcrs().context(action)?)
            } else {
                None
            },
            debug: vcpu.get_debug_regs().context(action)?,
            apic: vcpu.get_lapic().context(action)?,
            tsc: msrs.extract_if(.., |it| it.index == TSC).last().map_or(0, |it| it.data),
            msrs,
            events: vcpu.get_vcpu_events().context(action)?,
        })
    }

    /// The order matters: the special registers turn the local APIC on, the APIC's state must be
    /// there before the MSR of its timer, and setting the registers drops pending events.
    pub(crate) fn restore(&self, vcpu: &mut VcpuFd, tsc: u64, is_first: bool) -> Result {
        let (action, Registers { general, special }) = ("restore a vCPU", self.registers);
        vcpu.set_mp_state(self.mp_state).context(action)?;
        vcpu.set_regs(&general).context(action)?;
        // The page tables have changed under the TLB, which KVM flushes only for a new CR3.
        const WRITE_THROUGH: u64 = 1 << 3;
        set_special(vcpu, kvm_sregs { cr3: special.cr3 ^ WRITE_THROUGH, ..special })
            .context(action)?;
        set_special(vcpu, special).context(action)?;
        vcpu.get_kvm_run().ready_for_interrupt_injection = 0;
        let mut xsave = kvm_xsave::default();
        xsave.region.iter_mut().zip(&self.xsave).for_each(|(word, saved)| *word = *saved);
        // SAFETY: KVM reads past these 4 KiB only in a process that has asked the kernel for larger
        // guest states, such as AMX. `get_xsave` fails there, so no `VcpuState` could exist.
        unsafe { vcpu.set_xsave(&xsave) }.context(action)?;
        if let Some(xcrs) = &self.xcrs {
            vcpu.set_xcrs(xcrs).context(action)?;
        }
        vcpu.set_debug_regs(&self.debug).context(action)?;
        // KVM takes a value within a second of the current one as a wish to match the other vCPUs, and
        // ignores it. So the first vCPU jumps far away and back, and the others then match it.
        if is_first {
            set_tsc(vcpu, tsc.wrapping_add(1 << 50))?;
        }
        set_tsc(vcpu, tsc)?;
        vcpu.set_lapic(&self.apic).context(action)?;
        write_msrs(vcpu, &self.msrs).context(action)?;
        vcpu.set_vcpu_events(&self.events).context(action)
    }
}

/// Reads the MSRs in `indices`. KVM lists some that this vCPU may lack, and KVM_GET_MSRS stops at
/// each of those, so they are skipped.
fn read_msrs(vcpu: &VcpuFd, indices: &[u32]) -> io::Result<Vec<kvm_msr_entry>> {
    let wanted =
        Vec::from_iter(indices.iter().map(|&index| kvm_msr_entry { index, ..Default::default() }));
    let (mut left, mut found) = (&wanted[..], Vec::new());
    while !left.is_empty() {
        let mut msrs =
            Msrs::from_entries(&left[..left.len().min(255)]).map_err(io::Error::other)?;
        let count = vcpu.get_msrs(&mut msrs)?;
        found.extend(&msrs.as_slice()[..count]);
        left = &left[count.max(1)..];
    }
    Ok(found)
}

/// Writes the MSRs. One that KVM refuses is an error only if it does not already have that value.
fn write_msrs(vcpu: &VcpuFd, mut left: &[kvm_msr_entry]) -> io::Result<()> {
    while let Some(first) = left.first() {
        let msrs = Msrs::from_entries(&left[..left.len().min(255)]).map_err(io::Error::other)?;
        let count = vcpu.set_msrs(&msrs)?;
        if count == 0 && read_msrs(vcpu, &[first.index])? != [*first] {
            return Err(io::Error::other(format!("KVM refuses MSR {:#x}", first.index)));
        }
        left = &left[count.max(1)..];
    }
    Ok(())
}
