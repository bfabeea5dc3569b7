//! See `tandem_fuzz::msix`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::msix(bytes);
});
