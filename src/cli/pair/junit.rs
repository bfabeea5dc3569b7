//! The report that CI systems read.

use std::time::Duration;

use crate::status::{self, Verdict};

/// One guest's part in a run.
#[derive(Default)]
pub struct Case {
    pub name: &'static str,
    /// `None` if it was stopped because the other failed.
    pub verdict: Option<Verdict>,
    pub stdout: String,
    pub stderr: String,
    pub console: String,
}

impl Case {
    /// The element that says what went wrong.
    fn mark(&self) -> Option<&'static str> {
        match &self.verdict {
            None => Some("skipped"),
            Some(verdict) if verdict.status == status::SUCCESS => None,
            Some(verdict) if verdict.name == "failed" => Some("error"),
            Some(_) => Some("failure"),
        }
    }
}

pub fn report(cases: &[Case], elapsed: Duration) -> String {
    let count = |mark| cases.iter().filter(|case| case.mark() == Some(mark)).count();
    let (tests, time) = (cases.len(), format!("{:.3}", elapsed.as_secs_f64()));
    let [failures, errors, skipped] = ["failure", "error", "skipped"].map(count);
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"tandem pair\" \
         tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\" time=\"{time}\">\n"
    );
    for case in cases {
        xml += &format!(
            "    <testcase classname=\"tandem.pair\" name=\"{}\" time=\"{time}\">\n",
            case.name
        );
        xml += &match (case.mark(), &case.verdict) {
            (None, _) => String::new(),
            (Some(mark), None) => {
                format!("      <{mark} message=\"the other guest failed first\"/>\n")
            }
            (Some(mark), Some(Verdict { name, message, .. })) => {
                let [message, console] = [message, &case.console].map(|text| escape(text));
                format!("      <{mark} type=\"{name}\" message=\"{message}\">{console}</{mark}>\n")
            }
        };
        for (element, text) in [("system-out", &case.stdout), ("system-err", &case.stderr)] {
            xml += &format!("      <{element}>{}</{element}>\n", escape(text));
        }
        xml += "    </testcase>\n";
    }
    xml + "  </testsuite>\n</testsuites>\n"
}

/// XML cannot hold most control characters even as references, so they are spelt out.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' | '<' | '>' | '"' | '\'' => escaped += &format!("&#{};", u32::from(character)),
            '\r' => {}
            '\n' | '\t' => escaped.push(character),
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{fffe}' | '\u{ffff}' => {
                escaped.extend(character.escape_unicode())
            }
            _ => escaped.push(character),
        }
    }
    escaped
}
