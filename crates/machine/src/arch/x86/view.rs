//! A vCPU as a debugger or a post-mortem sees it.

use kvm_bindings::{KVM_MP_STATE_HALTED, KVM_MP_STATE_RUNNABLE, kvm_lapic_state};
use kvm_ioctls::VcpuFd;
use tandem_devices::host::Result;
use tandem_os::Context;

use super::registers::{Registers, tsc_request};

const IN_SERVICE: usize = 0x100;
const REQUESTED: usize = 0x200;

/// What a vCPU is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    /// It runs instructions.
    #[default]
    Running,
    /// It sleeps in `hlt`.
    Halted,
    /// No other vCPU has started it.
    NotStarted,
}

/// One vCPU at one moment.
#[derive(Clone, Debug, Default)]
pub struct VcpuView {
    /// Its registers.
    pub registers: Registers,
    /// What it is doing.
    pub activity: Activity,
    /// The x87 and SSE registers, as `fxsave` lays them out. Empty if KVM does not give them.
    pub fxsave: Vec<u8>,
    /// The vectors that wait in its local APIC.
    pub requested: Vec<u8>,
    /// The vectors that it has taken, and whose EOI it has not written.
    pub in_service: Vec<u8>,
    /// Its time-stamp counter.
    pub tsc: u64,
}

impl VcpuView {
    pub(crate) fn read(vcpu: &VcpuFd) -> Result<Self> {
        let action = "look at a vCPU";
        let activity = match vcpu.get_mp_state().context(action)?.mp_state {
            KVM_MP_STATE_RUNNABLE => Activity::Running,
            KVM_MP_STATE_HALTED => Activity::Halted,
            _ => Activity::NotStarted,
        };
        let (apic, mut tsc) = (vcpu.get_lapic().context(action)?, tsc_request(0)?);
        vcpu.get_msrs(&mut tsc).context(action)?;
        let xsave = vcpu.get_xsave();
        let words = xsave.iter().flat_map(|it| &it.region[..128]);
        Ok(Self {
            registers: Registers::read(vcpu)?,
            activity,
            fxsave: words.flat_map(|word| word.to_le_bytes()).collect(),
            requested: vectors(&apic, REQUESTED),
            in_service: vectors(&apic, IN_SERVICE),
            tsc: tsc.as_slice()[0].data,
        })
    }
}

/// The set bits of the APIC's eight registers from `start` on, which are 16 bytes apart.
fn vectors(apic: &kvm_lapic_state, start: usize) -> Vec<u8> {
    let is_set = |bit: usize| apic.regs[start + bit / 32 * 16 + bit % 32 / 8] >> (bit % 8) & 1 != 0;
    (0..=255u8).filter(|&vector| is_set(vector.into())).collect()
}
