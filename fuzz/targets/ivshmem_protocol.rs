//! See `tandem_fuzz::ivshmem_protocol`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = tandem_fuzz::ivshmem_protocol(bytes));
