//! Reads TAP and KTAP (Documentation/dev-tools/ktap.rst in Linux), among other lines.
//!
//! KUnit nests a suite by indenting it, and kselftest's runner by putting `# ` before its lines.
//! Either way the suite's own result comes after its cases, at the outer level.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tandem_spec::{TestResult, TestStatus};

use crate::text::{leading_number, log_line};

const MAX_DEPTH: usize = 8;
const MAX_DIAGNOSTICS: usize = 30;
/// What is kept of the results, counted in bytes of their text. About 200,000 usual cases fit.
pub(crate) const RESULTS_BUDGET: usize = 32 << 20;
const LONGEST_NAME: usize = 200;
/// The name of the case that stands for a plan which was not kept.
pub(crate) const PLAN: &str = "(plan)";

/// One document, or one suite within another.
#[derive(Clone, Serialize, Deserialize)]
struct Level {
    /// The length of the prefix of its lines.
    indent: usize,
    /// From a `# Subtest:` line.
    name: Option<String>,
    has_version: bool,
    planned: Option<u64>,
    seen: u64,
    /// Where its results begin.
    first: usize,
}

/// Reads the lines of one stream, which may hold many documents.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TapParser {
    /// The outermost first.
    levels: Vec<Level>,
    results: Vec<TestResult>,
    spent: usize,
    /// The lines since the last result.
    diagnostics: VecDeque<String>,
    has_seen_tap: bool,
    /// Whether a result behind `# ` has been taken for a comment since the last true one. The plan
    /// that follows such results is a comment too.
    has_commented_result: bool,
}

enum Line<'a> {
    Version,
    Plan { count: u64, skip_reason: Option<&'a str> },
    Result { is_ok: bool, number: Option<u64>, rest: &'a str },
    BailOut,
}

impl<'a> Line<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let version = text.strip_prefix('K').unwrap_or(text).strip_prefix("TAP version ");
        if version.and_then(leading_number).is_some() {
            return Some(Self::Version);
        } else if text.starts_with("Bail out!") {
            return Some(Self::BailOut);
        } else if let Some((count, rest)) = text.strip_prefix("1..").and_then(leading_number) {
            let skip_reason = rest.trim_start().strip_prefix('#');
            return (rest.is_empty() || skip_reason.is_some())
                .then_some(Self::Plan { count, skip_reason });
        }
        let negated = text.strip_prefix("not ");
        let rest = negated.unwrap_or(text).strip_prefix("ok")?;
        let rest = if rest.is_empty() { rest } else { rest.strip_prefix(' ')?.trim_start() };
        let numbered = leading_number(rest).filter(|(_, it)| it.is_empty() || it.starts_with(' '));
        let (number, rest) = numbered.map_or((None, rest), |(number, rest)| (Some(number), rest));
        Some(Self::Result { is_ok: negated.is_none(), number, rest })
    }
}

impl TapParser {
    /// Returns the case that this line fails, if it fails one.
    pub(crate) fn feed(&mut self, line: &str) -> Option<TestResult> {
        let text = line.trim_end().trim_start_matches([' ', '\t', '#']);
        let prefix = &line[..line.trim_end().len() - text.len()];
        let indent = prefix.len();
        let is_open = self.levels.iter().any(|level| level.indent == indent);
        let is_comment = !is_open && prefix.contains('#');
        match Line::parse(text) {
            // Outside a document, these are more likely some other message or a comment.
            Some(Line::Result { number: None, .. } | Line::BailOut) if self.levels.is_empty() => {}
            Some(Line::Result { .. }) if is_comment => {
                self.has_commented_result = true;
                self.note(line);
            }
            Some(Line::Plan { .. }) if is_comment && self.has_commented_result => self.note(line),
            Some(Line::Version) => {
                self.close_from(indent);
                self.level(indent).has_version = true;
            }
            Some(Line::Plan { count, skip_reason }) => self.see_plan(indent, count, skip_reason),
            Some(Line::Result { is_ok, number, rest }) => {
                self.has_commented_result = false;
                self.note(line);
                return self.see_result(indent, is_ok, number, rest);
            }
            Some(Line::BailOut) => {
                self.note(line);
                return self.add_failure("(bail out)");
            }
            None => match (text.strip_prefix("Subtest: "), prefix.strip_suffix("# ")) {
                (Some(name), Some(outer)) => self.see_name(outer.len(), name),
                _ if self.levels.is_empty() => {}
                _ => self.note(line),
            },
        }
        None
    }

    /// Ends the open documents, and hands over all the results so far.
    pub(crate) fn finish(&mut self) -> Vec<TestResult> {
        self.close_from(0);
        if self.spent > RESULTS_BUDGET {
            let why = "there are too many results to keep them all".into();
            self.results.push(TestResult::new(PLAN.into(), TestStatus::Failed, why));
        }
        std::mem::take(self).results
    }

    pub(crate) fn has_seen_tap(&self) -> bool {
        self.has_seen_tap
    }

    fn note(&mut self, line: &str) {
        if self.diagnostics.len() == MAX_DIAGNOSTICS {
            self.diagnostics.pop_front();
        }
        self.diagnostics.push_back(log_line(line));
    }

    /// The innermost level, after opening one at `indent` if need be. None may be deeper.
    fn level(&mut self, indent: usize) -> &mut Level {
        self.has_seen_tap = true;
        let is_open = self.levels.last().is_some_and(|level| level.indent == indent);
        if !is_open && self.levels.len() < MAX_DEPTH {
            let (name, planned, first) = (None, None, self.results.len());
            self.levels.push(Level { indent, name, has_version: false, planned, seen: 0, first });
        }
        self.levels.last_mut().expect("there was one, or one was pushed")
    }

    fn see_name(&mut self, indent: usize, name: &str) {
        if let Some(level) = self.levels.last_mut().filter(|level| level.indent == indent) {
            level.name.get_or_insert_with(|| short(name));
        }
    }

    fn see_plan(&mut self, indent: usize, count: u64, skip_reason: Option<&str>) {
        let is_second = self.levels.iter().any(|it| it.indent == indent && it.planned.is_some());
        self.close_from(if is_second { indent } else { indent + 1 });
        self.level(indent).planned = Some(count);
        // A nested suite that skips all its cases has a result of its own.
        if let (0, Some(reason), 1) = (count, skip_reason, self.levels.len()) {
            self.add(TestResult::new(PLAN.into(), TestStatus::Skipped, short(reason)));
        }
    }

    fn see_result(
        &mut self,
        indent: usize,
        is_ok: bool,
        number: Option<u64>,
        rest: &str,
    ) -> Option<TestResult> {
        let (description, directive) = split_directive(rest);
        let first_child = self.levels.iter().find(|it| it.indent > indent).map(|it| it.first);
        let nested = self.levels.iter_mut().find(|it| it.indent > indent);
        if let Some(suite) = nested.filter(|_| !description.is_empty()) {
            suite.name = Some(short(description));
        }
        // Closing a suite may use the diagnostics up, but they belong to this result too.
        let diagnostics = self.diagnostics.clone();
        self.close_from(indent + 1);
        self.diagnostics = diagnostics;

        let level = self.level(indent);
        level.seen += 1;
        let name = match description {
            "" => number.unwrap_or(level.seen).to_string(),
            _ => short(description),
        };
        let word = directive.split([' ', ':']).next().unwrap_or_default().to_uppercase();
        let status = match word.as_str() {
            "TIMEOUT" | "ERROR" => TestStatus::Failed,
            "XFAIL" => TestStatus::Skipped,
            "TODO" if !is_ok => TestStatus::Skipped,
            word if word.starts_with("SKIP") => TestStatus::Skipped,
            _ if is_ok => TestStatus::Passed,
            _ => TestStatus::Failed,
        };
        // A suite is no case of its own, unless it fails for a reason that none of its cases gives.
        let children = &self.results[first_child.unwrap_or(self.results.len())..];
        let is_explained = children.iter().any(|child| child.status == TestStatus::Failed);
        if status == TestStatus::Failed && !is_explained {
            return self.add_failure(&name);
        } else if children.is_empty() {
            let details =
                if status == TestStatus::Skipped { short(directive) } else { String::new() };
            self.add(TestResult::new(name, status, details));
        }
        self.diagnostics.clear();
        None
    }

    /// Closes each level at `indent` or deeper, and fails those that did not keep their plan.
    fn close_from(&mut self, indent: usize) {
        while let Some(level) = self.levels.last().filter(|level| level.indent >= indent) {
            let broken = match (level.planned, level.seen) {
                (Some(planned), seen) if planned != seen => {
                    Some(format!("the plan has {planned} cases, and {seen} came"))
                }
                // KUnit gives no plan for the parameters of a case.
                (None, _) if level.has_version && self.levels.len() == 1 => {
                    Some("the output ended without a plan".into())
                }
                _ => None,
            };
            if let Some(why) = broken {
                self.note(&why);
                self.add_failure(PLAN);
            }
            let Some(Level { name: Some(name), first, .. }) = self.levels.pop() else { continue };
            for result in &mut self.results[first..] {
                if self.spent <= RESULTS_BUDGET {
                    self.spent += name.len();
                    result.suite = dotted([name.as_str(), &result.suite]);
                }
            }
        }
    }

    /// Returns the case with the names that its suites are known by so far.
    fn add_failure(&mut self, name: &str) -> Option<TestResult> {
        let details = Vec::from(std::mem::take(&mut self.diagnostics)).join("\n");
        let mut failure = TestResult::new(name.into(), TestStatus::Failed, details);
        self.add(failure.clone());
        failure.suite = dotted(self.levels.iter().filter_map(|level| level.name.as_deref()));
        Some(failure)
    }

    fn add(&mut self, result: TestResult) {
        self.spent += cost(&result);
        if self.spent <= RESULTS_BUDGET {
            self.results.push(result);
        }
    }
}

/// Splits `- DESCRIPTION # DIRECTIVE`.
fn split_directive(rest: &str) -> (&str, &str) {
    let rest = rest.trim_start();
    let rest = if rest == "-" { "" } else { rest.strip_prefix("- ").unwrap_or(rest) };
    let split = rest.strip_prefix('#').map(|it| ("", it)).or(rest.split_once(" #"));
    split.map_or((rest, ""), |(description, directive)| (description.trim(), directive.trim()))
}

fn short(text: &str) -> String {
    log_line(text.trim()).chars().take(LONGEST_NAME).collect()
}

pub(crate) fn dotted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names.into_iter().filter(|name| !name.is_empty())).join(".")
}

pub(crate) fn cost(result: &TestResult) -> usize {
    size_of::<TestResult>() + result.suite.len() + result.name.len() + result.details.len()
}
