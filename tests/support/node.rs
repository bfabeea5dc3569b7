//! Tables of a system file for tests/guest/node.c. The benchmarks use them too.

/// Firmware that carries out its command line; tests/guest/node.c lists the words.
pub const NODE: &str = concat!(env!("OUT_DIR"), "/node.elf");

/// The table of a node that carries out `script`. `more` holds further keys.
pub fn node(name: &str, script: &str, more: &str) -> String {
    format!("[guest.{name}]\nkernel = {NODE:?}\nmemory = 4\ncmdline = {script:?}\n{more}\n")
}

/// `count` nodes in a ring of mailboxes. A word goes round `laps` times, and grows by one at each.
pub fn ring(count: usize, laps: usize) -> String {
    let mut text = String::new();
    for index in 0..count {
        // The links take their slots in the file's order, so the first node has them the other way round.
        let lap = if index == 0 { "send:1 await:2 " } else { "await:1 send:2 " };
        let last_word = if index == 0 { count * laps } else { count * (laps - 1) + index };
        text += &node(
            &format!("n{index}"),
            &lap.repeat(laps),
            &format!("expect = '^word {last_word}$'"),
        );
        text += &format!("[link.l{index}]\nguests = ['n{index}', 'n{}']\n", (index + 1) % count);
    }
    text
}
