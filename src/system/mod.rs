//! A whole run: guests, the links between them, outside processes, one deadline and one verdict.

#[cfg(feature = "boot-cache")]
mod boot_cache;
mod builder;
mod check;
mod checkpoint;
mod expectations;
mod file;
mod findings;
mod judge;
mod output;
mod prepare;
mod process;
mod referee;
mod scores;
mod series;
mod start;
mod starting_line;
mod verdict;
mod watch;
mod wiring;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use builder::{Process, SystemBuilder, SystemLink};
use checkpoint::Checkpoint;
use judge::Judge;
use output::Outputs;
pub use output::{OutputStream, remote_names};
use parking_lot::Mutex;
pub use prepare::PreparedSystem;
use process::Helper;
use referee::Referee;
pub use series::Series;
use tandem_findings::LineSplitter;
use tandem_link::ivshmem::Broker;
use tandem_spec::Error;
pub use verdict::{MemberVerdict, Verdict};

use crate::guest::{Guest, TimeMark};
use crate::ivshmem::Ivshmem;
use crate::link::Link;

/// The name of the link of a pair.
pub const PAIR_LINK: &str = "pair";

/// Guests, links and outside processes that run together and get one [`Verdict`]. Dropping it ends
/// them all.
///
/// ```no_run
/// use std::time::Duration;
/// use tandem::{Guest, OnReset, System, SystemLink};
///
/// let system = System::builder()
///     .guest("host", Guest::builder("bzImage").exec("echo run > /proc/mbox_pp/control"))
///     .guest("mcu", Guest::builder("firmware.elf").on_reset(OnReset::Restart))
///     .link("control", SystemLink::mailbox(["host", "mcu"]))
///     .timeout(Duration::from_secs(120))
///     .start()?;
/// let verdict = system.wait();
/// assert!(verdict.passed(), "{verdict}");
/// # Ok::<(), tandem::Error>(())
/// ```
///
/// A member with a command, an expected line or an expected status is *judged*; the others *serve*.
/// The system passes when every judged member has passed or, with none judged, when every guest
/// has ended with status 0. The first failure ends all. A member that ends while it still has
/// others to serve is a failure.
pub struct System {
    started: Instant,
    referee: Arc<Referee>,
    /// The guests, and then the outside processes.
    members: Vec<Member>,
    scripted: BTreeMap<String, Link>,
    scripted_ivshmem: BTreeMap<String, Ivshmem>,
    /// What must stay until the members have ended. Its lock is held for the whole of a wait.
    services: Mutex<Option<Services>>,
    verdict: std::sync::OnceLock<Verdict>,
    /// Why it can never have a checkpoint.
    unsaveable: Option<String>,
    /// Its lock is held for the whole of a checkpoint or a restore.
    checkpoint: Mutex<Option<(Arc<Checkpoint>, TimeMark)>>,
}

#[derive(Clone)]
struct Member {
    /// `None` for an outside process.
    guest: Option<Arc<Guest>>,
    judge: Arc<Judge>,
    outputs: Arc<Outputs>,
    /// What cuts a guest's console into lines for its patterns, if it has any.
    console_lines: Option<Arc<Mutex<LineSplitter>>>,
}

/// The brokers go first, since the helper then removes the folder of their sockets.
struct Services {
    _brokers: Vec<Broker>,
    _helper: Option<Arc<Helper>>,
}

impl System {
    /// Begins to describe a system.
    pub fn builder() -> SystemBuilder {
        SystemBuilder::default()
    }

    /// Reads a system file, such as `tandem.toml`. The error for a mistake in it names the file,
    /// the line and the key.
    pub fn from_file(path: impl AsRef<Path>) -> Result<SystemBuilder, Error> {
        Self::from_file_in(path.as_ref(), None)
    }

    /// As [`Self::from_file`], but the file's paths count from `folder` if there is one.
    #[doc(hidden)]
    pub fn from_file_in(path: &Path, folder: Option<&Path>) -> Result<SystemBuilder, Error> {
        file::read(path, folder).map(SystemBuilder::from_spec)
    }

    /// The free end of the [scripted](SystemLink::scripted) link called `name`, for a
    /// [`HostPeer`](crate::HostPeer) to join.
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.scripted.get(name)
    }

    /// The same for a [scripted ivshmem](SystemLink::scripted_ivshmem) link. It can be joined once.
    pub fn ivshmem(&self, name: &str) -> Option<&Ivshmem> {
        self.scripted_ivshmem.get(name)
    }

    /// The guest called `name`, to restart, inspect or talk to.
    pub fn guest(&self, name: &str) -> Option<&Guest> {
        self.guests().find(|(it, _)| *it == name).map(|(_, guest)| guest)
    }

    /// Each guest with its name, in the order in which they were given.
    pub fn guests(&self) -> impl Iterator<Item = (&str, &Guest)> {
        self.members.iter().filter_map(|it| Some((it.outputs.name(), it.guest.as_deref()?)))
    }

    /// Whether a member has a command, an expected line or an expected status.
    #[doc(hidden)]
    pub fn has_judged_member(&self) -> bool {
        self.referee.has_judged_member()
    }

    /// Waits until the system has passed or failed, all its members have ended, and their output is
    /// written.
    pub fn wait(&self) -> Verdict {
        let mut services = self.services.lock();
        let verdict = self.verdict.get_or_init(|| {
            self.referee.wait();
            self.guests().for_each(|(_, guest)| _ = guest.wait());
            *services = None;
            Verdict::new(&self.referee.scores(), &self.members, self.started.elapsed())
        });
        verdict.clone()
    }

    /// Waits as [`Self::wait`] does, but for `time` at most. Says whether the system still runs.
    #[doc(hidden)]
    pub fn outlasts(&self, time: Duration) -> bool {
        let _only_waiter = self.services.lock();
        !self.referee.wait_until(Some(Instant::now() + time))
    }

    /// Ends a test that has driven the guests itself. The system then passes, unless the last check
    /// of its kernels finds something. One with judged members goes on until they have decided it.
    pub fn finish(&self) -> Verdict {
        self.referee.finish();
        self.wait()
    }

    /// Ends every member at once, and waits for that. A system that has a verdict keeps it.
    pub fn stop(&self) -> Verdict {
        self.referee.stop();
        self.wait()
    }
}

impl Drop for System {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("System")
            .field("guests", &Vec::from_iter(self.guests()))
            .finish_non_exhaustive()
    }
}
