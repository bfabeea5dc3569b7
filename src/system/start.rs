//! From a prepared system to one that runs.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tandem_spec::{Error, FaultRules, GuestSpec};

use super::builder::SystemBuilder;
use super::check::check_tap;
use super::checkpoint::Checkpoint;
use super::findings::FindingsWatch;
use super::judge::Judge;
use super::output::{OutputStream, Outputs, remote_names};
use super::prepare::PreparedSystem;
use super::process::HelperKind;
use super::referee::Referee;
use super::scores::Entrant;
use super::starting_line::StartingLine;
use super::verdict::Verdict;
use super::watch::{self, GuestWatch};
use super::wiring::Wired;
use super::{Member, Services, System};
use crate::guest::PreparedGuest;
use crate::stop::{StopToken, deadline_after};

/// Where the console of a guest goes, and then those of its remote processors.
type Consoles = Vec<Option<Box<dyn Write + Send>>>;
type FaultChange<'a> = &'a dyn Fn(&mut FaultRules);

/// How one run of a series differs from a plain start.
#[derive(Default)]
pub(super) struct StartOptions<'a> {
    /// What to start from, in place of booting.
    pub(super) from: Option<Arc<Checkpoint>>,
    /// Whether to wait until the guests are ready, and take a checkpoint before their commands.
    pub(super) takes_checkpoint: bool,
    /// Whether a pass leaves the guests running until the verdict is asked for.
    pub(super) holds_pass: bool,
    pub(super) change_faults: Option<FaultChange<'a>>,
}

impl SystemBuilder {
    /// Makes the links, loads every kernel, and then starts all members. If one guest cannot start,
    /// none runs.
    pub fn start(&self) -> Result<System, Error> {
        self.clone().prepare(HelperKind::Thread)?.start(StartOptions::default())
    }

    /// Starts the system and waits for its verdict.
    pub fn run(&self) -> Result<Verdict, Error> {
        Ok(self.start()?.wait())
    }
}

impl PreparedSystem {
    pub(super) fn start(&self, mut options: StartOptions) -> Result<System, Error> {
        let (started, spec) = (Instant::now(), &self.builder.spec);
        check_tap(spec)?;
        let consoles =
            Vec::from_iter(spec.guests.iter().map(|(name, it)| self.open_consoles(name, it)));
        let wait_for_readers = |index: usize, guest: &mut GuestSpec| {
            guest.lossless_console |= consoles[index][0].is_some();
            guest.lossless_remotes = consoles[index][1..].iter().all(Option::is_some);
        };
        let referee = Arc::new(self.referee()?);
        referee.set_holds_pass(options.holds_pass);
        let (Wired { brokers, scripted, scripted_ivshmem }, guests) = self.prepare_guests(
            referee.group(),
            referee.deadline(),
            referee.stop_flags(),
            wait_for_readers,
        )?;
        let fill_cache = self.look_into_boot_cache(&guests, &mut options);

        // This comes before any guest can pass, or a process that cannot start would go unnoticed.
        self.helper.iter().for_each(|helper| helper.orders().start());
        // From here on, an error drops the system, which ends the members that have started.
        let mut system = System {
            started,
            referee,
            members: Vec::new(),
            scripted,
            scripted_ivshmem,
            services: Mutex::new(Some(Services {
                _brokers: brokers,
                _helper: self.helper.clone(),
            })),
            verdict: Default::default(),
            unsaveable: self.builder.unsaveable(),
            checkpoint: Mutex::default(),
        };
        let mut watches = Vec::new();
        for (guest, consoles) in guests.into_iter().zip(consoles) {
            options.change_faults.into_iter().for_each(|change| guest.change_faults(change));
            options.from.iter().for_each(|_| guest.start_paused());
            watches.push(self.launch(&mut system, guest, consoles)?);
        }
        if let Some(saved) = options.from.take() {
            *system.checkpoint.get_mut() = Some((saved, system.referee.group().mark()));
            options.takes_checkpoint = false;
            // A guest that has been stopped meanwhile, or that the restore has failed, tells its judge.
            let _ = system.restore();
            system.guests().for_each(|(_, guest)| guest.resume());
        }
        let takes_checkpoint = options.takes_checkpoint && system.unsaveable.is_none();

        let line = Arc::new(StartingLine::default());
        let is_awaited =
            |it: &GuestWatch| it.spec.exec.is_some() || takes_checkpoint && it.guest.has_agent();
        let tickets = Vec::from_iter(watches.iter().map(|it| is_awaited(it).then(|| line.enter())));
        let spawned = watches.into_iter().zip(tickets).try_for_each(|(watch, ticket)| {
            system.referee.spawn("tandem-judge", move || watch.run(ticket))
        });
        if spawned.is_ok() && takes_checkpoint {
            let are_all_ready = line.await_all();
            match system.checkpoint() {
                Ok(()) if are_all_ready => fill_cache(&system),
                Err(error) if !system.referee.is_decided() => {
                    self.builder.say(&format!("each run boots anew: {error}"))
                }
                _ => {}
            }
        }
        line.open();
        spawned?;
        self.follow_processes(&mut system)?;
        Ok(system)
    }

    /// Has the system start from its entry if there is one. Otherwise it is to take a checkpoint, which
    /// the returned function stores.
    #[cfg(feature = "boot-cache")]
    fn look_into_boot_cache<'a>(
        &'a self,
        guests: &[PreparedGuest],
        options: &mut StartOptions,
    ) -> impl FnOnce(&System) + use<'a> {
        let not_kept = |why: String| self.builder.say(&format!("the boot is not cached: {why}"));
        let cache = self.boot_cache.as_ref().filter(|_| options.from.is_none());
        let entry = cache.and_then(|it| it.entry(&self.builder, guests).map_err(not_kept).ok());
        if let Some(entry) = &entry {
            (options.from, options.takes_checkpoint) = (entry.load(guests).map(Arc::new), true);
            options.from.iter().for_each(|_| self.builder.say("starting from the boot cache"));
        }
        move |system| {
            if let Some((entry, (saved, _))) = entry.zip(system.checkpoint.lock().as_ref()) {
                entry.store(saved).unwrap_or_else(|error| not_kept(error.to_string()));
            }
        }
    }

    #[cfg(not(feature = "boot-cache"))]
    fn look_into_boot_cache(&self, _: &[PreparedGuest], _: &mut StartOptions) -> fn(&System) {
        |_| {}
    }

    fn open_consoles(&self, name: &str, guest: &GuestSpec) -> Consoles {
        let open = |name: String| self.builder.output.as_ref()?(&name, OutputStream::Console);
        [name.into()].into_iter().chain(remote_names(name, guest)).map(open).collect()
    }

    /// Makes `guest` the next member. The watch that is returned is still to be run.
    fn launch(
        &self,
        system: &mut System,
        guest: PreparedGuest,
        writers: Consoles,
    ) -> Result<GuestWatch, Error> {
        let (referee, index) = (system.referee.clone(), system.members.len());
        let (name, spec) = self.builder.spec.guests[index].clone();
        let judge = Judge::new(&referee, index, &spec.expectations, spec.exec.is_some());
        let console_lines = judge.watch_guest(&guest);
        let can_have_findings = guest.is_linux() || spec.finding_rules.check;
        let guest = Arc::new(guest.launch()?);
        let outputs = Arc::new(Outputs::new(name, self.builder.output.clone()));
        system.members.push(Member {
            guest: Some(guest.clone()),
            judge: judge.clone(),
            outputs: outputs.clone(),
            console_lines: console_lines.clone(),
        });
        let consoles = [guest.console()].into_iter().chain(guest.remote_consoles().map(|it| it.1));
        for (console, writer) in consoles.zip(writers) {
            writer.map(|writer| watch::pass_console(&referee, console, writer)).transpose()?;
        }
        if can_have_findings {
            let findings = FindingsWatch {
                name: outputs.name().into(),
                guest: guest.clone(),
                boot_limit: spec.boot_limit(),
                judge: judge.clone(),
                referee: referee.clone(),
                on_finding: self.builder.on_finding.clone(),
            };
            referee.spawn("tandem-findings", move || findings.run())?;
        } else {
            referee.member_needs_no_check();
        }
        Ok(GuestWatch { guest, spec, judge, console_lines, outputs })
    }

    fn follow_processes(&self, system: &mut System) -> Result<(), Error> {
        let pipes = self.helper.iter().flat_map(|helper| helper.pipes.iter().cloned());
        for ((name, spec), pipes) in self.builder.spec.processes.iter().cloned().zip(pipes) {
            let referee = system.referee.clone();
            let judge = Judge::new(&referee, system.members.len(), &spec.expectations, false);
            let outputs = Arc::new(Outputs::new(name, self.builder.output.clone()));
            system.members.push(Member {
                guest: None,
                judge: judge.clone(),
                outputs: outputs.clone(),
                console_lines: None,
            });
            system
                .referee
                .spawn("tandem-process", move || pipes.follow(&spec, &judge, &outputs, &referee))?;
        }
        Ok(())
    }

    fn referee(&self) -> Result<Referee, Error> {
        let spec = &self.builder.spec;
        let guests =
            spec.guests.iter().map(|(_, it)| Entrant { is_guest: true, is_judged: it.is_judged() });
        let processes = spec
            .processes
            .iter()
            .map(|(_, it)| Entrant { is_guest: false, is_judged: it.expectations.can_pass() });
        let token = self.builder.stop.clone().map_or_else(StopToken::new, Ok)?;
        let orders = self.helper.as_ref().map(|helper| helper.orders());
        let end_processes = move || orders.iter().for_each(|orders| orders.end());
        Referee::new(
            guests.chain(processes).collect(),
            spec.timeout.and_then(deadline_after),
            token,
            end_processes,
        )
    }
}
