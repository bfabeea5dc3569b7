//! The tuning options, for the two VMM processes.

use tandem_spec::TuningRequest;

/// The options that give `request` to another `tandem` process.
pub fn arguments(request: &TuningRequest) -> Vec<String> {
    // No field is left out of the pattern, so a new option cannot be forgotten here.
    let TuningRequest {
        low_latency,
        pin,
        host_halt_poll,
        guest_halt_poll,
        idle_exits,
        poll_events,
        prefault,
        huge_pages,
        lock_shm,
        async_pf,
        balloon,
    } = request;
    let mut words = Vec::new();
    for (name, is_on) in [("low-latency", low_latency), ("lock-shm", lock_shm)] {
        if *is_on {
            words.push(format!("--{name}"));
        }
    }
    if let Some(cpus) = pin {
        words.push(format!(
            "--pin={}",
            Vec::from_iter(cpus.0.iter().map(usize::to_string)).join(",")
        ));
    }
    words.extend(host_halt_poll.map(|time| format!("--host-halt-poll={}ns", time.as_nanos())));
    for (name, value) in [
        ("guest-halt-poll", guest_halt_poll),
        ("idle-exits", idle_exits),
        ("poll-events", poll_events),
        ("prefault", prefault),
        ("huge-pages", huge_pages),
        ("async-pf", async_pf),
        ("balloon", balloon),
    ] {
        words.extend(value.map(|value| format!("--{name}={value}")));
    }
    words
}
