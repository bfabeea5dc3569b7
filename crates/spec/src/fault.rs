//! Disturbances of a guest's links. docs/faults.md describes them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::link::MAX_VECTORS;
use crate::values::{self, de};

/// The mailbox's channel whose DATA is rpmsg's kick.
const KICK_CHANNEL: u16 = 7;
const LONGEST_TIME: Duration = Duration::from_secs(3600);
const KEYS: &str = "event, channel, at, every, chance, time, link, remote or guest";

/// Defines an enum whose variants have names that users type.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $type { $(#[doc = $name] $variant,)* }

        impl $type {
            /// As users type it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                values::choice(&text.replace('-', "_"), &[$(($name, Self::$variant),)*])
            }
        }
    };
}

named! {
    /// What a fault does.
    FaultAction {
        Drop = "drop",
        Delay = "delay",
        Duplicate = "duplicate",
        Invent = "invent",
        Withhold = "withhold",
        Merge = "merge",
        Reorder = "reorder",
        Stall = "stall",
        Restart = "restart",
        WithholdBuffers = "withhold_buffers",
        LateDriverOk = "late_driver_ok",
        CorruptIndex = "corrupt_index",
        CorruptDescriptor = "corrupt_descriptor",
    }
}

named! {
    /// What a fault waits for. Each is counted by itself, on each channel of each link.
    FaultEvent {
        Data = "data",
        TxDone = "tx_done",
        SentData = "sent_data",
        SentTxDone = "sent_tx_done",
        Arrival = "arrival",
    }
}

/// At which of its events a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultTiming {
    /// At the one with this count.
    At(u64),
    /// At each whose count is a multiple of this.
    Every(u64),
    /// At each with this probability.
    Chance(f64),
}

/// One disturbance of a guest's links, from the text that `--fault` takes.
///
/// ```
/// # use tandem_spec::Fault;
/// let fault: Fault = "drop, channel=2, at=3".parse()?;
/// assert_eq!(fault.to_string(), "drop,event=data,channel=2,at=3");
/// # Ok::<(), String>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Fault(#[doc(hidden)] pub FaultSpec);

/// The fields of a [`Fault`]. One that is `None` matches all.
#[derive(Clone, Debug, PartialEq)]
pub struct FaultSpec {
    /// What it does.
    pub action: FaultAction,
    /// What it waits for or, with `invent`, what it makes up.
    pub event: FaultEvent,
    /// A mailbox's channel, or ivshmem's vector.
    pub channel: Option<u16>,
    /// At which events it strikes.
    pub timing: FaultTiming,
    /// How long it lasts, where the action's default will not do.
    pub time: Option<Duration>,
    /// A link's name, or its place among the guest's links.
    pub link: Option<String>,
    /// The remote processor that it is for. Without one, it is for the guest itself.
    pub remote: Option<String>,
    /// The guest that it is for.
    pub guest: Option<String>,
}

impl FaultSpec {
    /// `action` at each of its usual events.
    pub fn new(action: FaultAction) -> Self {
        use FaultAction::*;
        let event = match action {
            Withhold => FaultEvent::TxDone,
            LateDriverOk => FaultEvent::Arrival,
            _ => FaultEvent::Data,
        };
        let is_at_kick = matches!(action, WithholdBuffers | CorruptIndex | CorruptDescriptor);
        let (channel, timing) = (is_at_kick.then_some(KICK_CHANNEL), FaultTiming::Every(1));
        Self { action, event, channel, timing, time: None, link: None, remote: None, guest: None }
    }

    /// Whether it writes to a link's memory.
    pub fn corrupts(&self) -> bool {
        matches!(self.action, FaultAction::CorruptIndex | FaultAction::CorruptDescriptor)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let count = || {
            let count = values::number(value).filter(|&it: &u64| it > 0);
            count.ok_or_else(|| format!("{value:?} is not a count from 1"))
        };
        let name =
            || match value.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it)) {
                true if !value.is_empty() => Ok(Some(value.to_owned())),
                _ => Err(format!("{value:?} is not a name")),
            };
        match key {
            "event" => self.event = value.parse()?,
            "channel" => {
                let channel = values::number(value).filter(|&it| it < MAX_VECTORS);
                let refusal =
                    || format!("{value:?} is not a channel or a vector below {MAX_VECTORS}");
                self.channel = Some(channel.ok_or_else(refusal)?);
            }
            "at" => self.timing = FaultTiming::At(count()?),
            "every" => self.timing = FaultTiming::Every(count()?),
            "chance" => self.timing = FaultTiming::Chance(probability(value)?),
            "time" => self.time = Some(values::duration(value)?),
            "link" => self.link = name()?,
            "remote" => self.remote = name()?,
            "guest" => self.guest = name()?,
            _ => return Err(format!("{key:?} is not {KEYS}")),
        }
        Ok(())
    }

    fn check(&self) -> Result<(), String> {
        use FaultAction::*;
        let (usual, action) = (Self::new(self.action), self.action.name());
        let takes_event = match self.action {
            Stall | Restart => true,
            WithholdBuffers | LateDriverOk | CorruptIndex | CorruptDescriptor => {
                self.event == usual.event
            }
            _ => matches!(self.event, FaultEvent::Data | FaultEvent::TxDone),
        };
        Err(if !takes_event {
            format!("{action} cannot act on the event {}", self.event.name())
        } else if self.event == FaultEvent::Arrival && self.channel.is_some() {
            "an arrival has no channel".into()
        } else if usual.channel.is_some_and(|it| Some(it) != self.channel) {
            format!("{action} acts on rpmsg's kick, which is on channel {KICK_CHANNEL}")
        } else if self.time.is_some() && (self.corrupts() || matches!(self.action, Drop | Restart))
        {
            format!("{action} takes no time")
        } else if self.time > Some(LONGEST_TIME) {
            "a fault lasts an hour at most".into()
        } else if self.action == Restart && self.remote.is_some() {
            "only its Linux can restart a remote processor".into()
        } else {
            return Ok(());
        })
    }

    /// Each key that it has, with its value.
    fn fields(&self) -> impl Iterator<Item = (&'static str, String)> {
        let timing = match self.timing {
            FaultTiming::At(count) => ("at", count.to_string()),
            FaultTiming::Every(count) => ("every", count.to_string()),
            FaultTiming::Chance(chance) => ("chance", chance.to_string()),
        };
        let time = self.time.map(|it| humantime::format_duration(it).to_string().replace(' ', ""));
        [
            ("event", Some(self.event.name().into())),
            ("channel", self.channel.map(|it| it.to_string())),
            (timing.0, Some(timing.1)),
            ("time", time),
            ("link", self.link.clone()),
            ("remote", self.remote.clone()),
            ("guest", self.guest.clone()),
        ]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
    }
}

fn probability(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let chance = number.trim().parse::<f64>().map(|it| it / whole).ok();
    let chance = chance.filter(|it| (0.0..=1.0).contains(it));
    chance.ok_or_else(|| format!("{text:?} is not a chance such as 0.05 or 5%"))
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut fields = text.split(',');
        let mut spec = FaultSpec::new(fields.next().unwrap_or_default().parse()?);
        let mut seen = Vec::new();
        for field in fields {
            let (key, value) =
                field.split_once('=').ok_or(format!("{field:?} is not KEY=VALUE"))?;
            let key = key.trim().to_ascii_lowercase();
            spec.set(&key, value.trim())?;
            let is_timing = matches!(&*key, "at" | "every" | "chance");
            let key = if is_timing { "of at, every and chance".into() } else { key };
            if seen.contains(&key) {
                return Err(format!("a fault takes only one {key}"));
            }
            seen.push(key);
        }
        spec.check().map(|()| Self(spec))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.action.name())?;
        self.0.fields().try_for_each(|(key, value)| write!(f, ",{key}={value}"))
    }
}

/// An object with its action, its keys, and its `text`.
impl Serialize for Fault {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut map = to.serialize_map(None)?;
        map.serialize_entry("action", self.0.action.name())?;
        for (key, value) in self.0.fields() {
            match value.parse::<u64>().ok().filter(|_| matches!(key, "channel" | "at" | "every")) {
                Some(number) => map.serialize_entry(key, &number)?,
                None => map.serialize_entry(key, &value)?,
            }
        }
        map.serialize_entry("text", &self.to_string())?;
        map.end()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[serde(default)]
#[expect(missing_docs, reason = "clap would print it as the description of a command")]
pub struct FaultRules {
    /// Disturb the events that the guest receives: drop, delay, duplicate, invent, withhold, stall, restart and more; may be repeated
    #[cfg_attr(
        feature = "clap",
        arg(
            long,
            value_name = "ACTION[,event=data|tx_done][,channel=N][,at=N|every=N|chance=P][,time=TIME]"
        )
    )]
    #[serde(deserialize_with = "de::list")]
    pub fault: Vec<Fault>,
    /// Delay, merge and reorder events and stall vCPUs at random, as a correct driver must bear
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub chaos: bool,
    /// The number from which the choices of --chaos and chance= follow [default: a random one]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = values::seed))]
    #[serde(deserialize_with = "de::seed")]
    pub seed: Option<u64>,
}

impl FaultRules {
    /// Whether anything can strike.
    pub fn is_active(&self) -> bool {
        self.chaos || !self.fault.is_empty()
    }

    /// Whether the seed matters.
    pub fn is_random(&self) -> bool {
        self.chaos || self.fault.iter().any(|it| matches!(it.0.timing, FaultTiming::Chance(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_reads_the_same_however_it_is_typed_and_from_its_own_text() {
        let clean = "delay,event=tx_done,channel=3,chance=0.25,time=1ms500us,link=0,guest=Mcu";
        let typed =
            " Delay , guest=Mcu,TIME = 1500us, Event=TX-DONE,chance=25%,link=0,channel=0x3\r";
        assert_eq!(typed.parse::<Fault>().unwrap().to_string(), clean);
        assert_eq!(clean.parse::<Fault>(), typed.parse());
    }

    #[test]
    fn a_fault_that_could_not_do_what_it_says_is_refused() {
        for (text, cause) in [
            ("lose", "drop or delay"),
            ("drop,at=0", "from 1"),
            ("drop,at=1,every=2", "only one of"),
            ("drop,channel=1,channel=2", "only one channel"),
            ("drop,3", "KEY=VALUE"),
            ("drop,chanel=3", "is not event"),
            ("drop,chance=5", "5%"),
            ("drop,chance=nan", "5%"),
            ("drop,time=1s", "no time"),
            ("delay,time=2h", "an hour"),
            ("delay,event=sent_data", "cannot act"),
            ("stall,event=arrival,channel=0", "no channel"),
            ("corrupt_index,channel=0", "channel 7"),
            ("restart,remote=fw", "its Linux"),
            ("drop,guest=a b", "not a name"),
        ] {
            let why = text.parse::<Fault>().unwrap_err();
            assert!(why.contains(cause), "{text}: {why}");
        }
    }
}
