//! Makes every random number in the process follow from the seed.
//!
//! `rand`, `uuid`, tokio's `select!` and the order of hash tables all start from the C library's
//! `getrandom`. This program's own function of that name takes its place.

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

static RANDOM: Mutex<Option<SmallRng>> = Mutex::new(None);

pub fn seed(seed: u64) {
    *RANDOM.lock() = Some(SmallRng::seed_from_u64(seed));
}

#[allow(unsafe_code, reason = "it stands in for a C function")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    let mut bytes = vec![0; length];
    RANDOM.lock().get_or_insert_with(|| SmallRng::seed_from_u64(0)).fill_bytes(&mut bytes);
    if length > 0 {
        // SAFETY: as with the C library's function, the caller gives room for `length` bytes.
        unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), length) };
    }
    length as isize
}
