//! Every public item of the released library `tandem`. queue_crate.rs has those that it takes from
//! `tandem_queue`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output};
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;
use tandem::queue::{self, Doorbells, Queue};
use tandem::{
    Activity, Broker, BrokerBuilder, Builder, CHANNELS, Capability, Confinement, Console, Error,
    ErrorKind, Event, Host, HostPeer, Ivshmem, IvshmemActivity, IvshmemPeer, IvshmemStats, Link,
    MailboxRegisters, MailboxState, MailboxStats, MemoryStats, Mode, Outcome, PageFaults, Pair,
    PairBuilder, ProcessSandbox, Setting, Share, Side, State, Stats, StopToken, Trace, Tuning,
    VectorState, Virtualization, Vm,
};

use crate::signatures::{fields, functions, traits, variants};

// Guests.

functions!(Builder {
    fn initrd(it: Builder, path: impl Into<PathBuf>) -> Builder;
    fn cmdline(it: Builder, text: impl AsRef<OsStr>) -> Builder;
    fn memory_bytes(it: Builder, size: u64) -> Builder;
    fn cpus(it: Builder, count: u32) -> Builder;
    fn link(it: Builder, link: Link) -> Builder;
    fn ivshmem(it: Builder, device: Ivshmem) -> Builder;
    fn share(it: Builder, share: Share) -> Builder;
    fn agent(it: Builder, is_on: bool) -> Builder;
    fn trace(it: Builder, trace: &Trace) -> Builder;
    fn wait_for_peers(it: Builder, is_on: bool) -> Builder;
    fn timeout(it: Builder, timeout: Duration) -> Builder;
    fn stop_token(it: Builder, token: &StopToken) -> Builder;
    fn lossless_console(it: Builder, is_on: bool) -> Builder;
    fn sandbox(it: Builder, is_on: bool) -> Builder;
    fn low_latency(it: Builder, is_on: bool) -> Builder;
    fn pin(it: Builder, cpus: impl IntoIterator<Item = usize>) -> Builder;
    fn host_halt_poll(it: Builder, time: Duration) -> Builder;
    fn guest_halt_poll(it: Builder, is_on: bool) -> Builder;
    fn idle_exits(it: Builder, is_on: bool) -> Builder;
    fn poll_events(it: Builder, is_on: bool) -> Builder;
    fn prefault(it: Builder, is_on: bool) -> Builder;
    fn huge_pages(it: Builder, is_on: bool) -> Builder;
    fn lock_shm(it: Builder, is_on: bool) -> Builder;
    fn async_pf(it: Builder, is_on: bool) -> Builder;
    fn balloon(it: Builder, is_on: bool) -> Builder;
    fn start(it: &Builder) -> Result<Vm, Error>;
});

functions!(Vm {
    fn builder(kernel: impl Into<PathBuf>) -> Builder;
    fn state(it: &Vm) -> State;
    fn pause(it: &Vm);
    fn resume(it: &Vm);
    fn stats(it: &Vm) -> Stats;
    fn tuning(it: &Vm) -> &Tuning;
    fn wait(it: &Vm) -> Outcome;
    fn wait_timeout(it: &Vm, timeout: Duration) -> Option<Outcome>;
    fn stop(it: &Vm) -> Outcome;
    fn run(it: &Vm, command: impl AsRef<OsStr>, timeout: Duration) -> Result<Output, Error>;
    fn run_streaming(
        it: &Vm, command: impl AsRef<OsStr>, timeout: Duration, stdout: impl Write, stderr: impl Write
    ) -> Result<ExitStatus, Error>;
    fn wait_ready(it: &Vm, timeout: Duration) -> Result<(), Error>;
    fn console(it: &Vm) -> Console;
    fn wait_for(it: &Vm, text: &str, timeout: Duration) -> Result<String, Error>;
    fn type_text(it: &Vm, text: impl AsRef<[u8]>) -> Result<(), Error>;
    fn mailboxes(it: &Vm) -> Result<Vec<MailboxState>, Error>;
    fn vcpu_registers(it: &Vm) -> Vec<BTreeMap<&'static str, u64>>;
    fn inject(it: &Vm, mailbox: usize, event: Event) -> Result<(), Error>;
    fn inject_word(it: &Vm, mailbox: usize, channel: usize, word: u32) -> Result<(), Error>;
});
variants!(State { WaitingForPeers, Running, Paused, Ended(Outcome) });
variants!(Outcome {
    PoweredOff, Reset, Panicked, TripleFault, DebugExit(u32), TimedOut, Stopped, Failed(Error),
});

functions!(Console {
    fn last_lines(it: &Console, count: usize) -> Vec<String>;
});

functions!(Pair {
    fn builder(a: Builder, b: Builder) -> PairBuilder;
    fn wait_ready(it: &Pair, timeout: Duration) -> Result<(), Error>;
});
fields!(Pair { a: Vm, b: Vm });
// A program may take the guests out of a pair, which a `Drop` on `Pair` would forbid.
const _: fn(Pair) -> [Vm; 2] = |Pair { a, b, .. }| [a, b];

functions!(PairBuilder {
    fn modes(it: PairBuilder, a: Mode, b: Mode) -> PairBuilder;
    fn shm_bytes(it: PairBuilder, size: u64) -> PairBuilder;
    fn start(it: &PairBuilder) -> Result<Pair, Error>;
});

functions!(Share {
    fn new(folder: impl Into<PathBuf>) -> Share;
    fn at(it: Share, mount_point: impl Into<PathBuf>) -> Share;
    fn read_only(it: Share) -> Share;
});

functions!(StopToken {
    fn new() -> Result<StopToken, Error>;
    fn stop(it: &StopToken);
});

functions!(Trace {
    fn create(path: impl AsRef<Path>) -> Result<Trace, Error>;
    fn finish(it: &Trace) -> Result<(), Error>;
});

functions!(Error {
    fn kind(it: &Error) -> ErrorKind;
});
variants!(ErrorKind {
    Config,
    Image,
    Kvm,
    LinkRefused,
    Link,
    Host,
    TimedOut,
    Ended,
    Agent,
    Output,
    OutputClosed,
    Stopped,
    PeerGone,
    Corrupt,
});

// Links.

const _: [(); 8] = [(); CHANNELS];

functions!(Link {
    fn socket(path: impl Into<PathBuf>) -> Link;
    fn local() -> Link;
    fn mode(it: Link, mode: Mode) -> Link;
    fn shm_bytes(it: Link, size: u64) -> Link;
    fn side(it: Link, side: Side) -> Link;
});
variants!(Event { Data(usize), TxDone(usize) });
const _: () = assert!(Mode::Simple as u8 == 1 && Mode::Receive as u8 == 2 && Mode::Both as u8 == 3);
const _: () = assert!(Side::Zero as u8 == 0 && Side::One as u8 == 1);
// `Side` is exhaustive, so a third would break a program's `match`.
const _: fn(Side) = |(Side::Zero | Side::One)| {};

functions!(HostPeer {
    fn join(link: &Link) -> Result<HostPeer, Error>;
    fn side(it: &HostPeer) -> Side;
    fn is_attached(it: &HostPeer) -> bool;
    fn wait_attached(it: &HostPeer, timeout: Duration) -> Result<(), Error>;
    fn wait_detached(it: &HostPeer, timeout: Duration) -> Result<(), Error>;
    fn signal(it: &HostPeer, event: Event) -> Result<(), Error>;
    fn send(it: &HostPeer, channel: usize, word: u32) -> Result<(), Error>;
    fn wait(it: &HostPeer, event: Event, timeout: Duration) -> Result<(), Error>;
    fn receive(it: &HostPeer, channel: usize, timeout: Duration) -> Result<u32, Error>;
    fn next(it: &HostPeer, timeout: Duration) -> Result<Activity, Error>;
    fn word(it: &HostPeer, channel: usize) -> Result<u32, Error>;
    fn shm_bytes(it: &HostPeer) -> u64;
    fn read_memory(it: &HostPeer, offset: usize, into: &mut [u8]) -> Result<(), Error>;
    fn write_memory(it: &HostPeer, offset: usize, bytes: &[u8]) -> Result<(), Error>;
    fn queue(it: &HostPeer, channel: usize) -> Result<Queue<'_>, Error>;
    fn wipe_queue(it: &HostPeer, channel: usize) -> Result<(), Error>;
});
variants!(Activity { Event(Event), LinkChanged });

// ivshmem.

functions!(Ivshmem {
    fn socket(path: impl Into<PathBuf>) -> Ivshmem;
    fn vectors(it: Ivshmem, count: u16) -> Ivshmem;
    fn mode(it: Ivshmem, mode: Mode) -> Ivshmem;
});

functions!(Broker {
    fn builder(socket: impl Into<PathBuf>) -> BrokerBuilder;
    fn peers(it: &Broker) -> usize;
    fn confinement(it: &Broker) -> Option<&Confinement>;
});

functions!(BrokerBuilder {
    fn shm_bytes(it: BrokerBuilder, size: u64) -> BrokerBuilder;
    fn vectors(it: BrokerBuilder, count: u16) -> BrokerBuilder;
    fn memory_file(it: BrokerBuilder, path: impl Into<PathBuf>) -> BrokerBuilder;
    fn on_refusal(it: BrokerBuilder, report: impl Fn(Error) + Send + Sync + 'static) -> BrokerBuilder;
    fn sandbox(it: BrokerBuilder, is_on: bool) -> BrokerBuilder;
    fn start(it: &BrokerBuilder) -> Result<Broker, Error>;
});

functions!(IvshmemPeer {
    fn join(server: &Ivshmem) -> Result<IvshmemPeer, Error>;
    fn id(it: &IvshmemPeer) -> u16;
    fn peers(it: &IvshmemPeer) -> Vec<u16>;
    fn ring(it: &IvshmemPeer, peer: u16, vector: u16) -> Result<(), Error>;
    fn next(it: &IvshmemPeer, timeout: Duration) -> Result<IvshmemActivity, Error>;
    fn shm_bytes(it: &IvshmemPeer) -> u64;
    fn read_memory(it: &IvshmemPeer, offset: usize, into: &mut [u8]) -> Result<(), Error>;
    fn write_memory(it: &IvshmemPeer, offset: usize, bytes: &[u8]) -> Result<(), Error>;
    fn queue(it: &IvshmemPeer, peer: u16, channel: usize) -> Result<Queue<'_>, Error>;
    fn wipe_queue(it: &IvshmemPeer, channel: usize) -> Result<(), Error>;
});
variants!(IvshmemActivity { Vector(u16), Joined(u16), Left(u16) });

// The module `queue`, whose types are those of the crate.

functions!(Doorbells {
    fn rung(it: &Doorbells<'_>) -> u64;
});
const _: fn(Queue<'_>) -> tandem_queue::Queue<Doorbells<'_>> = |it| it;
const _: fn(queue::Error) -> tandem_queue::Error = |it| it;
const _: fn(queue::Policy) -> tandem_queue::Policy = |it| it;
const _: fn(queue::Poller) -> tandem_queue::Poller = |it| it;
const _: for<'a> fn(queue::Slot<'a, Doorbells<'a>>) -> tandem_queue::Slot<'a, Doorbells<'a>> =
    |it| it;
const _: for<'a> fn(queue::Message<'a, Doorbells<'a>>) -> tandem_queue::Message<'a, Doorbells<'a>> =
    |it| it;

// The sandbox and the host.

functions!(ProcessSandbox {
    fn guest(it: ProcessSandbox, guest: &Builder) -> ProcessSandbox;
    fn broker(it: ProcessSandbox, broker: &BrokerBuilder) -> ProcessSandbox;
    fn socket(it: ProcessSandbox, path: impl Into<PathBuf>) -> ProcessSandbox;
    fn output(it: ProcessSandbox, path: impl Into<PathBuf>) -> ProcessSandbox;
    fn enter(it: ProcessSandbox) -> Result<Confinement, Error>;
});

functions!(Confinement {
    fn check(it: &Confinement) -> Result<(), Error>;
});

functions!(Host {
    fn probe() -> Result<Host, Error>;
});
fields!(Host { virtualization: Virtualization, capabilities: Vec<Capability>, settings: Vec<Setting> });
fields!(Capability { name: &'static str, present: bool, required: bool, remedy: &'static str });
fields!(Setting { name: &'static str, value: String, advice: Option<&'static str> });
variants!(Virtualization { Hardware, Emulated, Software });

// What a guest reports.

fields!(Stats {
    mmio_exits: u64,
    port_exits: u64,
    event_loop_wakeups: u64,
    mailboxes: Vec<MailboxStats>,
    ivshmem: Vec<IvshmemStats>,
    memory: MemoryStats,
});
fields!(MailboxStats {
    mode: Mode,
    side: usize,
    shm_bytes: u64,
    peer_attached: bool,
    peer_attachments: u64,
    signals_sent_by_vmm: u64,
    signals_received_by_vmm: u64,
    channels_on_exit_path: Vec<usize>,
});
fields!(IvshmemStats {
    mode: Mode,
    id: u16,
    shm_bytes: u64,
    peers: Vec<u16>,
    signals_sent_by_vmm: u64,
    signals_received_by_vmm: u64,
});
fields!(MemoryStats {
    resident_bytes: u64,
    swapped_bytes: u64,
    reported_free_bytes: u64,
    page_faults: Option<PageFaults>,
});
fields!(PageFaults { count: u64, least_wait_ns: u64, greatest_wait_ns: u64, total_wait_ns: u64 });
fields!(Tuning {
    vcpu_cpus: Vec<usize>,
    event_loop_cpus: Vec<usize>,
    host_halt_poll_ns: Option<u32>,
    guest_halt_poll: bool,
    idle_exits: bool,
    prefault: bool,
    huge_pages: Option<bool>,
    poll_events: bool,
    lock_shm: bool,
    async_pf: bool,
    balloon: bool,
    not_dedicated: Option<&'static str>,
});
fields!(MailboxState {
    registers: MailboxRegisters,
    bus_master: bool,
    msix_enabled: bool,
    function_masked: bool,
    vectors: Vec<VectorState>,
});
fields!(MailboxRegisters {
    cfg: u32,
    istatus: u32,
    ien: u32,
    link: u32,
    txdone: u32,
    data: Vec<u32>,
    sent: Vec<u32>,
});
fields!(VectorState {
    address: u64,
    data: u32,
    masked: bool,
    pending: bool,
    held: bool,
    live: bool
});

// Traits.

traits!([Event, ErrorKind, Mode, Side, Virtualization]: Copy + Hash);
traits!([Activity, IvshmemActivity]: Copy);
traits!([
    Activity, Capability, Error, ErrorKind, Event, Host, IvshmemActivity, IvshmemStats,
    MailboxRegisters, MailboxState, MailboxStats, MemoryStats, Mode, Outcome, PageFaults, Setting,
    Side, State, Stats, Tuning, VectorState, Virtualization,
]: Clone + Debug + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
traits!([
    BrokerBuilder, Builder, Confinement, Console, Ivshmem, Link, PairBuilder, ProcessSandbox, Share,
    StopToken, Trace,
]: Clone + Debug + Send + Sync + Unpin + 'static);
traits!([Broker, HostPeer, IvshmemPeer, Pair, Vm]: Debug + Send + Sync + Unpin + 'static);
traits!([Confinement, Ivshmem, ProcessSandbox, Share, StopToken]: UnwindSafe + RefUnwindSafe);
traits!([Doorbells]: tandem_queue::Platform + Send + Sync + Unpin);
traits!([Queue]: Debug + Send + Unpin);
traits!([MemoryStats, Mode, PageFaults, ProcessSandbox, Stats, Tuning]: Default);
traits!([Error, Event, Mode, Outcome, Tuning, Virtualization]: Display);
traits!([
    IvshmemStats, MailboxRegisters, MailboxState, MailboxStats, MemoryStats, Mode, PageFaults, Stats,
    Tuning, VectorState,
]: Serialize);
traits!([Error]: std::error::Error + From<queue::Error>);
traits!([Mode]: FromStr<Err = String>);
traits!([Console]: Read + Write);
traits!([Confinement]: AsFd);

#[test]
fn modes_and_kinds_of_host_keep_their_names() {
    for (mode, name) in [(Mode::Simple, "simple"), (Mode::Receive, "receive"), (Mode::Both, "both")]
    {
        assert_eq!(mode.to_string(), name);
        assert_eq!(serde_json::json!(mode), name);
        assert_eq!(name.parse(), Ok(mode));
        assert_eq!((mode as u8).to_string().parse(), Ok(mode));
    }
    assert_eq!(Mode::default(), Mode::Both);
    let kinds = [Virtualization::Hardware, Virtualization::Emulated, Virtualization::Software];
    assert_eq!(
        kinds.map(|kind| kind.to_string()),
        ["hardware KVM", "emulated host", "software KVM"]
    );
}

/// Few hosts can count page faults, so the stored result file has null in their place.
#[test]
fn page_faults_keep_their_json_fields() {
    let json = serde_json::json!(PageFaults::default());
    for field in ["count", "least_wait_ns", "greatest_wait_ns", "total_wait_ns"] {
        assert_eq!(json[field], 0, "{field}");
    }
}
