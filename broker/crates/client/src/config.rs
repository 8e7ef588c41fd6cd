//! Client settings, under the names that Kafka's Java clients use.

use std::time::Duration;

use ferry_security::{ClientSecurity, SettingError as ConfigError};

use crate::{Properties, ReplyBuffers};

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ClientConfig {
    /// These are the entries of `bootstrap.servers`, each as `host:port`.
    pub bootstrap_servers: Vec<String>,
    /// `client.id`
    pub client_id: String,
    /// `security.protocol`, `ssl.*` and `sasl.*`
    pub security: ClientSecurity,
    /// `socket.connection.setup.timeout.ms` bounds connecting, agreeing on versions and logging in.
    pub connect_timeout: Duration,
    /// `request.timeout.ms` is how long a broker may stay silent while it owes a reply.
    pub request_timeout: Duration,
    /// `default.api.timeout.ms` is how long one call of a `Cluster` may take, with its retries.
    pub api_timeout: Duration,
    /// `retry.backoff.ms` is the first pause between retries.
    pub retry_backoff: Duration,
    /// The pause doubles up to `retry.backoff.max.ms`.
    pub max_retry_backoff: Duration,
    /// This is `receive.buffer.bytes`. `None` lets the system tune it, which suits long links best.
    pub receive_buffer_bytes: Option<u32>,
    /// A larger reply ends its connection.
    pub max_reply_bytes: usize,
    /// Without them, each reply gets new memory.
    pub reply_buffers: Option<ReplyBuffers>,
}

impl ClientConfig {
    /// Default settings for a comma-separated list of `host:port`.
    pub fn new(bootstrap_servers: &str) -> Result<Self, ConfigError> {
        Ok(Self {
            bootstrap_servers: parse_servers(bootstrap_servers)?,
            client_id: "ferry".to_owned(),
            security: ClientSecurity::default(),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            api_timeout: Duration::from_secs(60),
            retry_backoff: Duration::from_millis(100),
            max_retry_backoff: Duration::from_secs(1),
            receive_buffer_bytes: None,
            max_reply_bytes: 256 << 20,
            reply_buffers: None,
        })
    }

    /// Needs `bootstrap.servers`. Ignores unknown keys, as Java clients do: one file often serves
    /// several tools. Refuses those that look as if they asked for protection.
    pub fn from_properties(properties: &Properties) -> Result<Self, ConfigError> {
        let get = |key| properties.get(key).map(|value| value.trim()).filter(|v| !v.is_empty());
        let mut config = Self::new(get("bootstrap.servers").unwrap_or_default())?;
        if let Some(client_id) = get("client.id") {
            client_id.clone_into(&mut config.client_id);
        }
        ferry_security::check_client_keys(properties)?;
        config.security = ClientSecurity::new(properties)?;
        for (key, least, setting) in [
            ("socket.connection.setup.timeout.ms", 1, &mut config.connect_timeout),
            ("request.timeout.ms", 1, &mut config.request_timeout),
            ("default.api.timeout.ms", 1, &mut config.api_timeout),
            ("retry.backoff.ms", 0, &mut config.retry_backoff),
            ("retry.backoff.max.ms", 0, &mut config.max_retry_backoff),
        ] {
            if let Some(value) = get(key) {
                *setting =
                    Duration::from_millis(parse_number(key, value, least)?.unsigned_abs().into());
            }
        }
        if get("default.api.timeout.ms").is_none() {
            config.api_timeout = config.api_timeout.max(config.request_timeout);
        }
        if let Some(value) = get("receive.buffer.bytes") {
            let bytes = parse_number("receive.buffer.bytes", value, -1)?;
            config.receive_buffer_bytes = u32::try_from(bytes).ok().filter(|&bytes| bytes > 0);
        }
        Ok(config)
    }
}

fn parse_number(key: &'static str, value: &str, least: i32) -> Result<i32, ConfigError> {
    value.parse().ok().filter(|&number| number >= least).ok_or_else(|| ConfigError {
        key: key.into(),
        problem: format!("must be a whole number from {least} to {}", i32::MAX),
    })
}

fn parse_servers(list: &str) -> Result<Vec<String>, ConfigError> {
    let error = |problem| ConfigError { key: "bootstrap.servers".into(), problem };
    let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let parse = |(index, entry): (usize, &str)| {
        // Java clients accept a listener's name in front.
        let address = entry.split_once("://").map_or(entry, |(_, address)| address);
        if is_address(address) {
            return Ok(address.to_owned());
        }
        // Anything but a bare host name could be a password, pasted in by mistake.
        let named =
            if is_host(address) { address.to_owned() } else { format!("entry {}", index + 1) };
        Err(error(format!("{named} is not host:port; write it like kafka-1:9092 or [::1]:9092")))
    };
    let servers: Vec<_> = entries.enumerate().map(parse).collect::<Result<_, _>>()?;
    if servers.is_empty() {
        return Err(error("no address is given; write one like kafka-1:9092".to_owned()));
    }
    Ok(servers)
}

fn is_address(address: &str) -> bool {
    address.parse::<std::net::SocketAddrV6>().is_ok()
        || address.rsplit_once(':').is_some_and(|(host, port)| {
            is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0)
        })
}

fn is_host(host: &str) -> bool {
    !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::properties::parse_properties;

    fn config(lines: &str) -> Result<ClientConfig, ConfigError> {
        let text = format!("bootstrap.servers=a:1\n{lines}");
        ClientConfig::from_properties(&parse_properties(text.as_bytes()))
    }

    #[test]
    fn servers_are_read_as_java_reads_them() {
        let config = ClientConfig::new(" a:1 ,PLAINTEXT://b.c:2,[::1]:3,").unwrap();
        assert_eq!(config.bootstrap_servers, ["a:1", "b.c:2", "[::1]:3"]);
        for bad in ["", "a", "a:", ":1", "a:0", "a:70000", "a:1 b:2", "me:hunter@a:1"] {
            let error = ClientConfig::new(bad).unwrap_err().to_string();
            assert!(
                error.starts_with("bootstrap.servers: ") && !error.contains("hunter"),
                "{error}"
            );
        }
    }

    #[test]
    fn numbers_are_checked() {
        let slow = config("request.timeout.ms=90000").unwrap();
        assert_eq!((slow.request_timeout.as_secs(), slow.api_timeout.as_secs()), (90, 90));
        for bad in ["0", "-1", "5s", "99999999999"] {
            assert_eq!(
                config(&format!("request.timeout.ms={bad}")).unwrap_err().key,
                "request.timeout.ms"
            );
        }
    }

    #[test]
    fn debug_prints_no_secret() {
        let login = "security.protocol=sasl_plaintext\nsasl.mechanism=PLAIN\n\
                     sasl.jaas.config=x required username=a password=hunter;";
        let printed = format!("{:?}", config(login).unwrap());
        assert!(printed.contains("SASL_PLAINTEXT") && !printed.contains("hunter"), "{printed}");
    }
}
