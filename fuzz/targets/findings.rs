//! See `tandem_fuzz::findings`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::findings(bytes);
});
