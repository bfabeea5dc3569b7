//! See `tandem_fuzz::exec_channel`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::exec_channel(bytes);
});
