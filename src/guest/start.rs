//! The steps that every start takes, be it of one guest, a pair or a system.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tandem_spec::{Error, GuestSpec};

use super::Guest;
use super::builder::{Attachments, Builder};
use super::life::PreparedGuest;

/// The name of a guest that runs by itself. Messages leave it out.
pub const ONLY_GUEST: &str = "";

/// Puts the name of a guest before `error`.
pub(crate) fn blame_guest(name: &str, error: Error) -> Error {
    if name == ONLY_GUEST { error } else { error.about(format!("guest {name}")).of_member(name) }
}

/// Starts guests that nobody judges, and that each end by themselves. If one cannot start, none runs.
pub(crate) fn start_unjudged<const N: usize>(
    guests: [(&str, Builder); N],
) -> Result<[Guest; N], Error> {
    let (mut specs, mut attachments) = (Vec::new(), Vec::new());
    for (name, mut guest) in guests {
        if guest.spec.is_judged() || !guest.spec.expectations.fail_on.is_empty() {
            let why = "only a System runs a guest's `exec` and checks what is expected of it";
            return Err(blame_guest(name, Error::config(why)));
        }
        guest.spec.finding_rules.is_lenient_by_default = true;
        specs.push((name.to_owned(), guest.spec));
        attachments.push(guest.attachments);
    }
    check_guests(&specs, None).map_err(|(name, _, error)| blame_guest(name, error))?;
    equip_guests(&mut specs, &mut attachments, None)?;
    let (group, mut prepared) = (Arc::default(), Vec::new());
    for ((name, spec), attachments) in specs.into_iter().zip(attachments) {
        let guest = PreparedGuest::new(&Builder { spec, attachments }, &group, None, &[]);
        prepared.push(guest.map_err(|error| blame_guest(&name, error))?);
    }
    let guests = prepared.into_iter().map(PreparedGuest::launch).collect::<Result<Vec<_>, _>>()?;
    Ok(guests.try_into().expect("each builder has made one guest"))
}

/// Checks the settings of guests that run together. `seed` is their system's. The error comes with the
/// name of the guest and the key of the setting.
pub(crate) fn check_guests(
    guests: &[(String, GuestSpec)],
    seed: Option<u64>,
) -> Result<(), (&str, &'static str, Error)> {
    let seed = named_seed(guests, seed);
    for (name, guest) in guests {
        let name = name.as_str();
        guest.check().map_err(|(key, error)| (name, key, error))?;
        if guest.fault_rules.seed.is_some_and(|it| Some(it) != seed) {
            return Err((
                name,
                "seed",
                Error::config("a run has one seed, and this one names two"),
            ));
        }
        #[cfg(feature = "diagnostics")]
        super::faults::check_faults(name, guest, guests).map_err(|error| (name, "fault", error))?;
    }
    Ok(())
}

/// Gives guests that are checked what they lack: a kernel, their names, their sockets for gdb, and one
/// seed for all, which is returned. Call it before entering a sandbox.
pub(crate) fn equip_guests(
    guests: &mut [(String, GuestSpec)],
    attachments: &mut [Attachments],
    seed: Option<u64>,
) -> Result<u64, Error> {
    #[cfg(feature = "linux")]
    if guests.iter().any(|(_, guest)| crate::linux::is_incomplete(guest)) {
        build_missing_files(guests, &tandem_linux::Silent)?;
    }
    // It is short, since users type it.
    let seed = named_seed(guests, seed).unwrap_or(RandomState::new().hash_one(()) % 1_000_000_000);
    for ((name, guest), attachments) in guests.iter_mut().zip(attachments) {
        attachments.name = name.clone();
        listen_for_gdb(guest, attachments).map_err(|error| blame_guest(name, error))?;
        guest.fault_rules.seed = Some(seed);
    }
    Ok(seed)
}

/// Builds the kernels and initrds that guests lack. That is slow, so their other files are checked first.
#[cfg(feature = "linux")]
pub(crate) fn build_missing_files(
    guests: &mut [(String, GuestSpec)],
    progress: &dyn tandem_linux::Progress,
) -> Result<(), Error> {
    for (name, guest) in &*guests {
        tandem_machine::check_files(guest).map_err(|error| blame_guest(name, error))?;
    }
    guests.iter_mut().try_for_each(|(_, guest)| crate::linux::complete(guest, progress))
}

/// The system's `seed`, or else the first that a guest names.
fn named_seed(guests: &[(String, GuestSpec)], seed: Option<u64>) -> Option<u64> {
    seed.or(guests.iter().find_map(|(_, guest)| guest.fault_rules.seed))
}

/// No port can be bound in a sandbox, so this comes before that.
#[cfg(feature = "gdb")]
fn listen_for_gdb(guest: &GuestSpec, attachments: &mut Attachments) -> Result<(), Error> {
    let bind = |gdb: &tandem_spec::GdbSpec| {
        Ok((gdb.clone(), Arc::new(tandem_gdb::Listener::bind(&gdb.own_address())?)))
    };
    attachments.gdb_listeners = guest.gdb_stubs().map(bind).collect::<Result<_, Error>>()?;
    Ok(())
}

#[cfg(not(feature = "gdb"))]
fn listen_for_gdb(guest: &GuestSpec, _: &mut Attachments) -> Result<(), Error> {
    let refusal = || Error::config("this build of Tandem lacks the feature \"gdb\"");
    guest.gdb_stubs().next().map_or(Ok(()), |_| Err(refusal()))
}
