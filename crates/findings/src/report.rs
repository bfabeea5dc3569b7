//! Picks Linux's reports out of its messages: where each begins and ends, and what kind it is.

use serde::{Deserialize, Serialize};
use tandem_spec::FindingKind::{self, *};

use crate::text::{leading_number, log_line};

/// A report of lockdep with a long chain has about 200.
const MAX_LINES: usize = 400;
/// `WARN` prints its caller's message between this line and the headline.
const CUT_HERE: &str = "------------[ cut here ]";
const MAX_LEAD_LINES: usize = 8;

/// A headline begins with the first text and holds the second. The first row that fits counts.
const HEADLINES: &[(&str, &str, FindingKind)] = &[
    ("BUG: KASAN: ", "", Sanitizer),
    ("BUG: KCSAN: ", "", Sanitizer),
    ("BUG: KFENCE: ", "", Sanitizer),
    ("BUG: KMSAN: ", "", Sanitizer),
    ("UBSAN: ", "", Sanitizer),
    // The slab allocator: "BUG kmalloc-8 (Not tainted): Poison overwritten".
    ("BUG ", "ainted", Sanitizer),
    ("pagealloc: memory corruption", "", Sanitizer),
    ("pagealloc: single bit error", "", Sanitizer),
    ("WARNING: CPU: ", "", Warning),
    ("WARNING: ", ", CPU#", Warning),
    ("WARNING: possible ", " detected", Lockdep),
    ("WARNING: inconsistent lock state", "", Lockdep),
    ("WARNING: ", " lock order detected", Lockdep),
    ("WARNING: bad unlock balance", "", Lockdep),
    ("WARNING: bad contention", "", Lockdep),
    ("WARNING: held lock freed", "", Lockdep),
    ("WARNING: lock held when returning", "", Lockdep),
    ("WARNING: Nested lock was not taken", "", Lockdep),
    ("WARNING: suspicious RCU usage", "", Lockdep),
    ("WARNING: ", " still has locks held", Lockdep),
    ("[ BUG: Invalid wait context ]", "", Lockdep),
    ("INFO: trying to register non-static key", "", Lockdep),
    ("BUG: sleeping function called", "", Lockdep),
    ("BUG: scheduling while atomic", "", Lockdep),
    ("BUG: spinlock ", "", Lockdep),
    ("BUG: rwlock ", "", Lockdep),
    ("BUG: workqueue leaked", "", Lockdep),
    ("BUG: MAX_", "", Lockdep),
    ("BUG: key ", " has not been registered", Lockdep),
    ("BUG: looking up invalid subclass", "", Lockdep),
    ("BUG: scheduling in a non-blocking section", "", Lockdep),
    ("bad: scheduling from the idle thread", "", Lockdep),
    ("softirq: huh, entered softirq", "", Lockdep),
    ("watchdog: BUG: soft lockup", "", Stall),
    ("", "atchdog detected hard LOCKUP", Stall),
    ("rcu: INFO: ", "stall", Stall),
    ("INFO: rcu_tasks", " detected stalls", Stall),
    ("unregister_netdevice: waiting for ", "", Stall),
    ("INFO: task ", " blocked ", Stall),
    ("BUG: workqueue lockup", "", Stall),
    ("unreferenced object 0x", "", Leak),
    ("BUG: kernel NULL pointer dereference", "", Oops),
    ("BUG: unable to handle ", "", Oops),
    ("BUG: ", "stack guard page was hit", Oops),
    ("BUG: Bad page ", "", Oops),
    ("BUG: Bad rss-counter", "", Oops),
    ("kernel BUG at ", "", Oops),
    ("Kernel BUG at ", "", Oops),
    // A driver may print this word too, so by itself it does not prove that the kernel is damaged.
    ("BUG: ", "", Warning),
    // These blame a driver, but use no `WARN` and leave no taint.
    ("irq ", ": nobody cared", Warning),
    ("irq event ", ": bogus return value", Warning),
    ("sysfs: cannot create duplicate filename", "", Warning),
    ("kobject", ": tried to init an initialized object", Warning),
    ("resource: Trying to free nonexistent resource", "", Warning),
    ("iounmap: bad address", "", Warning),
    // After either of these, kmemleak turns itself off and would find nothing.
    ("kmemleak: Cannot allocate a kmemleak_object", "", Warning),
    ("kmemleak: Cannot insert 0x", "", Warning),
];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) kind: FindingKind,
    pub(crate) headline: String,
    pub(crate) lines: Vec<String>,
}

impl Report {
    /// One that has no more to show than its headline.
    pub(crate) fn brief(kind: FindingKind, headline: String) -> Self {
        Self { kind, lines: vec![headline.clone()], headline }
    }

    /// What its repeats have in common.
    pub(crate) fn key(&self) -> String {
        let without_digits = |text: &str| text.replace(|it: char| it.is_ascii_digit(), "");
        match self.kind {
            Leak => {
                let trace = self.lines.iter().skip_while(|line| !line.contains("backtrace"));
                // Older kernels put an address, as `[<1234abcd>]`, before each function.
                trace.skip(1).take(8).map(|line| line.rsplit(">]").next().unwrap_or(line)).collect()
            }
            // The kit prints the place of a fault last.
            RemoteCrash => self.lines.last().into_iter().chain([&self.headline]).cloned().collect(),
            // The checker indents the backtrace, and not the values.
            Overrun | BadAccess | SpuriousAck | BadDoorbell | HeldEvent | Vring => {
                let trace = self.lines.iter().filter(|line| line.starts_with(' '));
                trace.chain([&self.headline]).cloned().collect()
            }
            Stall => without_digits(&self.headline),
            // The CPU and the process come before or after the place in the source.
            _ => match self.headline.split_once(" at ") {
                Some((start, place)) if start.starts_with("WARNING: CPU: ") => place.into(),
                _ => self.headline.split(", CPU#").next().unwrap_or_default().into(),
            },
        }
    }

    /// Whether this is only the text of a `WARN(1, "BUG: ...")`, whose own headline is still to come.
    fn is_message_of_warn(&self) -> bool {
        self.kind == Warning
            && !self.headline.starts_with("WARNING: ")
            && self.lines.len() <= MAX_LEAD_LINES
            && self.lines[0].starts_with(CUT_HERE)
    }

    fn ends_with(&self, line: &str) -> bool {
        match self.kind {
            _ if self.lines.len() >= MAX_LINES || line.starts_with("---[ end trace") => true,
            Sanitizer => line.starts_with("================"),
            Lockdep | Stall => line.trim() == "</TASK>",
            _ => false,
        }
    }
}

fn kind_of(line: &str) -> Option<FindingKind> {
    let fits = |(start, part, _): &&(&str, &str, _)| line.starts_with(start) && line.contains(part);
    HEADLINES.iter().find(fits).map(|row| row.2).or(is_death(line).then_some(Oops))
}

/// Every oops has a line with its error code and its count, as in `Oops: 0002 [#1] SMP`. Older
/// kernels may begin it with the name of any trap, so there the options at its end tell it from a
/// driver's message.
fn is_death(line: &str) -> bool {
    let Some((before, count)) = line.split_once(" [#") else { return false };
    let is_code = |code: &str| code.len() == 4 && code.bytes().all(|it| it.is_ascii_hexdigit());
    let Some(options) = leading_number(count).and_then(|(_, rest)| rest.strip_prefix(']')) else {
        return false;
    };
    let is_option = |word| matches!(word, "SMP" | "PREEMPT" | "PTI" | "NOPTI");
    before.rsplit_once(": ").is_some_and(|(_, code)| is_code(code))
        && (line.starts_with("Oops: ") || options.split(' ').any(is_option))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ReportScanner {
    /// The lines since a "cut here" that no headline has followed yet.
    lead: Vec<String>,
    open: Option<Report>,
    /// Whether a line has come since the last [`Self::close_if_quiet`].
    has_grown: bool,
}

impl ReportScanner {
    /// Returns the report that this line completes, or that ends before it.
    pub(crate) fn feed(&mut self, line: &str) -> Option<Report> {
        self.has_grown = true;
        if line.starts_with(CUT_HERE) {
            self.lead = vec![log_line(line)];
            return self.open.take();
        }
        let is_in_oops = self.open.as_ref().is_some_and(|open| open.kind == Oops);
        if let Some(kind) = kind_of(line).filter(|_| !(is_in_oops && is_death(line))) {
            let message = self.open.take_if(|open| kind == Warning && open.is_message_of_warn());
            let mut lines = message.map_or_else(|| std::mem::take(&mut self.lead), |it| it.lines);
            lines.push(log_line(line));
            return self.open.replace(Report { kind, headline: log_line(line), lines });
        }
        if let Some(open) = &mut self.open {
            open.lines.push(log_line(line));
            return self.open.take_if(|open| open.ends_with(line));
        }
        match self.lead.len() {
            0 => {}
            MAX_LEAD_LINES => self.lead.clear(),
            _ => self.lead.push(log_line(line)),
        }
        None
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(crate) fn close(&mut self) -> Option<Report> {
        self.open.take()
    }

    /// Some reports have no last line. Call this at intervals: it ends one that has stopped growing.
    pub(crate) fn close_if_quiet(&mut self) -> Option<Report> {
        if std::mem::take(&mut self.has_grown) { None } else { self.close() }
    }
}
