//! Closing a librdkafka client, which has no time-out and can wait for ever.

use std::ops::Deref;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// Long enough for a consumer to leave its group, if its coordinator answers at all.
const CLOSING_TIME: Duration = Duration::from_secs(60);

/// A client that is left behind, when it is dropped, if it does not close.
#[derive(Clone)]
pub struct Closing<T: Send + 'static>(Option<T>);

impl<T: Send> From<T> for Closing<T> {
    fn from(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send> Deref for Closing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes the client")
    }
}

impl<T: Send> Drop for Closing<T> {
    fn drop(&mut self) {
        let (client, (closed, wait)) = (self.0.take(), mpsc::channel::<()>());
        thread::spawn(move || drop((client, closed)));
        if wait.recv_timeout(CLOSING_TIME) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("{} did not close, and is left behind", std::any::type_name::<T>());
        }
    }
}
