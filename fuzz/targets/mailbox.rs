//! See `tandem_fuzz::mailbox`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::mailbox(bytes);
});
