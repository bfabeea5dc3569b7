//! What the checkers report.

use tandem_spec::FindingKind;

/// Something that a guest has done wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// The kind of its finding.
    pub kind: FindingKind,
    /// The same each time that a driver repeats the mistake.
    pub message: String,
    /// The values of this one time, if they tell more.
    pub detail: Option<String>,
}
