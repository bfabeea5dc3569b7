//! The values that options and keys take, from their text.

pub(crate) mod de;

use std::str::FromStr;
use std::time::Duration;

use regex_lite::Regex;

/// A bare number is MiB, as in QEMU.
pub fn memory_size(text: &str) -> Result<u64, String> {
    size(text, 1 << 20)
}

/// A bare number is bytes.
pub fn byte_size(text: &str) -> Result<u64, String> {
    size(text, 1)
}

/// parse-size rounds a fraction of a byte away and reads "1 5G" as 15G. Both are refused here, so
/// it is given the digits without their decimal point, and the division is ours.
fn size(text: &str, bare_unit: u64) -> Result<u64, String> {
    let not_a_size = || format!("{text:?} is not a size such as 64K, 512M or 1.5G");
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let fraction = fraction.trim_end_matches('0');
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| not_a_size())?;
    if !unit.trim_end().chars().all(char::is_alphabetic) {
        return Err(not_a_size());
    }
    let units = parse_size::Config::new().with_binary().with_default_factor(bare_unit);
    let scaled = units.parse_size(format!("{digits}{}", unit.trim_end()));
    let scaled = scaled.map_err(|error| match error {
        parse_size::Error::PosOverflow => format!("{text:?} is too large"),
        _ => not_a_size(),
    })?;
    match fraction.bytes().try_fold(1u64, |scale, _| scale.checked_mul(10)) {
        Some(scale) if scaled.is_multiple_of(scale) => Ok(scaled / scale),
        _ => Err(format!("{text:?} is not a whole number of bytes")),
    }
}

/// A bare number is seconds.
pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    // To humantime, "2M" is two months. Nobody means that here.
    let lower = text.trim().to_lowercase();
    let seconds = lower.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(&lower).ok());
    time.ok_or_else(|| format!("{text:?} is not a time such as 30, 500ms or 2m"))
}

/// As [`duration_or_zero`], for a time that must not be zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    match duration_or_zero(text)? {
        Duration::ZERO => Err("a time must be more than zero".into()),
        time => Ok(time),
    }
}

/// On or off, in the usual spellings.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "true" | "t" | "yes" | "y" | "1" => Ok(true),
        "off" | "false" | "f" | "no" | "n" | "0" => Ok(false),
        _ => Err("say on or off".into()),
    }
}

/// A whole number, in decimal or after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let lower = text.trim().to_ascii_lowercase();
    let number = match lower.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => lower.parse(),
    };
    number.ok()?.try_into().ok()
}

/// A seed for faults.
pub fn seed(text: &str) -> Result<u64, String> {
    number(text).ok_or_else(|| format!("{text:?} is not a seed, which is a whole number from 0"))
}

/// The status of a process.
pub fn exit_status(text: &str) -> Result<u8, String> {
    number(text).ok_or_else(|| format!("{text:?} is not an exit status from 0 to 255"))
}

/// Compiles the regular expression of an `expect` or a `fail_on`.
pub fn regex(text: &str) -> Result<Regex, String> {
    // An unset shell variable would otherwise pass any guest at its first line.
    if text.is_empty() {
        return Err("an empty regular expression would match every line".into());
    }
    Regex::new(text).map_err(|error| format!("{text:?} is not a regular expression: {error}"))
}

/// The text of a regular expression that compiles.
pub fn pattern(text: &str) -> Result<String, String> {
    regex(text).map(|_| text.into())
}

/// The value whose name is `text`, in any letter case.
pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| *name));
        format!("{text:?} is not {}", names.join(" or "))
    })
}

/// Host CPUs, in the order given.
#[derive(Clone, Debug, PartialEq)]
pub struct CpuList(pub Vec<usize>);

impl FromStr for CpuList {
    type Err = String;

    /// Takes what `taskset -c` takes, but no strides.
    fn from_str(text: &str) -> Result<Self, String> {
        const MOST: usize = 1 << 16;
        let range = |field: &str| {
            let (first, last) = field.split_once('-').unwrap_or((field, field));
            let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
            Some(first?..=last?).filter(|range| !range.is_empty())
        };
        match text.split(',').map(range).collect::<Option<Vec<_>>>() {
            Some(ranges) if ranges.iter().map(|range| range.len()).sum::<usize>() <= MOST => {
                Ok(Self(ranges.into_iter().flatten().map(usize::from).collect()))
            }
            _ => Err(format!("{text:?} is not a list of CPUs such as 2,4-5")),
        }
    }
}

/// The characters, with each control character spelt out, so that they are safe on a terminal.
pub fn spelt_out(text: impl Iterator<Item = char>) -> String {
    text.map(|it| if it.is_control() { it.escape_default().collect() } else { it.to_string() })
        .collect()
}

/// The start of untrusted `text`, [`spelt_out`], to be quoted in a message.
pub fn printable(text: &str) -> String {
    spelt_out(text.chars().take(300))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["512", "512M", "512m", "512MiB", "512MB", "512 MiB", "0.5G", "524288k"] {
            assert_eq!(memory_size(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(byte_size("4096"), Ok(4096));
        for text in
            ["", "M", "-1", "1X", "1.1.1G", "1,5G", "0.3K", "99999999999T", "0x10", "1 5G", "1e3"]
        {
            assert!(memory_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    #[test]
    fn times_are_seconds_unless_they_name_a_unit() {
        for text in ["90", "90s", "1.5m", "1m30s", "90000ms", "90S", "1M30S", " 90 "] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["0", "-1", "soon", "inf", "nan", ""] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpus_keep_their_order() {
        assert_eq!(CpuList::from_str("7, 2-4,0"), Ok(CpuList(vec![7, 2, 3, 4, 0])));
        for text in ["", "1,", "3-1", "-1", "0-99999999999", "all"] {
            assert!(CpuList::from_str(text).is_err(), "{text}");
        }
    }
}
