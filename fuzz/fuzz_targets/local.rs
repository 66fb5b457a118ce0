//! A ring in shared memory, and a peer that scribbles on it. The library is a `cdylib`, so its files
//! are compiled here.

#![no_main]

#[path = "../../preload/src/local/fuzzing.rs"]
mod fuzzing;
#[allow(dead_code)]
#[path = "../../preload/src/local/ring/mod.rs"]
mod ring;

mod sys {
    pub use std::sync::atomic as sync;
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fuzzing::run(data);
});
