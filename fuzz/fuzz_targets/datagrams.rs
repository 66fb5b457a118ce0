//! UDP's parsers and its reassembly. The library is a `cdylib`, so its files are compiled here.

#![no_main]

#[allow(dead_code)]
#[path = "../../preload/src/udp/address.rs"]
mod address;
#[path = "../../preload/src/udp/fuzzing.rs"]
mod fuzzing;
#[path = "../../preload/src/udp/reassembly.rs"]
mod reassembly;
#[allow(dead_code)]
#[path = "../../preload/src/udp/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fuzzing::run(data);
});
