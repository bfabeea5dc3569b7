//! From a guest's description to a guest that has joined its links and loaded its kernel.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tandem_devices::stream::Stream;
use tandem_findings::Source;
use tandem_machine::{Boot, BootPlan, Stats};
use tandem_os::EventFlag;
use tandem_sandbox::Sandbox;
use tandem_spec::{Error, RemoteprocSpec};

use super::builder::Builder;
use super::diagnostics::Diagnostics;
use super::ends::Ends;
use super::findings::KernelWatch;
use super::group::Group;
use super::instruments::Instruments;
use super::life::{PreparedGuest, agent_of};
use super::limits::{Limits, OwnDeadline};
use super::links::check_link_count;
use super::remote::{self, Remote, qualified_name};
use super::shared::{CurrentBoot, Phase, Progress, Shared};

impl PreparedGuest {
    /// The guest ends at `deadline`, or when one of `stops` is raised. Its own timeout and stop
    /// token count too.
    pub(crate) fn new(
        builder: &Builder,
        group: &Arc<Group>,
        deadline: Option<Instant>,
        stops: &[Arc<EventFlag>],
    ) -> Result<Self, Error> {
        let own_deadline = OwnDeadline::after(builder.spec.timeout);
        let limits = Limits {
            system_deadline: deadline,
            own_deadline,
            stops: stops.into(),
            group: group.clone(),
        };
        let prepare = || Self::in_current_sandbox(builder, limits);
        if builder.spec.sandbox {
            Sandbox::new(&builder.grants())?.around(prepare)
        } else {
            prepare()
        }
    }

    fn in_current_sandbox(builder: &Builder, mut limits: Limits) -> Result<Self, Error> {
        let (spec, links) = (&builder.spec, builder.all_links());
        check_link_count(links.count() + spec.remoteproc.len())?;
        links.check()?;
        let remote_links = remote::links(spec);
        let plan = BootPlan::new(spec, links.modes().chain(remote_links.iter().map(|it| it.mode)))?;
        #[cfg(feature = "diagnostics")]
        let post_mortem = super::post_mortem::PostMortem::new(spec)?;
        let (stop, sandbox) = (Arc::new(EventFlag::new()?), Sandbox::current());
        limits.stops.push(stop.clone());
        limits.stops.extend(builder.attachments.stop.iter().map(|token| token.flag().clone()));

        let watch = KernelWatch::new(&spec.finding_rules)?;
        let restart = Arc::new(EventFlag::new()?);
        let new_instruments = |name, remote: Option<(&str, &RemoteprocSpec)>, links| {
            let diagnostics = Diagnostics::new(builder, &plan, remote, links, &watch, &restart)?;
            let trace = builder.attachments.trace.clone();
            Ok::<_, Error>(Arc::new(Instruments::new(name, trace, diagnostics)))
        };
        let own_name = &builder.attachments.name;
        let instruments = new_instruments(own_name.clone(), None, links.names(&remote_links))?;
        // The checker holds the findings, so a strong reference would keep both alive for ever.
        let traced = Arc::downgrade(&instruments);
        watch.set_on_finding(move |finding| {
            traced.upgrade().inspect(|it| it.note("finding", || finding.to_string()));
        });
        let spawn = |((name, link), remote): ((String, _), &RemoteprocSpec)| {
            let qualified = qualified_name(own_name, &name);
            let instruments =
                new_instruments(qualified, Some((&name, remote)), vec![name.clone()])?;
            Remote::spawn(name, link, &plan, spec.lossless_remotes, watch.clone(), instruments)
        };
        let named = RemoteprocSpec::names(&spec.remoteproc).into_iter().zip(&remote_links);
        let (remotes, remote_threads): (Vec<_>, _) =
            named.zip(&spec.remoteproc).map(spawn).collect::<Result<_, _>>()?;
        let ends =
            Ends::join(links, remote_links.into_iter().zip(remotes.clone()).collect(), &limits)?;
        let console = Stream::new(spec.lossless_console, None);
        instruments.trace_console(&console);
        if plan.is_linux() {
            let watch = watch.clone();
            console.set_polled_tap(move |bytes| watch.feed(Source::Console, bytes));
        }
        let boot = Boot::new(&plan, ends.lend(console.clone(), &instruments))?;
        let progress = Progress {
            phase: if spec.sockets.wait_peer { Phase::WaitingForPeers } else { Phase::Running },
            is_paused: false,
            agent: agent_of(&boot, &watch),
            restarts_asked: 0,
            restarts_done: 0,
            restores: 0,
            agent_users: 0,
        };
        let shared = Arc::new(Shared {
            console,
            remotes,
            watch,
            instruments,
            post_mortem: OnceLock::new(),
            boot_log: spec.quiet_boot.then(OnceLock::new),
            tuning: plan.tuning().clone(),
            exports: super::environment::exports(spec),
            has_rootfs: spec.rootfs.is_some(),
            current: Mutex::new(CurrentBoot { boot: Some(boot), earlier: Stats::default() }),
            progress: Mutex::new(progress),
            changed: Condvar::new(),
            stop,
            restart,
        });
        Ok(Self {
            #[cfg(feature = "gdb")]
            _debuggers: super::debugger::join_group(builder, &plan, &shared, &limits.group)?,
            shared,
            plan,
            _remote_threads: remote_threads,
            ends,
            limits,
            #[cfg(feature = "diagnostics")]
            post_mortem,
            on_reset: spec.on_reset.unwrap_or_default(),
            sandbox,
            #[cfg(test)]
            dropped_in_teardown: None,
        })
    }
}
