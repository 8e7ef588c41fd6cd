#![no_main]

use ferry_fuzz::batches::{run, seeds};

libfuzzer_sys::fuzz_target!(init: ferry_fuzz::plant("batches", seeds()), |data: &[u8]| run(data));
