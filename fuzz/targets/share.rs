//! See `tandem_fuzz::share`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::share(bytes);
});
