//! A broker's listeners for clients, which dynamic configs can add and remove.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::records::Endpoint;
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{BoundListener, SocketServer};
use crate::config::{ConnectionRules, Listener, ListenerKind};

/// A port that is taken, and a controller that has not heard, get another try this often.
const RETRY_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct ClientListeners {
    server: Arc<SocketServer>,
    open: Vec<OpenListener>,
    /// The listeners whose last failure to bind has been logged.
    failing: Vec<Listener>,
}

struct OpenListener {
    listener: Listener,
    endpoint: Endpoint,
    closed: CancellationToken,
    /// Its sender is dropped with the socket.
    has_ended: oneshot::Receiver<()>,
}

impl ClientListeners {
    /// Serves the file's listeners, which are `bound` already, and those of the dynamic configs.
    pub async fn start(server: Arc<SocketServer>, bound: Vec<BoundListener>) {
        let mut rules = server.config.security.subscribe();
        let mut this = Self { server: server.clone(), open: Vec::new(), failing: Vec::new() };
        for socket in bound {
            let listener = server.config.listeners.iter().find(|it| it.name == *socket.name);
            this.serve(listener.expect("it was bound for the config").clone(), socket);
        }
        this.update(&server.config.security.in_force()).await;
        server.lifetime.spawn_vital("following the listeners", async move {
            loop {
                let endpoints = this.open.iter().map(|open| open.endpoint.clone()).collect();
                let is_known = this.server.router.lifecycle.advertise(endpoints).await;
                tokio::select! {
                    _ = rules.changed() => {}
                    () = tokio::time::sleep(RETRY_EVERY), if !is_known || !this.failing.is_empty() => {}
                }
                let in_force = rules.borrow_and_update().clone();
                this.update(&in_force).await;
            }
        });
    }

    async fn update(&mut self, rules: &ConnectionRules) {
        let config = self.server.config.clone();
        let kept = config
            .listeners
            .iter()
            .filter(|it| it.kind == ListenerKind::Broker && rules.gates.contains_key(&it.name));
        let wanted = Vec::from_iter(kept.chain(&rules.added));
        let removed =
            Vec::from_iter(self.open.extract_if(.., |it| !wanted.contains(&&it.listener)));
        for OpenListener { listener, closed, has_ended, .. } in removed {
            closed.cancel();
            // Another listener may be about to take its port.
            let _dropped = has_ended.await;
            tracing::info!("closed the listener {}", listener.name);
        }
        let failed_before = std::mem::take(&mut self.failing);
        for listener in wanted {
            if self.open.iter().any(|open| open.listener == *listener) {
                continue;
            }
            match BoundListener::bind(listener).await {
                Ok(socket) => {
                    tracing::info!(address = %socket.advertised, "opened the listener {}", listener.name);
                    self.serve(listener.clone(), socket);
                }
                Err(error) => {
                    if !failed_before.contains(listener) {
                        tracing::error!(
                            "the listener {} is not open yet: {error:#}",
                            listener.name
                        );
                    }
                    self.failing.push(listener.clone());
                }
            }
        }
    }

    fn serve(&mut self, listener: Listener, socket: BoundListener) {
        let (closed, (running, has_ended)) = (CancellationToken::new(), oneshot::channel());
        let endpoint = socket.endpoint();
        let serving = socket.serve(self.server.clone(), closed.clone());
        let serving = closed.clone().run_until_cancelled_owned(serving).map(|_| drop(running));
        self.server.lifetime.spawn_vital("a listener", serving);
        self.open.push(OpenListener { listener, endpoint, closed, has_ended });
    }
}
