#![no_main]

use ferry_fuzz::frames::{run, seeds};

libfuzzer_sys::fuzz_target!(init: ferry_fuzz::plant("frames", seeds()), |data: &[u8]| run(data));
