//! See `tandem_fuzz::ivshmem_registers`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tandem_fuzz::ivshmem_registers(bytes);
});
