//! The values that options take.

use std::path::PathBuf;
use std::time::Duration;

use tandem::{Ivshmem, Link, Mode, Share, Side};

/// A bare number is MiB, as in QEMU.
pub fn memory_size(text: &str) -> Result<u64, String> {
    size(text, 1 << 20)
}

/// A bare number is bytes.
pub fn byte_size(text: &str) -> Result<u64, String> {
    size(text, 1)
}

fn size(text: &str, bare_unit: u64) -> Result<u64, String> {
    let not_a_size = || format!("{text:?} is not a size such as 64K, 512M or 1.5G");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let unit: u64 = match unit {
        "" => bare_unit,
        "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return Err(not_a_size()),
    };
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| not_a_size())?;
    let scale = fraction.bytes().try_fold(1u128, |scale, _| scale.checked_mul(10));
    let (scaled, scale) = (u128::from(digits) * u128::from(unit), scale.ok_or_else(not_a_size)?);
    if !scaled.is_multiple_of(scale) {
        return Err(format!("{text:?} is not a whole number of bytes"));
    }
    u64::try_from(scaled / scale).map_err(|_| format!("{text:?} is too large"))
}

/// A bare number is seconds.
pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.ok_or_else(|| format!("{text:?} is not a time such as 30, 500ms or 2m"))
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let time = Some(duration_or_zero(text)?).filter(|time| !time.is_zero());
    time.ok_or_else(|| "a time must be more than zero".into())
}

/// In the order given.
#[derive(Clone, Debug, PartialEq)]
pub struct Cpus(pub Vec<usize>);

/// A list as `taskset -c` takes it, without strides.
pub fn cpus(text: &str) -> Result<Cpus, String> {
    let range = |field: &str| {
        let (first, last) = field.split_once('-').unwrap_or((field, field));
        let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
        Some(first?..=last?).filter(|range| !range.is_empty())
    };
    let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
    let ranges = ranges.ok_or_else(|| format!("{text:?} is not a list of CPUs such as 2,4-5"))?;
    Ok(Cpus(ranges.into_iter().flatten().map(usize::from).collect()))
}

/// `DIR[:MOUNT][:ro]`, read from the right, so that DIR may hold colons.
pub fn share(text: &str) -> Result<Share, String> {
    let read_only = text.strip_suffix(":ro");
    let paths = read_only.or(text.strip_suffix(":rw")).unwrap_or(text);
    let share = match paths.rfind(":/") {
        Some(colon) => Share::new(&paths[..colon]).at(&paths[colon + 1..]),
        None if paths.contains(':') && !std::path::Path::new(paths).exists() => {
            return Err(format!(
                "{text:?} is not DIR[:MOUNT][:ro], where MOUNT is an absolute path"
            ));
        }
        None => Share::new(paths),
    };
    Ok(if read_only.is_some() { share.read_only() } else { share })
}

/// Splits at commas; as in QEMU, two commas stand for one in a path.
fn fields(text: &str) -> impl Iterator<Item = String> {
    let marked = text.replace(",,", "\0");
    marked.split(',').map(|field| field.replace('\0', ",")).collect::<Vec<_>>().into_iter()
}

fn socket(fields: &mut impl Iterator<Item = String>) -> Result<PathBuf, &'static str> {
    fields
        .next()
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .ok_or("the socket's path is empty")
}

/// `SOCKET[,vectors=N][,mode=M]`
#[derive(Clone)]
pub struct IvshmemSpec(Ivshmem, Option<Mode>);

impl IvshmemSpec {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut fields = fields(text);
        let device = Self(Ivshmem::socket(socket(&mut fields)?), None);
        fields.try_fold(device, |Self(device, mode), field| {
            let unknown =
                || format!("{field:?} is not vectors=N or mode=M; write a comma in a path twice");
            match field.split_once('=') {
                Some(("mode", mode)) => Ok(Self(device, Some(mode.parse()?))),
                Some(("vectors", count)) => {
                    Ok(Self(device.vectors(count.parse().map_err(|_| unknown())?), mode))
                }
                _ => Err(unknown()),
            }
        })
    }

    /// With `mode` if it names none.
    pub fn device(&self, mode: Mode) -> Ivshmem {
        self.0.clone().mode(self.1.unwrap_or(mode))
    }
}

/// `SOCKET[,mode=M][,shm=SIZE][,side=0|1]`
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinkSpec {
    pub socket: PathBuf,
    mode: Option<Mode>,
    shm: Option<u64>,
    side: Option<Side>,
}

impl LinkSpec {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut fields = fields(text);
        let mut spec = Self { socket: socket(&mut fields)?, ..Self::default() };
        for field in fields {
            match field.split_once('=') {
                Some(("mode", mode)) => spec.mode = Some(mode.parse()?),
                Some(("shm", size)) => spec.shm = Some(byte_size(size)?),
                Some(("side", "0")) => spec.side = Some(Side::Zero),
                Some(("side", "1")) => spec.side = Some(Side::One),
                _ => {
                    return Err(format!(
                        "{field:?} is not mode=M, shm=SIZE, side=0 or side=1; write a comma in a path twice"
                    ));
                }
            }
        }
        Ok(spec)
    }

    /// With `mode` and `shm` for what it leaves open.
    pub fn link(&self, mode: Mode, shm: Option<u64>) -> Link {
        let link = Link::socket(&self.socket).mode(self.mode.unwrap_or(mode));
        let link = self.shm.or(shm).into_iter().fold(link, Link::shm_bytes);
        self.side.into_iter().fold(link, Link::side)
    }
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
        for text in ["", "M", "-1", "1X", "1.1.1G", "1,5G", "0.3K", "99999999999T", "0x10"] {
            assert!(memory_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    #[test]
    fn times_are_seconds_unless_they_name_a_unit() {
        for text in ["90", "90s", "1.5m", "1m30s", "90000ms"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["0", "-1", "soon", "inf", "nan", ""] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpus_keep_their_order() {
        assert_eq!(cpus("7, 2-4,0"), Ok(Cpus(vec![7, 2, 3, 4, 0])));
        for text in ["", "1,", "3-1", "-1", "0-99999999999", "all"] {
            assert!(cpus(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_link_has_a_path_and_options() {
        let expected = LinkSpec {
            socket: "a,b.sock".into(),
            mode: Some(Mode::Receive),
            shm: Some(64 << 10),
            side: Some(Side::One),
        };
        assert_eq!(LinkSpec::parse("a,,b.sock,side=1,mode=recieve,shm=64K"), Ok(expected));
        assert!(LinkSpec::parse("s,side=2").unwrap_err().contains("side=2"));
        assert!(LinkSpec::parse(",mode=both").is_err());
    }
}
