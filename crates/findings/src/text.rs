//! A guest's text, made safe to keep and to show.

/// The kernel's own limit on a message is 1 KiB.
const LONGEST_LINE: usize = 1024;

/// The start of `line`, with every control character but the tab spelt out.
pub(crate) fn log_line(line: &str) -> String {
    let mut plain = String::new();
    for character in line.trim_end().chars() {
        if plain.len() >= LONGEST_LINE {
            break;
        } else if character.is_control() && character != '\t' {
            plain.extend(character.escape_unicode());
        } else {
            plain.push(character);
        }
    }
    plain
}

/// Splits `text` after the decimal number that it begins with.
pub(crate) fn leading_number(text: &str) -> Option<(u64, &str)> {
    let rest = text.trim_start_matches(|it: char| it.is_ascii_digit());
    Some((text[..text.len() - rest.len()].parse().ok()?, rest))
}
