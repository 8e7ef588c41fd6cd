#![no_main]

use ferry_fuzz::recovery::{run, seeds};

libfuzzer_sys::fuzz_target!(init: ferry_fuzz::plant("recovery", seeds()), |data: &[u8]| run(data));
