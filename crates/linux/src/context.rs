//! Runs the steps of a build: with a lock, a log, progress, and a way to cancel.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use tandem_spec::Error;

use crate::cache::Cache;
use crate::files::{self, cannot, failure};

/// How often a wait reports its progress, and asks whether to go on.
const TICK: Duration = Duration::from_millis(25);
const LOG_LINES_SHOWN: usize = 30;

/// Follows a build.
pub trait Progress {
    /// A new step has begun, such as "unpacking the source of Linux".
    fn step(&self, _what: &str) {}

    /// The step has compiled `done` files of about `total`.
    fn compiled(&self, _done: u64, _total: u64) {}

    /// Called often. An error cancels the build.
    fn check_cancelled(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// Shows nothing, and never cancels.
pub struct Silent;

impl Progress for Silent {}

/// The cache, and whoever follows the work in it.
pub struct BuildContext<'a> {
    pub(crate) cache: Cache,
    pub(crate) progress: &'a dyn Progress,
}

/// The right to change one entry of the cache.
pub(crate) struct Job<'a> {
    progress: &'a dyn Progress,
    lock: File,
    /// Held with all other jobs, against [`Cache::remove`].
    _in_use: File,
    log: PathBuf,
}

impl<'a> BuildContext<'a> {
    /// In the user's cache.
    pub fn new(progress: &'a dyn Progress) -> Result<Self, Error> {
        Ok(Self { cache: Cache::of_user()?, progress })
    }

    /// Whoever follows the work.
    pub fn progress(&self) -> &dyn Progress {
        self.progress
    }

    /// Waits until nobody else works on the entry `name`.
    pub(crate) fn begin(&self, name: &str) -> Result<Job<'a>, Error> {
        let (in_use, lock) = (self.cache.lock_file("cache")?, self.cache.lock_file(name)?);
        for ticks in 0.. {
            match in_use.try_lock_shared().and_then(|()| lock.try_lock()) {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => self.progress.check_cancelled()?,
                Err(TryLockError::Error(error)) => Err(cannot("lock", self.cache.path())(error))?,
            }
            if ticks == 40 {
                self.progress.step(&format!("waiting for another process that makes {name}"));
            }
            std::thread::sleep(TICK);
        }
        let log = self.cache.path().join(format!("locks/{}.log", name.replace('/', "-")));
        Ok(Job { progress: self.progress, lock, _in_use: in_use, log })
    }

    /// The entry `name`. If it is missing, `fill` makes it in an empty folder.
    pub(crate) fn entry(
        &self,
        name: &str,
        fill: impl FnOnce(&Job, &Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let entry = self.cache.path().join(name);
        if !entry.exists() {
            let job = self.begin(name)?;
            // Whoever held the lock may have made it.
            if !entry.exists() {
                replace(&entry, |folder| fill(&job, folder))?;
            }
        }
        Ok(entry)
    }
}

/// Lets `fill` make a folder, which then takes the place of `entry`.
pub(crate) fn replace(
    entry: &Path,
    fill: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<(), Error> {
    let (new, old) = (entry.with_added_extension("new"), entry.with_added_extension("old"));
    files::make_empty_folder(&new)?;
    fill(&new).inspect_err(|_| _ = files::remove_folder(&new))?;
    if entry.exists() {
        files::remove_folder(&old).and_then(|()| files::rename(entry, &old))?;
    }
    files::rename(&new, entry).and_then(|()| files::remove_folder(&old))
}

impl Job<'_> {
    /// Runs `command`, and returns its output and errors as one text.
    pub(crate) fn run(&self, command: &mut Command) -> Result<String, Error> {
        self.run_counting(command, |_| {})
    }

    /// As [`Self::run`]. Tells `compiled` how many files a kernel's make has begun so far.
    pub(crate) fn run_counting(
        &self,
        command: &mut Command,
        compiled: impl Fn(u64),
    ) -> Result<String, Error> {
        let program = PathBuf::from(command.get_program());
        let log = File::create(&self.log).map_err(cannot("write", &self.log))?;
        let mut lines = BufReader::new(File::open(&self.log).map_err(cannot("read", &self.log))?);
        let copy = |file: &File| file.try_clone().map_err(cannot("run", &program));
        // The lock file is empty, so it serves as input. The command then holds the lock too, and if
        // this process is killed, the next build waits until the command has ended.
        command.stdin(Stdio::from(copy(&self.lock)?)).stdout(copy(&log)?).stderr(log);
        // SAFETY: sigprocmask and prctl are safe to call between fork and exec.
        unsafe {
            command.process_group(0).pre_exec(|| {
                SigSet::empty().thread_set_mask()?;
                Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)
            })
        };
        let mut child = command.spawn().map_err(cannot("run", &program))?;
        let (mut count, mut pause) = (0, Duration::from_millis(1));
        let status = loop {
            if let Some(status) = child.try_wait().map_err(cannot("wait for", &program))? {
                break status;
            }
            if let Err(cancelled) = self.progress.check_cancelled() {
                // At this signal, make removes the files that are half written.
                let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM);
                let _ = child.wait();
                return Err(cancelled);
            }
            let new_lines = lines.by_ref().split(b'\n').map_while(Result::ok);
            count += new_lines.filter(|line| line.starts_with(b"  CC ")).count() as u64;
            compiled(count);
            std::thread::sleep(pause);
            pause = TICK.min(2 * pause);
        };
        let mut output = Vec::new();
        lines
            .rewind()
            .and_then(|()| lines.read_to_end(&mut output))
            .map_err(cannot("read", &self.log))?;
        let output = String::from_utf8_lossy(&output).into_owned();
        if status.success() {
            return Ok(output);
        }
        let all = Vec::from_iter(output.lines());
        let last = all[all.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        let (program, log) = (program.display(), self.log.display());
        Err(failure(format!("{program} failed ({status}); its whole output is in {log}\n{last}")))
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        // Closing is not enough if a command has left a daemon, such as a compiler cache's.
        let _ = self.lock.unlock();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    const NAME: &str = "guest-0123456789abcdef";

    #[test]
    fn two_at_once_share_one_build() {
        let (folder, builds) = (tempfile::tempdir().unwrap(), AtomicU32::new(0));
        let get = || {
            let context =
                BuildContext { cache: Cache::at(folder.path()).unwrap(), progress: &Silent };
            let entry = context.entry(NAME, |job, new| {
                builds.fetch_add(1, Ordering::Relaxed);
                assert!(context.cache.remove(&[]).unwrap_err().to_string().contains("a build is"));
                job.run(Command::new("touch").arg(new.join("made"))).map(drop)
            });
            assert!(entry.unwrap().join("made").exists());
        };
        std::thread::scope(|scope| _ = [scope.spawn(get), scope.spawn(get), scope.spawn(get)]);
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn a_cancelled_build_leaves_nothing() {
        struct CancelAt(PathBuf);
        impl Progress for CancelAt {
            fn check_cancelled(&self) -> Result<(), Error> {
                if self.0.exists() { Err(failure("cancelled")) } else { Ok(()) }
            }
        }
        let folder = tempfile::tempdir().unwrap();
        let progress = CancelAt(folder.path().join(NAME).with_extension("new").join("half"));
        let context =
            BuildContext { cache: Cache::at(folder.path()).unwrap(), progress: &progress };
        let error = context.entry(NAME, |job, new| {
            job.run(Command::new("sh").args(["-c", "touch half; sleep 1000"]).current_dir(new))
                .map(drop)
        });
        assert_eq!(error, Err(failure("cancelled")));
        assert!(context.cache.entries().is_empty());
    }
}
