#![no_main]

use ferry_fuzz::security::{run, seeds};

libfuzzer_sys::fuzz_target!(init: ferry_fuzz::plant("security", seeds()), |data: &[u8]| run(data));
