//! Guests that load tests/guest/faulty, and what Tandem makes of them.

use super::process::{Finished, Process};
use super::{Scratch, prepared};

/// A run, and its JUnit report.
pub struct Reported {
    pub finished: Finished,
    /// Each case as `CLASS/NAME`, with `:failure`, `:error` or `:skipped` if it has such a mark.
    pub cases: Vec<String>,
    pub junit: String,
}

impl Reported {
    /// Runs one guest that starts in a share with faulty.ko.
    pub fn of(command: &str, options: &[&str]) -> Self {
        let share = format!("{}:/m:ro", prepared("FAULTY"));
        // Many tests boot this same guest, and do all that they are about in its command.
        let cache = std::env::temp_dir().join("tandem-test-boots").display().to_string();
        let cached = ["--boot-cache", &cache, "--boot-cache-limit", "256M"];
        let is_usual = matches!(options, [] | ["--strict"] | ["--cmdline", "loglevel=0"]);
        let cached = if is_usual { &cached[..] } else { &[] };
        Self::of_kernel(
            &prepared("GUEST"),
            command,
            &[&["--share", &share], cached, options].concat(),
        )
    }

    pub fn of_kernel(kernel: &str, command: &str, options: &[&str]) -> Self {
        let scratch = Scratch::new();
        let ours = ["--cmdline", "quiet", "--exec", command, "--junit", &scratch.path("report")];
        let finished = Process::guest(kernel, &[&ours, options].concat()).finish();
        Self::read(finished, &scratch.path("report"))
    }

    pub fn read(finished: Finished, report: &str) -> Self {
        let junit = std::fs::read_to_string(report).unwrap();
        let document = roxmltree::Document::parse(&junit).unwrap();
        let describe = |case: roxmltree::Node| {
            let mut tags = case.children().map(|child| child.tag_name().name());
            let mark = tags.find(|tag| ["failure", "error", "skipped"].contains(tag));
            let [class, name] = ["classname", "name"].map(|it| case.attribute(it).unwrap());
            format!("{class}/{name}{}", mark.map(|it| format!(":{it}")).unwrap_or_default())
        };
        let cases = document.descendants().filter(|node| node.has_tag_name("testcase"));
        Self { finished, cases: cases.map(describe).collect(), junit: junit.clone() }
    }

    /// The kinds of the findings in the result file.
    pub fn kinds(&self) -> Vec<&str> {
        let findings = self.finished.result["findings"].as_array().unwrap();
        findings.iter().map(|finding| finding["kind"].as_str().unwrap()).collect()
    }

    /// Checks the status and the kinds, and that each piece of `evidence` is shown once and is in both reports.
    #[track_caller]
    pub fn assert(&self, status: i32, kinds: &[&str], evidence: &[&str]) -> &Self {
        let Finished { stderr, result, .. } = self.finished.assert_status(status);
        assert_eq!(self.kinds(), kinds, "{stderr}");
        for piece in evidence {
            assert_eq!(stderr.matches(piece).count(), 1, "{piece:?} in {stderr}");
            assert!(result["findings"].to_string().contains(piece) && self.junit.contains(piece));
        }
        assert_eq!(self.cases[0].ends_with(":failure"), status != 0, "{:?}", self.cases);
        self
    }
}
