//! See `tandem_fuzz::pci_config`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::pci_config(bytes);
});
