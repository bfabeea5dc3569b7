//! See `tandem_fuzz::system_file`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::system_file(bytes);
});
