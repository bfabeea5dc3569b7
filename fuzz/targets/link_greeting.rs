//! See `tandem_fuzz::link_greeting`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::link_greeting(bytes);
});
