//! What can be wrong in a guest although its own status would not tell, and the rules for that.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::values::{self, de};

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FindingKind {
    /// An oops or a `BUG`: the kernel is damaged. It fails even a run that is not strict.
    Oops,
    /// A `WARN`, or another complaint after which the kernel goes on.
    Warning,
    /// A report of KASAN, UBSAN, KFENCE, KCSAN, KMSAN or the slab allocator's checks.
    Sanitizer,
    /// A broken rule of locking, or a sleep in atomic context.
    Lockdep,
    /// A soft or hard lockup, an RCU stall, or a hung task.
    Stall,
    /// Memory that kmemleak finds unreferenced.
    Leak,
    /// A failed case or an incomplete plan in TAP, as KUnit and kselftest print it.
    TestFailed,
    /// A remote processor has crashed or reset itself. Linux may have started it again.
    RemoteCrash,
    /// The checker's: a word was overwritten before the peer took it.
    Overrun,
    /// The checker's: an access of a width or at an offset that the device does not define.
    BadAccess,
    /// The checker's: an acknowledgement without a DATA to acknowledge.
    SpuriousAck,
    /// The checker's: a doorbell for a peer, a vector or a channel that does not exist.
    BadDoorbell,
    /// The checker's: an event that is still held when the guest ends.
    HeldEvent,
    /// The checker's: a broken rule of rpmsg's rings.
    Vring,
}

impl FindingKind {
    const ALL: [Self; 14] = {
        use FindingKind::*;
        [
            Oops,
            Warning,
            Sanitizer,
            Lockdep,
            Stall,
            Leak,
            TestFailed,
            RemoteCrash,
            Overrun,
            BadAccess,
            SpuriousAck,
            BadDoorbell,
            HeldEvent,
            Vring,
        ]
    };

    /// Its name in `--allow` and in a result file, such as `"test_failed"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Oops => "oops",
            Self::Warning => "warning",
            Self::Sanitizer => "sanitizer",
            Self::Lockdep => "lockdep",
            Self::Stall => "stall",
            Self::Leak => "leak",
            Self::TestFailed => "test_failed",
            Self::RemoteCrash => "remote_crash",
            Self::Overrun => "overrun",
            Self::BadAccess => "bad_access",
            Self::SpuriousAck => "spurious_ack",
            Self::BadDoorbell => "bad_doorbell",
            Self::HeldEvent => "held_event",
            Self::Vring => "vring",
        }
    }

    /// Takes a name in either case, and with `-` for `_`.
    fn from_name(name: &str) -> Result<Self, String> {
        let plain = name.trim().to_lowercase().replace('-', "_");
        Self::ALL.into_iter().find(|kind| kind.name() == plain).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            format!("{name:?} is no kind of finding; use one of {known}")
        })
    }
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl<'de> Deserialize<'de> for FindingKind {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::from_name(&String::deserialize(from)?).map_err(serde::de::Error::custom)
    }
}

impl Serialize for FindingKind {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

/// Something that is wrong in a guest, with its evidence. Control characters in it are spelt out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// One line, usually the report's headline.
    pub message: String,
    /// The kernel's whole report, or the failed case with its diagnostics.
    pub report: String,
    /// How often it came. Repeats make no further finding.
    pub count: u64,
    /// Whether it was accepted as known, so that it fails nothing.
    #[serde(rename = "allowed")]
    pub is_allowed: bool,
}

impl Finding {
    #[doc(hidden)]
    pub fn new(kind: FindingKind, message: String, report: String) -> Self {
        Self { kind, message, report, count: 1, is_allowed: false }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.message)
    }
}

/// How one case of a test suite in a guest went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TestStatus {
    /// It passed.
    Passed,
    /// It failed.
    Failed,
    /// It was skipped, or its failure was expected or allowed.
    Skipped,
}

/// One case that a guest has reported in TAP or KTAP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TestResult {
    /// The suites that it is nested in, the outermost first and with dots between.
    pub suite: String,
    /// Its description, or else its number.
    pub name: String,
    /// How it went.
    pub status: TestStatus,
    /// Why it was skipped, or the diagnostics of its failure.
    pub details: String,
}

impl TestResult {
    #[doc(hidden)]
    pub fn new(name: String, status: TestStatus, details: String) -> Self {
        Self { suite: String::new(), name, status, details }
    }
}

/// A known finding that is to fail nothing: `KIND[:REGEX]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allow {
    /// The kind that it accepts.
    pub kind: FindingKind,
    /// If there is one, a line of the report must match it.
    pub pattern: Option<String>,
}

impl FromStr for Allow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, pattern) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let kind = FindingKind::from_name(name)?;
        Ok(Self { kind, pattern: pattern.map(|it| values::pattern(it.trim_start())).transpose()? })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[serde(default)]
#[expect(missing_docs, reason = "clap would print it as the description of a command")]
pub struct FindingRules {
    /// Fail with 122 at a kernel warning, a sanitizer's report, a failed KUnit case and the like
    #[cfg_attr(feature = "clap", arg(long, num_args = 0, default_missing_value = "true"))]
    #[cfg_attr(feature = "clap", arg(overrides_with = "no_strict"))]
    #[serde(deserialize_with = "de::switch")]
    pub strict: Option<bool>,
    /// Only show those; an oops still gives 123
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub no_strict: bool,
    /// Accept findings of this kind, or those of them whose report matches; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "KIND[:REGEX]"))]
    #[serde(deserialize_with = "de::list")]
    pub allow: Vec<Allow>,
    /// With --exec: read the command's output as TAP, and report each case
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub tap: bool,
    /// Make findings of mistakes on the links, such as an overwritten word; implies --strict
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub check: bool,

    /// Set by the commands and builders that were released before there were findings. They are
    /// strict only when asked, or with the debug kernel.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub is_lenient_by_default: bool,
}

impl FindingRules {
    /// Whether the user has asked for a strict run, or for none.
    pub fn asks_for_strict(&self) -> Option<bool> {
        if self.no_strict { Some(false) } else { self.strict }
    }

    /// Lays `later` over these.
    pub fn add(&mut self, later: &Self) {
        (self.strict, self.no_strict) = (later.asks_for_strict().or(self.asks_for_strict()), false);
        self.allow.extend(later.allow.iter().cloned());
        self.tap |= later.tap;
        self.check |= later.check;
    }
}
