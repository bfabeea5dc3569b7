//! Reads fragments of a kernel's configuration, as people write them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex_lite::Regex;
use tandem_spec::values::printable;

/// The last word on each option: its value as `.config` spells it, or `None` for off.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings(pub BTreeMap<String, Option<String>>);

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is fixed")
}

static ON: LazyLock<Regex> =
    LazyLock::new(|| pattern(r##"^(CONFIG_\w+)=("(?:[^"\\]|\\.)*"|[^"#]*?)\s*(#.*)?$"##));
// The next two are for a line with single spaces.
static OFF: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:#[# ]*(CONFIG_\w+) (?i:is not set)[ .]*|(CONFIG_\w+)=[nN] ?)(?:#.*)?$")
});
static MAYBE_OFF: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?i:^#[# ]*config_\w+[ :=]+(is[ _-]?)?(is)?(n[^ ]*t[ _-]?set|unset|disabled|off)([^a-z]|$))",
        r"|(?i:^[# ]*config_\w+ ?= ?(n|no|off|false)(\W|$))",
        r"|^#[# ]*[A-Z0-9_]+ (?i:is not set)$",
    ))
});

impl Settings {
    /// Lays `text` over these settings. The error begins with the number of a line that is neither
    /// a setting nor a comment, or that may or may not mean to turn an option off.
    pub fn add(&mut self, text: &str) -> Result<(), String> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).map(str::trim).enumerate() {
            let refuse = |why| Err(format!("{}: {why}: {}", index + 1, printable(line)));
            let spaced = Vec::from_iter(line.split_whitespace()).join(" ");
            if let Some(name) = OFF.captures(&spaced).and_then(|it| it.get(1).or(it.get(2))) {
                self.0.insert(name.as_str().into(), None);
            } else if MAYBE_OFF.is_match(&spaced) {
                return refuse("to turn an option off, write CONFIG_NAME=n");
            } else if let Some(setting) = ON.captures(line) {
                self.0.insert(setting[1].into(), Some(setting[2].into()));
            } else if !line.is_empty() && !line.starts_with('#') {
                return refuse("not CONFIG_NAME=VALUE");
            }
        }
        Ok(())
    }

    /// The lines for a `.config` file.
    pub fn text(&self) -> String {
        self.0.iter().map(|(name, value)| line(name, value.as_deref()) + "\n").collect()
    }

    /// Those of these settings that `result` does not have.
    pub(crate) fn missing_from(&self, result: &Self) -> Vec<String> {
        let differs = |(name, value): &(&String, &Option<String>)| {
            result.0.get(*name).and_then(Option::as_ref) != value.as_ref()
        };
        self.0.iter().filter(differs).map(|(name, value)| line(name, value.as_deref())).collect()
    }
}

fn line(name: &str, value: Option<&str>) -> String {
    value.map_or_else(|| format!("# {name} is not set"), |value| format!("{name}={value}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        let mut settings = Settings::default();
        settings.add(text).map(|()| settings.text())
    }

    #[test]
    fn each_way_to_turn_an_option_off_is_honoured_or_refused() {
        let after_on = |line: &str| read(&format!("CONFIG_Ab=y\n{line}\n"));
        for line in [
            "# CONFIG_Ab is not set",
            "#CONFIG_Ab  IS\tNot\u{a0}Set.",
            "## CONFIG_Ab is not set # too slow",
            "CONFIG_Ab=n # too slow",
            "CONFIG_Ab=N",
        ] {
            assert_eq!(after_on(line).unwrap(), "# CONFIG_Ab is not set\n", "{line}");
        }
        for line in [
            "#CONFIG_Ab=n",
            "# CONFIG_Ab = N",
            "# config_ab is not set",
            "# CONFIG_Ab is not set by default",
            "# CONFIG_Ab not set",
            "# CONFIG_Ab isn't set",
            "# CONFIG_Ab is unset",
            "# AB is not set",
            "CONFIG_Ab is not set",
            "CONFIG_Ab=no",
            "CONFIG_Ab= n",
            "CONFIG_Ab=n please",
        ] {
            let why = after_on(line).unwrap_err();
            assert!(why.starts_with("2: ") && why.ends_with(line), "{why}");
        }
        for line in ["# CONFIG_Ab=m", "# CONFIG_Ab is needed", "# This is not set"] {
            assert_eq!(after_on(line).unwrap(), "CONFIG_Ab=y\n", "{line}");
        }
    }

    #[test]
    fn line_ends_spaces_and_comments_change_nothing() {
        let typed = "\u{feff}CONFIG_A=\"x  #y\" # why\r\n\r\n  CONFIG_B=m \r# fine\nCONFIG_C=0x10#";
        assert_eq!(read(typed).unwrap(), "CONFIG_A=\"x  #y\"\nCONFIG_B=m\nCONFIG_C=0x10\n");
        assert_eq!(
            read("# a\rCONFIG_A = y").unwrap_err(),
            "2: not CONFIG_NAME=VALUE: CONFIG_A = y"
        );
    }
}
