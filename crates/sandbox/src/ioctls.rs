//! The ioctls that each role may make.

use std::ffi::c_ulong;

use kvm_bindings::{
    KVMIO, kvm_clock_data, kvm_cpuid2, kvm_debugregs, kvm_dirty_log, kvm_enable_cap,
    kvm_guest_debug, kvm_interrupt, kvm_ioeventfd, kvm_irq_routing, kvm_irqfd, kvm_lapic_state,
    kvm_mp_state, kvm_msi, kvm_msr_list, kvm_msrs, kvm_regs, kvm_sregs, kvm_translation,
    kvm_userspace_memory_region, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use nix::libc::{FIONBIO, Ioctl, TCGETS, TCGETS2, TCSETS, TCSETS2, TIOCGPGRP, TIOCGWINSZ};
use vmm_sys_util::{ioctl_io_nr, ioctl_ior_nr, ioctl_iow_nr, ioctl_iowr_nr};

use crate::role::Role;

// kvm-ioctls keeps its own definitions of these private.
ioctl_io_nr!(KVM_CREATE_VM, KVMIO, 0x01);
ioctl_iowr_nr!(KVM_GET_MSR_INDEX_LIST, KVMIO, 0x02, kvm_msr_list);
ioctl_io_nr!(KVM_CHECK_EXTENSION, KVMIO, 0x03);
ioctl_io_nr!(KVM_GET_VCPU_MMAP_SIZE, KVMIO, 0x04);
ioctl_iowr_nr!(KVM_GET_SUPPORTED_CPUID, KVMIO, 0x05, kvm_cpuid2);
ioctl_io_nr!(KVM_CREATE_VCPU, KVMIO, 0x41);
ioctl_iow_nr!(KVM_GET_DIRTY_LOG, KVMIO, 0x42, kvm_dirty_log);
ioctl_iow_nr!(KVM_SET_USER_MEMORY_REGION, KVMIO, 0x46, kvm_userspace_memory_region);
ioctl_io_nr!(KVM_SET_TSS_ADDR, KVMIO, 0x47);
ioctl_iow_nr!(KVM_SET_GSI_ROUTING, KVMIO, 0x6a, kvm_irq_routing);
ioctl_iow_nr!(KVM_IRQFD, KVMIO, 0x76, kvm_irqfd);
ioctl_iow_nr!(KVM_IOEVENTFD, KVMIO, 0x79, kvm_ioeventfd);
ioctl_iow_nr!(KVM_SET_CLOCK, KVMIO, 0x7b, kvm_clock_data);
ioctl_ior_nr!(KVM_GET_CLOCK, KVMIO, 0x7c, kvm_clock_data);
ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);
ioctl_ior_nr!(KVM_GET_REGS, KVMIO, 0x81, kvm_regs);
ioctl_iow_nr!(KVM_SET_REGS, KVMIO, 0x82, kvm_regs);
ioctl_ior_nr!(KVM_GET_SREGS, KVMIO, 0x83, kvm_sregs);
ioctl_iow_nr!(KVM_SET_SREGS, KVMIO, 0x84, kvm_sregs);
ioctl_iowr_nr!(KVM_TRANSLATE, KVMIO, 0x85, kvm_translation);
ioctl_iow_nr!(KVM_INTERRUPT, KVMIO, 0x86, kvm_interrupt);
ioctl_iowr_nr!(KVM_GET_MSRS, KVMIO, 0x88, kvm_msrs);
ioctl_iow_nr!(KVM_SET_MSRS, KVMIO, 0x89, kvm_msrs);
ioctl_ior_nr!(KVM_GET_LAPIC, KVMIO, 0x8e, kvm_lapic_state);
ioctl_iow_nr!(KVM_SET_LAPIC, KVMIO, 0x8f, kvm_lapic_state);
ioctl_iow_nr!(KVM_SET_CPUID2, KVMIO, 0x90, kvm_cpuid2);
ioctl_ior_nr!(KVM_GET_MP_STATE, KVMIO, 0x98, kvm_mp_state);
ioctl_iow_nr!(KVM_SET_MP_STATE, KVMIO, 0x99, kvm_mp_state);
ioctl_iow_nr!(KVM_SET_GUEST_DEBUG, KVMIO, 0x9b, kvm_guest_debug);
ioctl_ior_nr!(KVM_GET_VCPU_EVENTS, KVMIO, 0x9f, kvm_vcpu_events);
ioctl_iow_nr!(KVM_SET_VCPU_EVENTS, KVMIO, 0xa0, kvm_vcpu_events);
ioctl_ior_nr!(KVM_GET_DEBUGREGS, KVMIO, 0xa1, kvm_debugregs);
ioctl_iow_nr!(KVM_SET_DEBUGREGS, KVMIO, 0xa2, kvm_debugregs);
ioctl_io_nr!(KVM_GET_TSC_KHZ, KVMIO, 0xa3);
ioctl_iow_nr!(KVM_ENABLE_CAP, KVMIO, 0xa3, kvm_enable_cap);
ioctl_ior_nr!(KVM_GET_XSAVE, KVMIO, 0xa4, kvm_xsave);
ioctl_iow_nr!(KVM_SIGNAL_MSI, KVMIO, 0xa5, kvm_msi);
ioctl_iow_nr!(KVM_SET_XSAVE, KVMIO, 0xa5, kvm_xsave);
ioctl_ior_nr!(KVM_GET_XCRS, KVMIO, 0xa6, kvm_xcrs);
ioctl_iow_nr!(KVM_SET_XCRS, KVMIO, 0xa7, kvm_xcrs);
ioctl_io_nr!(KVM_KVMCLOCK_CTRL, KVMIO, 0xad);
ioctl_ior_nr!(PERF_EVENT_IOC_ID, b'$'.into(), 7, *mut u64);

/// The ioctls that `role` may make. The filter tests them in order, so the two on the hot path,
/// KVM_RUN and KVM_SIGNAL_MSI, come first.
pub(crate) fn allowed(role: Role) -> Vec<c_ulong> {
    let run = [KVM_RUN()];
    let interrupt = [KVM_SIGNAL_MSI()];
    let irqfds = [KVM_SET_GSI_ROUTING(), KVM_IRQFD()];
    let devices = [&irqfds[..], &[KVM_SET_USER_MEMORY_REGION(), KVM_IOEVENTFD()]].concat();
    let vcpu = [
        KVM_INTERRUPT(),
        KVM_GET_REGS(),
        KVM_GET_SREGS(),
        KVM_GET_MP_STATE(),
        KVM_SET_MP_STATE(),
        KVM_KVMCLOCK_CTRL(),
    ];
    let debugging = [
        KVM_CHECK_EXTENSION(),
        KVM_GET_LAPIC(),
        KVM_GET_MSRS(),
        KVM_GET_XSAVE(),
        KVM_SET_GUEST_DEBUG(),
        KVM_SET_MSRS(),
        KVM_SET_REGS(),
        KVM_SET_SREGS(),
        KVM_TRANSLATE(),
    ];
    let checkpoints = [
        KVM_GET_MSR_INDEX_LIST(),
        KVM_GET_DEBUGREGS(),
        KVM_GET_VCPU_EVENTS(),
        KVM_GET_XCRS(),
        KVM_SET_DEBUGREGS(),
        KVM_SET_LAPIC(),
        KVM_SET_VCPU_EVENTS(),
        KVM_SET_XCRS(),
        KVM_SET_XSAVE(),
    ];
    let set_up = [
        KVM_CREATE_VM(),
        KVM_GET_VCPU_MMAP_SIZE(),
        KVM_GET_SUPPORTED_CPUID(),
        KVM_CREATE_VCPU(),
        KVM_SET_TSS_ADDR(),
        KVM_GET_DIRTY_LOG(),
        KVM_GET_TSC_KHZ(),
        KVM_GET_CLOCK(),
        KVM_SET_CLOCK(),
        KVM_SET_CPUID2(),
        KVM_ENABLE_CAP(),
        PERF_EVENT_IOC_ID(),
    ];
    // musl's `isatty` asks for the window's size.
    let terminal = [TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP, TIOCGWINSZ].map(unsigned);
    let blocking = [unsigned(FIONBIO)];
    let groups: &[&[c_ulong]] = match role {
        Role::Process => &[
            &run,
            &interrupt,
            &devices,
            &vcpu,
            &debugging,
            &checkpoints,
            &set_up,
            &blocking,
            &terminal,
        ],
        Role::Vcpu => &[&run, &interrupt, &devices, &vcpu, &debugging, &checkpoints],
        Role::Socket => &[&interrupt, &devices, &blocking],
        Role::Events => &[&interrupt, &irqfds],
        Role::Share | Role::Plain => &[],
    };
    groups.concat()
}

/// In musl a request is a signed `int`. The kernel reads only its low 32 bits.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
fn unsigned(request: Ioctl) -> c_ulong {
    (request as u32).into()
}
