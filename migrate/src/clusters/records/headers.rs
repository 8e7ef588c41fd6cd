//! Records' headers. Brokers take any bytes for a name, but rdkafka panics unless they are UTF-8.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use rdkafka::message::{BorrowedHeaders, Headers};

thread_local! {
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// Returns each header's name and value. Use it within [`unless_malformed`].
pub fn parts(headers: Option<&BorrowedHeaders>) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    headers.into_iter().flat_map(Headers::iter).map(|header| (header.key.as_bytes(), header.value))
}

/// Returns `None`, with nothing printed, if `read` meets a name that rdkafka cannot give.
pub fn unless_malformed<T>(read: impl FnOnce() -> T) -> Option<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                earlier_hook(panic);
            }
        }));
    });
    IS_EXPECTED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_EXPECTED.set(false);
    outcome.ok()
}
