//! See `tandem_fuzz::virtio`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::virtio(bytes);
});
