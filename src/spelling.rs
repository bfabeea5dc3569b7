//! Advice for a name that was mistyped.

/// How much of such a name a message quotes.
const QUOTED: usize = 128;

/// Says that no `kind` is called `name`, and which of `known` was probably meant.
pub(crate) fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let typed: String = name.chars().take(QUOTED).collect();
    let plain = typed.trim().to_lowercase().replace('-', "_");
    let likeness = |known: &str| strsim::jaro_winkler(&plain, &known.to_lowercase());
    let known = Vec::from_iter(known);
    let advice = match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.7 => format!("did you mean {nearest:?}?"),
        Some(nearest) if known.len() > 40 => format!("the nearest is {nearest:?}"),
        Some(_) => format!("use one of {}", known.join(", ")),
        None => format!("the system has no {kind}"),
    };
    format!("unknown {kind} {typed:?}; {advice}")
}
