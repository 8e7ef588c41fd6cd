//! Each target is a module with `run`, which must survive any input, and `seeds` to start from.
//! `cargo test` runs the same modules briefly, from `crates/log/tests/mutations.rs` and, for
//! `security`, from `tests/node/security`.

pub mod batches;
pub mod frames;
pub mod old_formats;
pub mod recovery;
pub mod security;

use std::fs;
use std::path::Path;

/// Writes a target's seeds into its corpus folder.
pub fn plant(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).expect("the corpus folder is writable");
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).expect("a seed is writable");
    }
}
