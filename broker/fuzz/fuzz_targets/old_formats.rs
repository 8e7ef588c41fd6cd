#![no_main]

use ferry_fuzz::old_formats::{run, seeds};

libfuzzer_sys::fuzz_target!(init: ferry_fuzz::plant("old_formats", seeds()), |data: &[u8]| run(data));
