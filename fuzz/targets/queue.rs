//! See `tandem_fuzz::queue`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::queue(bytes);
});
