//! Connects gdb's stub to a guest or a remote processor.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tandem_devices::mailbox::MailboxRegisters;
use tandem_devices::pci::{Control, VectorState};
use tandem_gdb::{Debuggee, Setup};
use tandem_machine::{Boot, BootPlan};
use tandem_os::{Role, Worker};
use tandem_postmortem::LinkView;
use tandem_spec::{Error, GdbAddress, GuestSpec, Outcome, RemoteprocSpec};

use super::builder::{Builder, Notice, vmlinux_beside};
use super::diagnostics::Diagnostics;
use super::group::{Group, Processor};
use super::instruments::Instruments;
use super::shared::{Phase, Shared};

impl Builder {
    /// Makes the guest wait for gdb at the UNIX socket `path`, before its first instruction and at
    /// a crash. While gdb stops it, so do the other guests and the timeouts of its system.
    pub fn gdb(mut self, path: impl Into<PathBuf>) -> Self {
        self.spec.gdb = Some(GdbAddress::Socket(path.into()).into());
        self
    }

    /// Leaves the other guests running while gdb stops this one.
    pub fn gdb_alone(mut self, is_alone: bool) -> Self {
        self.spec.gdb_alone = is_alone;
        self
    }
}

/// One processor, as its stub sees it.
struct Debugged {
    processor: Arc<dyn Processor>,
    instruments: Arc<Instruments>,
    /// The processor's own guest, or the one that it is a remote processor of.
    guest: Arc<Shared>,
    group: Arc<Group>,
    /// Its number in the group.
    member: usize,
    stops_alone: bool,
    notice: Option<Notice>,
}

/// Linux's scripts for the `vmlinux` of a guest in Tandem's cache, whose link `build` leads to them.
/// gdb runs what this names, so a script that merely lies beside some kernel is left to gdb's own rules.
#[cfg(feature = "linux")]
fn linux_scripts(vmlinux: &Path) -> Option<PathBuf> {
    let guest = vmlinux.parent()?.canonicalize().ok()?;
    let cache = tandem_linux::Cache::of_user().ok()?.path().canonicalize().ok()?;
    Some(guest.join("build/vmlinux-gdb.py"))
        .filter(|it| guest.parent() == Some(&cache) && it.exists())
}

#[cfg(not(feature = "linux"))]
fn linux_scripts(_: &Path) -> Option<PathBuf> {
    None
}

/// Adds the guest and its remote processors to `group`, and starts the stubs of those that have one.
pub(super) fn join_group(
    builder: &Builder,
    plan: &BootPlan,
    shared: &Arc<Shared>,
    group: &Arc<Group>,
) -> Result<Vec<Worker>, Error> {
    let (spec, mut workers) = (&builder.spec, Vec::new());
    let own = (shared.clone() as Arc<dyn Processor>, &shared.instruments, None);
    let remotes = shared.remotes.iter().zip(&spec.remoteproc);
    let remotes =
        remotes.map(|(remote, spec)| (remote.clone() as _, &remote.instruments, Some(spec)));
    for (processor, instruments, remote) in [own].into_iter().chain(remotes) {
        let member = group.join(Arc::downgrade(&processor), instruments.is_held.clone());
        let Some(gdb) = remote.map_or(&spec.gdb, |it| &it.gdb) else { continue };
        let setup = setup(spec, plan, remote, &instruments.diagnostics)?;
        // The other guests must not begin before gdb is there. A remote processor waits only once it starts.
        if remote.is_none() {
            group.hold(member, spec.gdb_alone);
        }
        let debugged = Box::new(Debugged {
            processor,
            instruments: instruments.clone(),
            guest: shared.clone(),
            group: group.clone(),
            member,
            stops_alone: spec.gdb_alone,
            notice: builder.attachments.notice.clone(),
        });
        let listener = builder.attachments.gdb_listeners.iter().find(|it| it.0 == *gdb);
        let listener = listener.expect("the start has bound each address").1.clone();
        let address = gdb.address.clone();
        let serve = move |ended: &_| tandem_gdb::serve(&listener, &address, debugged, setup, ended);
        workers.push(Worker::spawn("tandem-gdb", Role::Process, serve)?);
    }
    Ok(workers)
}

/// For the stub of the guest, or of `remote`.
fn setup(
    spec: &GuestSpec,
    plan: &BootPlan,
    remote: Option<&RemoteprocSpec>,
    diagnostics: &Diagnostics,
) -> Result<Setup, Error> {
    let vmlinux = vmlinux_beside(spec).filter(|_| remote.is_none());
    let own_file = remote
        .map(|it| it.firmware.clone())
        .or(spec.kernel.clone().filter(|_| diagnostics.image.is_elf()));
    Ok(Setup {
        stops: diagnostics.stops.clone().expect("a processor with a stub has its queue of stops"),
        support: plan.debug_support()?,
        image: diagnostics.image.clone(),
        scripts: vmlinux.as_deref().or(own_file.as_deref()).and_then(linux_scripts),
        is_loaded_at_start: vmlinux.is_none(),
        is_linux: remote.is_none() && plan.is_linux(),
        symbols: vmlinux.or(own_file),
    })
}

impl Debuggee for Debugged {
    fn visit_boot(&self, work: &mut dyn FnMut(&Boot)) {
        self.processor.visit_boot(work);
    }

    fn hold(&self) {
        self.group.hold(self.member, self.stops_alone);
    }

    fn release(&self) {
        self.group.release(self.member);
    }

    fn kill(&self) {
        self.guest.stop.raise();
    }

    fn exit_status(&self) -> u8 {
        match &self.guest.progress.lock().phase {
            Phase::Ending(outcome) | Phase::Ended(outcome) => outcome.exit_status(),
            _ => Outcome::Stopped.exit_status(),
        }
    }

    fn monitor(&self, command: &str) -> Option<Vec<String>> {
        let (mut links, mut vcpus, mut lines) = (Vec::new(), Vec::new(), Vec::new());
        self.visit_boot(&mut |boot| {
            (links, vcpus) = (self.instruments.diagnostics.link_views(boot), boot.vcpus())
        });
        if !["registers", "vectors", "events"].contains(&command) {
            return None;
        }
        for (link, view) in &links {
            let body = match command {
                "registers" => registers(view, link.side),
                "vectors" => [vectors(view), view.waiting(&vcpus, &link.unacknowledged())].concat(),
                _ => link
                    .state
                    .lock()
                    .recent
                    .iter()
                    .map(|&it| tandem_trace::step_name(it, view.registers.is_none()))
                    .collect(),
            };
            lines.push(format!("{}:", link.name));
            lines.extend(body.iter().map(|line| format!("  {line}")));
        }
        Some(if links.is_empty() { vec!["there is no link".into()] } else { lines })
    }

    fn say(&self, text: &str) {
        let (name, is_remote) =
            (&self.instruments.name, !self.instruments.diagnostics.prefix.is_empty());
        let who = match () {
            () if is_remote => format!("remote processor {name}"),
            () if name.is_empty() => "the guest".into(),
            () => format!("guest {name}"),
        };
        self.notice.iter().for_each(|notice| notice.0(&format!("{who} {text}")));
    }
}

fn registers(view: &LinkView, id: u16) -> Vec<String> {
    let Some(MailboxRegisters { cfg, istatus, ien, link, txdone, data, sent, .. }) =
        &view.registers
    else {
        return vec![format!("IVPosition {id}")];
    };
    let words = |words: &[u32]| String::from_iter(words.iter().map(|word| format!(" {word:#x}")));
    vec![
        format!(
            "CFG {cfg:#x}  ISTATUS {istatus:#x}  IEN {ien:#x}  LINK {link:#x}  TXDONE {txdone:#x}"
        ),
        format!("DATA from the peer:{}", words(data)),
        format!("DATA to the peer:{}", words(sent)),
    ]
}

fn vectors(view: &LinkView) -> Vec<String> {
    let flags = |flags: &[(bool, &str)]| {
        String::from_iter(flags.iter().filter(|it| it.0).map(|it| format!(", {}", it.1)))
    };
    let Control { bus_master, msix_enabled, function_masked, .. } = view.control;
    let function =
        flags(&[(!bus_master, "bus mastering off"), (function_masked, "function masked")]);
    let vector =
        |(number, VectorState { address, data, masked, pending, held, .. }): (usize, &_)| {
            let state = flags(&[(*masked, "masked"), (*pending, "pending"), (*held, "held")]);
            format!("vector {number}: address {address:#x}, data {data:#x}{state}")
        };
    let head = format!("MSI-X {}{function}", if msix_enabled { "enabled" } else { "not enabled" });
    [head].into_iter().chain(view.vectors.iter().enumerate().map(vector)).collect()
}
