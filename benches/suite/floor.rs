//! The floor: the least that a VMM can do for the probe, in raw KVM calls and with no device model.
//! It shares no code with Tandem.

use std::io::Write;
use std::os::fd::FromRawFd;

use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KVM_MAX_CPUID_ENTRIES, KvmIrqRouting, kvm_irq_routing_entry,
    kvm_irq_routing_msi, kvm_msi, kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VcpuExit, VcpuFd, VmFd};
use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
use tandem::Mode;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::error::Result;
use crate::programs::RAM_MIB;

/// With this first argument, the benchmark program acts as the floor.
pub const COMMAND: &str = "--be-the-floor";

const START_INFO: u64 = 0x2000;
const CMDLINE: u64 = 0x3000;
const DOORBELL: u64 = 0xc000_0000;
const ROUTE: u32 = 24;
const MSI_ADDRESS: u32 = 0xfee0_0000;
const VECTOR: u32 = 0x40;

/// Takes the kernel, the mode, the command line, and the eventfds to receive and to send on.
pub fn main(arguments: &[String]) -> Result {
    let [kernel, mode, cmdline, incoming, outgoing] = arguments else {
        return Err("wrong arguments".into());
    };
    // SAFETY: the parent passed two open eventfds, which nothing else here owns.
    let [incoming, outgoing] =
        [incoming.parse()?, outgoing.parse()?].map(|fd| unsafe { EventFd::from_raw_fd(fd) });
    let (kvm, mode) = (Kvm::new()?, mode.parse::<Mode>()?);
    let vm = kvm.create_vm()?;
    let mut vcpu = boot(&kvm, &vm, kernel, &format!("{cmdline} pingpong_doorbell={DOORBELL}"))?;

    if mode == Mode::Both {
        vm.register_ioevent(&outgoing, &IoEventAddress::Mmio(DOORBELL), NoDatamatch)?;
    }
    if mode == Mode::Simple {
        let msi = kvm_msi { address_lo: MSI_ADDRESS, data: VECTOR, ..Default::default() };
        std::thread::spawn(move || while incoming.read().is_ok() && vm.signal_msi(msi).is_ok() {});
        return run(&mut vcpu, &outgoing);
    }
    let mut route =
        kvm_irq_routing_entry { gsi: ROUTE, type_: KVM_IRQ_ROUTING_MSI, ..Default::default() };
    route.u.msi =
        kvm_irq_routing_msi { address_lo: MSI_ADDRESS, data: VECTOR, ..Default::default() };
    vm.set_gsi_routing(&KvmIrqRouting::from_entries(&[route])?)?;
    vm.register_irqfd(&incoming, ROUTE)?;
    run(&mut vcpu, &outgoing)
}

fn boot(kvm: &Kvm, vm: &VmFd, kernel: &str, cmdline: &str) -> Result<VcpuFd> {
    let ram =
        GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), usize::try_from(RAM_MIB << 20)?)])?;
    let ram = Box::leak(Box::new(ram));
    let loaded = Elf::load(ram, None, &mut std::fs::File::open(kernel)?, None)?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        return Err("no PVH entry".into());
    };
    ram.write_slice(cmdline.as_bytes(), GuestAddress(CMDLINE))?;
    ram.write_obj(CMDLINE, GuestAddress(START_INFO + 24))?;
    let userspace_addr = ram.get_host_address(GuestAddress(0))? as u64;
    let region = kvm_userspace_memory_region {
        memory_size: RAM_MIB << 20,
        userspace_addr,
        ..Default::default()
    };
    // SAFETY: the memory is leaked, so it outlives the VM.
    unsafe { vm.set_user_memory_region(region) }?;
    vm.set_tss_address(0xfffb_d000)?;
    vm.create_irq_chip()?;

    let vcpu = vm.create_vcpu(0)?;
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let tsc_deadline_timer = 1 << 24;
    cpuid
        .as_mut_slice()
        .iter_mut()
        .filter(|it| it.function == 1)
        .for_each(|it| it.ecx |= tsc_deadline_timer);
    vcpu.set_cpuid2(&cpuid)?;
    let memory_is_write_back =
        kvm_bindings::kvm_msr_entry { index: 0x2ff, data: 1 << 11 | 6, ..Default::default() };
    vcpu.set_msrs(&kvm_bindings::Msrs::from_entries(&[memory_is_write_back])?)?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, db: 1, ..Default::default() };
    let mut sregs = vcpu.get_sregs()?;
    (sregs.cs, sregs.cr0) = (kvm_segment { selector: 8, type_: 0xb, ..flat }, 0x11);
    [sregs.ds, sregs.es, sregs.ss] = [kvm_segment { selector: 16, type_: 3, ..flat }; 3];
    vcpu.set_sregs(&sregs)?;
    vcpu.set_regs(&kvm_regs { rip: entry.0, rbx: START_INFO, rflags: 2, ..Default::default() })?;
    Ok(vcpu)
}

fn run(vcpu: &mut VcpuFd, outgoing: &EventFd) -> Result {
    loop {
        match vcpu.run()? {
            VcpuExit::MmioWrite(..) => outgoing.write(1)?,
            VcpuExit::IoOut(0x3f8, bytes) => std::io::stdout().write_all(bytes)?,
            VcpuExit::IoOut(0x600, _) => return Ok(()),
            other => return Err(format!("the floor met the exit {other:?}").into()),
        }
    }
}
