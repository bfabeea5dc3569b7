//! A host folder that a guest mounts.

use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A host folder for the guest to mount: `DIR[:MOUNT][:ro]`.
#[derive(Clone, Debug, PartialEq)]
pub struct ShareSpec {
    /// On the host.
    pub folder: PathBuf,
    /// In the guest; by default the folder's own path.
    pub mount_point: Option<PathBuf>,
    /// Enforced by the host.
    pub read_only: bool,
}

impl FromStr for ShareSpec {
    type Err = String;

    /// Reads from the right, so that DIR may hold colons.
    fn from_str(text: &str) -> Result<Self, String> {
        let refuse =
            || format!("{text:?} is not DIR[:MOUNT][:ro], where MOUNT is an absolute path");
        let last = text.rsplit_once(':').map(|(rest, last)| (rest, last.trim().to_lowercase()));
        let (paths, read_only) = match last.as_ref().map(|(rest, last)| (*rest, last.as_str())) {
            Some((paths, mode)) if is_read_only(mode) => (paths, true),
            Some((paths, "rw")) => (paths, false),
            _ => (text, false),
        };
        let (folder, mount_point) = match paths.rfind(":/") {
            Some(colon) => (&paths[..colon], Some(&paths[colon + 1..])),
            None if paths.contains(':') && !Path::new(paths).exists() => return Err(refuse()),
            None => (paths, None),
        };
        // A mode that is misspelt, such as ",ro" or ":R0", must not become part of the mount point of
        // a writable share.
        let name = mount_point.and_then(|it| it.rsplit('/').next()).unwrap_or_default();
        let is_mode = |part: &str| !part.trim().starts_with(|it: char| it.is_ascii_digit());
        let has_stray_mode = name.split(':').skip(1).any(is_mode)
            || name.split([',', ';', ' ']).skip(1).any(|part| is_read_only(part.trim()));
        if folder.is_empty() || has_stray_mode && !read_only {
            return Err(refuse());
        }
        Ok(Self { folder: folder.into(), mount_point: mount_point.map(PathBuf::from), read_only })
    }
}

fn is_read_only(mode: &str) -> bool {
    ["ro", "readonly", "read-only"].iter().any(|known| mode.eq_ignore_ascii_case(known))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_read_only_gives_a_writable_share() {
        let expected =
            ShareSpec { folder: "d".into(), mount_point: Some("/m".into()), read_only: true };
        for text in ["d:/m:ro", "d:/m:RO", "d:/m: ro ", "d:/m:readonly", "d:/m:Read-Only"] {
            assert_eq!(text.parse(), Ok(expected.clone()), "{text}");
        }
        for text in [
            "d:/m:r",
            "d:/m:ro,noexec",
            "d:/m:",
            "d:r",
            "d:/m,ro",
            "d:/m RO",
            "d:/m:R0",
            "d:/m:ro:rw",
            "",
            ":/m",
        ] {
            assert!(ShareSpec::from_str(text).unwrap_err().contains(text), "{text}");
        }
        let with_colon = ShareSpec::from_str("d:/m:1").unwrap();
        assert_eq!((with_colon.mount_point, with_colon.read_only), (Some("/m:1".into()), false));
    }
}
