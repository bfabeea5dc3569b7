//! See `tandem_fuzz::kernel`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::kernel(bytes);
});
