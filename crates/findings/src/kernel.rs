//! Watches one guest's kernel through three sources, each of which can miss what another sees.
//!
//! | Source | Has | Misses |
//! |---|---|---|
//! | /dev/kmsg, from the agent | every level of message | what a flood overwrites; all that comes while the agent cannot run |
//! | the console | each message at once | what `quiet` or `loglevel` hides |
//! | the taint, from the agent | that there was an oops or a warning | the report |

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use tandem_spec::FindingKind::{self, *};
use tandem_spec::FindingRules;

use crate::kmsg::{Record, console_text};
use crate::ledger::{Ledger, report_of};
use crate::lines::UnfinishedLine;
use crate::report::{Report, ReportScanner};
use crate::tap::TapParser;

/// How many calls of [`Findings::tick`] a report from the console waits for its fuller copy.
const TICKS_HELD: u8 = 6;
const MAX_HELD: usize = 64;

// The bits of /proc/sys/kernel/tainted; see Documentation/admin-guide/tainted-kernels.rst.
const PROPRIETARY: u32 = 1 << 0;
const FORCED_LOAD: u32 = 1 << 1;
const FORCED_UNLOAD: u32 = 1 << 3;
const BAD_PAGE: u32 = 1 << 5;
const DIED: u32 = 1 << 7;
const WARNED: u32 = 1 << 9;
const SOFT_LOCKUP: u32 = 1 << 14;
// The flags of the agent's state frame.
const IS_DEBUG_KERNEL: u32 = 1;
const LOCKDEP_IS_OFF: u32 = 2;

/// Where a piece of input comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Any bytes that the kernel itself wrote to the console.
    Console,
    /// Whole records of /dev/kmsg.
    Log,
    /// Whole lines of kmemleak's file.
    Leaks,
    /// Two little-endian `u32`s: the taint, and flags. All records from
    /// before it was taken have come.
    State,
}

/// The scanners of one source of messages.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Scanners {
    reports: ReportScanner,
    tap: TapParser,
    /// How many lines have come. Those of the log's debug messages are not counted.
    lines: u64,
}

/// What is known of the current boot.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Boot {
    log: Scanners,
    console: Scanners,
    leaks: ReportScanner,
    console_line: UnfinishedLine,
    /// The banner is of a lower priority than a warning, so a console that shows it shows those too.
    console_has_banner: bool,
    /// Reports from the console, each with its age in ticks.
    held: VecDeque<(Report, u8)>,
    /// The keys of the reports that programs have written to /dev/kmsg. On the console, those look
    /// like the kernel's own.
    quoted: BTreeSet<String>,
    next_sequence: u64,
    lost_records: u64,
    has_reported_loss: bool,
    has_agent: bool,
    is_debug_kernel: bool,
    /// The kinds of report that this boot has had.
    kinds: Vec<FindingKind>,
}

impl Boot {
    /// Whether the console has shown at least as many lines as the log had, including its lost records.
    /// It must match the whole log: under `quiet` a console can show many errors, and still leave out
    /// warnings and TAP.
    fn console_is_whole(&self) -> bool {
        self.console.lines >= self.log.lines.saturating_add(self.lost_records)
    }
}

/// Finds what is wrong in a guest's kernel.
#[derive(Clone, Serialize, Deserialize)]
pub struct Findings {
    /// What has been found.
    pub ledger: Ledger,
    boot: Boot,
}

impl Findings {
    /// The patterns in `rules` must have been checked.
    pub fn new(rules: &FindingRules) -> Self {
        Self { ledger: Ledger::new(rules), boot: Boot::default() }
    }

    /// Becomes like `saved`, which must have had the same rules.
    pub fn restore(&mut self, saved: &Self) {
        let allowed = std::mem::take(&mut self.ledger.allowed);
        self.clone_from(saved);
        self.ledger.allowed = allowed;
    }

    /// Takes the next piece of input.
    pub fn feed(&mut self, source: Source, bytes: &[u8]) {
        match source {
            Source::Console => bytes.iter().for_each(|&byte| self.see_console_byte(byte)),
            Source::Log => {
                for record in bytes.split(|&byte| byte == b'\n').filter_map(Record::parse) {
                    self.see_record(&record);
                }
            }
            Source::Leaks => {
                for line in String::from_utf8_lossy(bytes).lines() {
                    let report = self.boot.leaks.feed(line);
                    self.add(report, false);
                }
            }
            Source::State => {
                if let [taint, flags, ..] = bytes.as_chunks().0 {
                    self.see_state([*taint, *flags].map(u32::from_le_bytes));
                }
            }
        }
    }

    /// Whether this boot's agent sends the log.
    pub fn has_agent(&self) -> bool {
        self.boot.has_agent
    }

    /// Whether this boot's warnings are seen, through the agent or on the console.
    pub fn sees_log(&self) -> bool {
        self.boot.has_agent || self.boot.console_has_banner
    }

    /// Whether this boot's kernel is Tandem's debug kernel.
    pub fn is_debug_kernel(&self) -> bool {
        self.boot.is_debug_kernel
    }

    /// Whether a report waits for [`Self::tick`].
    pub fn needs_ticks(&self) -> bool {
        let Boot { log, console, held, .. } = &self.boot;
        log.reports.is_open() || console.reports.is_open() || !held.is_empty()
    }

    /// Call this twice a second. It ends the reports that have stopped growing.
    pub fn tick(&mut self) {
        let report = self.boot.log.reports.close_if_quiet();
        self.add(report, false);
        let report = self.boot.console.reports.close_if_quiet();
        self.hold(report);
        self.boot.held.iter_mut().for_each(|(_, age)| *age = age.saturating_add(1));
        while self.boot.held.front().is_some_and(|(_, age)| *age >= TICKS_HELD) {
            self.release_oldest();
        }
    }

    /// Records what the host has found by itself, such as a kernel that gives no answer.
    pub fn add_own(&mut self, kind: FindingKind, message: String) {
        self.settle();
        self.add(Some(Report::brief(kind, message)), false);
    }

    /// Records a remote processor's crash, with its post-mortem and the end of its console. The
    /// kernel's log goes on.
    pub fn add_remote_crash(&mut self, headline: String, post_mortem: Vec<String>, console: &[u8]) {
        let console = String::from_utf8_lossy(console);
        let lines = console.lines().filter(|line| !line.is_empty());
        let last = Vec::from_iter(lines.rev().take(10).map(crate::text::log_line));
        let lines = post_mortem.into_iter().chain(last.into_iter().rev()).collect();
        self.ledger.add(Report { kind: FindingKind::RemoteCrash, headline, lines }, false);
    }

    /// Records one of the checker's findings. The kernel's log goes on.
    pub fn add_mistake(&mut self, kind: FindingKind, headline: String, lines: Vec<String>) {
        self.ledger.add(Report { kind, headline, lines }, false);
    }

    /// Takes the test results from the kernel's log. A plan that is still open has failed.
    pub fn finish_tests(&mut self) {
        self.settle();
        let [from_log, from_console] =
            [&mut self.boot.log, &mut self.boot.console].map(|it| it.tap.finish());
        let log_is_whole = self.boot.has_agent && self.boot.lost_records == 0;
        // At the very end, the console can also be ahead of an agent that has lost nothing.
        let uses_console =
            from_console.len() > from_log.len() || !log_is_whole && self.boot.console_is_whole();
        self.ledger.add_tests(if uses_console { from_console } else { from_log });
    }

    /// Ends the boot. Further input is taken for that of the next.
    pub fn finish_boot(&mut self) {
        self.see_console_byte(b'\n');
        self.finish_tests();
        self.boot = Boot::default();
    }

    fn see_console_byte(&mut self, byte: u8) {
        let Boot { console, console_line, console_has_banner, .. } = &mut self.boot;
        let Some(line) = console_line.push(byte) else { return };
        let text = console_text(&line);
        console.lines += 1;
        *console_has_banner |= text.starts_with("Linux version ");
        let reports = [console.reports.feed(text), console.tap.feed(text).as_ref().map(report_of)];
        reports.into_iter().for_each(|report| self.hold(report));
    }

    fn see_record(&mut self, record: &Record) {
        let missing = record.sequence.saturating_sub(self.boot.next_sequence);
        self.boot.lost_records = self.boot.lost_records.saturating_add(missing);
        self.boot.next_sequence = record.sequence.saturating_add(1);
        for line in record.text.lines() {
            self.boot.log.lines += u64::from(!record.is_debug);
            if record.is_kernels {
                let report = self.boot.log.reports.feed(line);
                self.add(report, false);
            } else {
                let mut alone = ReportScanner::default();
                alone.feed(line);
                if self.boot.quoted.len() < MAX_HELD {
                    self.boot.quoted.extend(alone.close().map(|report| report.key()));
                }
            }
            if let Some(failure) = self.boot.log.tap.feed(line) {
                self.ledger.add(report_of(&failure), false);
            }
        }
    }

    fn see_state(&mut self, [taint, flags]: [u32; 2]) {
        self.boot.has_agent = true;
        if flags & IS_DEBUG_KERNEL != 0 {
            self.boot.is_debug_kernel = true;
            self.ledger.be_strict_by_default();
        }
        self.settle();

        let is_off_for_taint =
            flags & LOCKDEP_IS_OFF != 0 && taint & (PROPRIETARY | FORCED_LOAD | FORCED_UNLOAD) != 0;
        if is_off_for_taint && !self.boot.kinds.contains(&Lockdep) {
            let message = "locking is not checked, since Linux turns lockdep off for a module whose \
                licence is not the GPL, or that is loaded or removed by force";
            self.add(Some(Report::brief(Lockdep, message.into())), false);
        }

        // Several kinds of report leave the same mark, and any of them explains it.
        let any = [Oops, Warning, Sanitizer, Lockdep, Stall];
        for (is_marked, explained_by, kind, what) in [
            (taint & DIED != 0, &[Oops][..], Oops, "an oops"),
            (taint & BAD_PAGE != 0, &[Oops, Sanitizer], Sanitizer, "a memory error"),
            (taint & SOFT_LOCKUP != 0, &[Stall], Stall, "a soft lockup"),
            (taint & WARNED != 0, &any, Warning, "a warning"),
            (flags & LOCKDEP_IS_OFF != 0, &any, Lockdep, "an error of locking"),
        ] {
            if is_marked && !self.boot.kinds.iter().any(|seen| explained_by.contains(seen)) {
                let message =
                    format!("the kernel has had {what}, whose report is lost from its log");
                self.add(Some(Report::brief(kind, message)), false);
            }
        }

        // Every kernel has logged something by the time that its agent runs.
        let message = if self.boot.next_sequence == 0 {
            "the kernel's log cannot be read, so a report may be lost; the kernel needs \
                CONFIG_PRINTK, and no printk.devkmsg=off on its command line"
        } else if self.boot.lost_records > 0 && !self.boot.console_is_whole() {
            "the kernel's log has overflowed, so a report may be lost; make it larger with \
                log_buf_len=16M on the kernel's command line"
        } else {
            return;
        };
        if !std::mem::replace(&mut self.boot.has_reported_loss, true) {
            self.ledger.add(Report::brief(Warning, message.into()), false);
        }
    }

    /// Ends every open report, now that no more of it is to be expected.
    fn settle(&mut self) {
        for report in [self.boot.log.reports.close(), self.boot.leaks.close()] {
            self.add(report, false);
        }
        let report = self.boot.console.reports.close();
        self.hold(report);
        while !self.boot.held.is_empty() {
            self.release_oldest();
        }
    }

    fn hold(&mut self, report: Option<Report>) {
        self.boot.held.extend(report.map(|report| (report, 0)));
        if self.boot.held.len() > MAX_HELD {
            self.release_oldest();
        }
    }

    fn release_oldest(&mut self) {
        let oldest = self.boot.held.pop_front().map(|(report, _)| report);
        self.add(oldest.filter(|report| !self.boot.quoted.contains(&report.key())), true);
    }

    fn add(&mut self, report: Option<Report>, is_from_console: bool) {
        let Some(report) = report else { return };
        if !self.boot.kinds.contains(&report.kind) {
            self.boot.kinds.push(report.kind);
        }
        self.ledger.add(report, is_from_console);
    }
}
