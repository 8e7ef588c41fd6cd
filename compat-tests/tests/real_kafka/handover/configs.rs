//! `handover --check` and the config classes of Kafka 4.1 and 4.4 judge the same files.

use anyhow::{Result, ensure};
use ferry_compat_tests::stores::{PASSWORD, PLAIN_MODULE, SCRAM_MODULE, Stores};
use ferry_compat_tests::{Ferry, Java, KAFKA_4_1, KAFKA_4_4, Output, Process, Scratch, binary};
use ferry_wire::security::ScramMechanism;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::process::Command;

use self::Verdict::{ByHand, Differs, Mended, Ready};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Verdict {
    /// Both take the file as it is.
    Ready,
    /// Both refuse it, and take it once the printed lines are added and the named keys removed.
    Mended,
    /// The same, but that Kafka starts at once, and behaves otherwise.
    Differs,
    /// Both refuse it, and only the operator can choose the remedy.
    ByHand,
}

const NODE: &str = "node.id=1 process.roles=broker,controller controller.quorum.voters=1@127.0.0.1:2
controller.listener.names=CONTROLLER listeners=PLAINTEXT://127.0.0.1:1,CONTROLLER://127.0.0.1:2
offsets.topic.replication.factor=1 transaction.state.log.replication.factor=1 transaction.state.log.min.isr=1";

const KEY_SET_OPTION: &str =
    "-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls=file:FOLDER/keys.json";

/// A word in capitals stands for these lines. A `~` is a space.
const SHORTHANDS: [(&str, &str); 12] = [
    (
        "SECOND",
        "listeners=PLAINTEXT://127.0.0.1:1,CONTROLLER://127.0.0.1:2,OUT://127.0.0.1:3 MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OUT",
    ),
    ("ONLY", "listeners=OUT://127.0.0.1:1,CONTROLLER://127.0.0.1:2 MAP=CONTROLLER:PLAINTEXT,OUT"),
    ("MAP", "listener.security.protocol.map"),
    ("MECHANISMS", "sasl.enabled.mechanisms"),
    ("JKS_KEY", "ssl.keystore.location=STORES/broker.jks ssl.keystore.password=SECRET"),
    ("P12_KEY", "ssl.keystore.location=STORES/broker.p12 ssl.keystore.password=SECRET"),
    ("PEM_KEY", "ssl.keystore.location=FOLDER/own.pem"),
    (
        "USERS",
        "PLAIN_MODULE~required~username=\"admin\"~password=\"SECRET\"~user_admin=\"SECRET\";",
    ),
    ("LOGIN", "SCRAM_MODULE~required~username=\"admin\"~password=\"SECRET\";"),
    (
        "TOKENS",
        "sasl.oauthbearer.jwks.endpoint.url=file:FOLDER/keys.json sasl.oauthbearer.expected.audience=a sasl.oauthbearer.expected.issuer=i",
    ),
    ("PLAIN_MODULE", PLAIN_MODULE),
    ("SCRAM_MODULE", SCRAM_MODULE),
];

/// Lines are parted by spaces, and `-KEY` takes a key out of [`NODE`].
const CASES: &[(&str, Verdict)] = &[
    ("", Ready),
    (
        "metrics.listener=127.0.0.1:4 mirror.auto.fetchers.max=2 zookeeper.set.acl=true num.io.threads=4",
        Ready,
    ),
    ("-node.id broker.id=1", Ready),
    (
        "-node.id -process.roles -controller.quorum.voters -controller.listener.names -listeners",
        Mended,
    ),
    ("-controller.quorum.voters", Mended),
    ("-offsets.topic.replication.factor", Differs),
    ("listeners=PLAINTEXT://127.0.0.1:1", Mended),
    ("listeners=PLAINTEXT://127.0.0.1:1,CONTROLLER://127.0.0.1:2,", Mended),
    ("listeners=PLAINTEXT://127.0.0.1:2,CONTROLLER://127.0.0.2:2", ByHand),
    ("controller.listener.names=controller", Mended),
    ("controller.listener.names=CONTROLLER,SPARE", Mended),
    ("advertised.listeners=PLAINTEXT://a:1,CONTROLLER://0.0.0.0:2", Mended),
    ("advertised.listeners=", Mended),
    ("SECOND:PLAINTEXT advertised.listeners=PLAINTEXT://a:1", Differs),
    ("ONLY:PLAINTEXT", Mended),
    ("security.inter.broker.protocol=plaintext", Mended),
    ("process.roles=controller listeners=CONTROLLER://127.0.0.1:2", Ready),
    (
        "process.roles=broker controller.quorum.voters=2@a:2 listeners=PLAINTEXT://127.0.0.1:1",
        Ready,
    ),
    // Ranges, and keys that are held against each other.
    ("metadata.log.segment.bytes=1024", Mended),
    ("num.network.threads=0 log.preallocate=perhaps", Mended),
    ("log.retention.hours=0", Mended),
    ("log.cleaner.dedupe.buffer.size=1048576", Mended),
    ("group.consumer.heartbeat.interval.ms=500 group.consumer.session.timeout.ms=90000", Mended),
    ("replica.fetch.wait.max.ms=40000 replica.lag.time.max.ms=50000", Mended),
    ("replica.lag.time.max.ms=100", ByHand),
    ("queued.max.request.bytes=1000", Mended),
    ("socket.request.max.bytes=500000000", Ready),
    ("max.connections.per.ip=0", ByHand),
    ("connections.max.idle.ms=50", ByHand),
    ("log.cleaner.min.compaction.lag.ms=9 log.cleaner.max.compaction.lag.ms=5", ByHand),
    ("log.flush.interval.ms=100", Differs),
    ("metrics.jmx.exclude=*", Mended),
    ("metrics.jmx.include=kafka.server:.* metrics.jmx.exclude=", Ready),
    ("socket.receive.buffer.bytes=0", Mended),
    ("socket.send.buffer.bytes=-5", Mended),
    ("socket.send.buffer.bytes=-1 log.local.retention.ms=1000 log.local.retention.bytes=9", Ready),
    ("log.local.retention.ms=999999999999", Differs),
    ("server.max.startup.time.ms=1", Differs),
    ("log.flush.scheduler.interval.ms=100", Differs),
    ("group.coordinator.rebalance.protocols=classic max.connection.creation.rate=1", Differs),
    ("metric.reporters=org.apache.kafka.common.metrics.JmxReporter", Ready),
    ("broker.rack=Zürich", Ready),
    ("config.providers=file num.partitions=${file:FOLDER/values:count}", Mended),
    // TLS
    ("SECOND:SSL JKS_KEY", Ready),
    ("SECOND:SSL P12_KEY ssl.truststore.location=STORES/trust.jks ssl.client.auth=required", Ready),
    (
        "SECOND:SSL P12_KEY ssl.truststore.location=STORES/trust.jks ssl.client.auth=Required",
        Mended,
    ),
    ("SECOND:SSL P12_KEY ssl.key.password=other", Mended),
    ("SECOND:SSL ssl.keystore.location=STORES/broker.jks ssl.key.password=SECRET", ByHand),
    ("SECOND:SSL JKS_KEY ssl.truststore.location=STORES/ca.pem", Mended),
    ("SECOND:SSL PEM_KEY", Mended),
    (
        "SECOND:SSL PEM_KEY ssl.keystore.type=pem ssl.keystore.password=SECRET ssl.key.password=SECRET",
        Mended,
    ),
    ("SECOND:SSL ssl.keystore.type=PEM ssl.keystore.location=FOLDER/ed25519.pem", ByHand),
    ("SECOND:SSL ssl.keystore.key=INLINE", Mended),
    (
        "SECOND:SSL ssl.keystore.type=PEM ssl.keystore.key=JOINED ssl.keystore.certificate.chain=JOINED",
        ByHand,
    ),
    ("ONLY:SSL JKS_KEY ssl.truststore.location=STORES/trust.jks", Mended),
    (
        "ONLY:SSL JKS_KEY ssl.truststore.location=STORES/trust.jks inter.broker.listener.name=OUT ssl.enabled.protocols=TLSv1.3,TLSv9",
        Mended,
    ),
    ("ONLY:SSL JKS_KEY inter.broker.listener.name=OUT", ByHand),
    // SASL
    ("SECOND:SASL_SSL JKS_KEY MECHANISMS=SCRAM-SHA-256,SCRAM-SHA-512", Mended),
    (
        "SECOND:SASL_PLAINTEXT MECHANISMS=PLAIN listener.name.out.plain.sasl.jaas.config=USERS",
        Ready,
    ),
    ("SECOND:SASL_PLAINTEXT MECHANISMS=PLAIN,SCRAM-SHA-512 sasl.jaas.config=USERS", Mended),
    ("SECOND:SASL_PLAINTEXT MECHANISMS=PLAIN listener.name.out.sasl.jaas.config=USERS", Mended),
    (
        "SECOND:SASL_PLAINTEXT MECHANISMS=PLAIN config.providers=file sasl.jaas.config=${file:FOLDER/values:users}",
        Mended,
    ),
    (
        "SECOND:SASL_PLAINTEXT MECHANISMS=PLAIN listener.name.out.plain.sasl.jaas.config=PlainLoginModule~required~user_a=b;",
        ByHand,
    ),
    (
        "SECOND:SASL_PLAINTEXT MECHANISMS=PLAIN listener.name.out.plain.sasl.jaas.config=PLAIN_MODULE~required~user_a=123;",
        ByHand,
    ),
    ("ONLY:SASL_PLAINTEXT MECHANISMS=SCRAM-SHA-256 sasl.jaas.config=LOGIN", Mended),
    ("ONLY:SASL_PLAINTEXT MECHANISMS=SCRAM-SHA-256", ByHand),
    ("ONLY:SASL_PLAINTEXT MECHANISMS=SCRAM-SHA-512 sasl.jaas.config=LOGIN", ByHand),
    (
        "MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT MECHANISMS=PLAIN sasl.jaas.config=USERS",
        Mended,
    ),
    (
        "process.roles=broker controller.quorum.voters=2@a:2 listeners=PLAINTEXT://127.0.0.1:1 MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT sasl.mechanism.controller.protocol=PLAIN sasl.jaas.config=USERS",
        Mended,
    ),
    ("SECOND:SASL_PLAINTEXT MECHANISMS=OAUTHBEARER TOKENS", Mended),
    (
        "listeners=SASL_PLAINTEXT://127.0.0.1:1 MECHANISMS=SCRAM-SHA-256,PLAIN sasl.jaas.config=USERS",
        Mended,
    ),
    (
        "listeners=OUT://127.0.0.1:1 MAP=OUT:SASL_SSL JKS_KEY ssl.truststore.location=STORES/ca.pem MECHANISMS=SCRAM-SHA-256 sasl.jaas.config=LOGIN authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        Mended,
    ),
    // Ferry's broker calls its controller directly, and so needs no rights.
    (
        "MAP=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT MECHANISMS=PLAIN sasl.mechanism.controller.protocol=PLAIN listener.name.controller.plain.sasl.jaas.config=USERS authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer super.users=User:ANONYMOUS",
        Differs,
    ),
];

/// Files that all name the folder of one running node.
struct Bench {
    ferry: Ferry,
    folder: Scratch,
}

impl Bench {
    async fn new() -> Result<Self> {
        Ok(Self { ferry: Ferry::start().await?, folder: Scratch::new()? })
    }

    fn placed(&self, text: &str) -> String {
        text.replace("FOLDER", &self.folder.path().display().to_string())
    }

    fn write(&self, name: &str, lines: &str) -> Result<String> {
        let text = format!("log.dirs={} {NODE} {lines}", self.ferry.data_dir().display());
        let removed = Vec::from_iter(text.split(' ').filter_map(|it| it.strip_prefix('-')));
        let lines = text.split([' ', '\n']).filter(|it| !it.starts_with('-'));
        let lines = String::from_iter(lines.map(|line| line.replace('~', " ") + "\n"));
        self.folder.write(name, without(&self.placed(&lines), &removed))
    }

    async fn check(&self, files: &[String]) -> Result<Vec<Output>> {
        let check = async |file: &String| {
            let mut command = Command::new(binary("ferry-broker")?);
            command.args(["handover", "--check", "--config", file]);
            command.env("KAFKA_OPTS", self.placed(KEY_SET_OPTION));
            Process::run(command).await
        };
        stream::iter(files).map(check).buffered(16).try_collect().await
    }

    /// For each file, why one of the releases refuses it.
    async fn refusals(&self, files: &[String]) -> Result<Vec<Option<String>>> {
        let options = format!("-XX:TieredStopAtLevel=1 {}", self.placed(KEY_SET_OPTION));
        let ask = async |version| {
            let java = Java::new(version, "TryConfigs.java").jvm_options(&options);
            let output = java.stdin(files.join("\n")).run().await?.success()?;
            let refusal = |line: &str| Some(format!("{version}: {}", line.strip_prefix('-')?));
            let answers = Vec::from_iter(output.stdout.lines().map(refusal));
            ensure!(answers.len() == files.len(), "an answer is missing: {output}");
            Ok(answers)
        };
        let (older, newer) = tokio::try_join!(ask(KAFKA_4_1), ask(KAFKA_4_4))?;
        Ok(older.into_iter().zip(newer).map(|(older, newer)| older.or(newer)).collect())
    }
}

fn without(text: &str, keys: &[&str]) -> String {
    let is_kept = |line: &&str| !line.split_once('=').is_some_and(|(key, _)| keys.contains(&key));
    text.lines().filter(is_kept).map(|line| format!("{line}\n")).collect()
}

/// The file's text once its operator has done what the check printed.
pub(super) fn mended(text: &str, printed: &str) -> String {
    let removed = printed.lines().filter_map(|line| line.strip_prefix("# Remove the key "));
    without(text, &Vec::from_iter(removed)) + printed
}

fn key_and_certificate(algorithm: &'static rcgen::SignatureAlgorithm) -> Result<String> {
    let key = rcgen::KeyPair::generate_for(algorithm)?;
    let certificate = rcgen::CertificateParams::new(["localhost".to_owned()])?.self_signed(&key)?;
    Ok(key.serialize_pem() + &certificate.pem())
}

#[tokio::test]
async fn the_check_agrees_with_kafka_and_its_lines_mend_the_file() -> Result<()> {
    let (bench, stores) = tokio::try_join!(Bench::new(), Stores::make())?;
    let admin = bench.ferry.client().cluster()?;
    admin.set_scram_password("admin", ScramMechanism::Sha256, PASSWORD).await?;
    let own = key_and_certificate(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let expand = |case: &str| {
        let lines = SHORTHANDS.iter().fold(case.to_owned(), |text, it| text.replace(it.0, it.1));
        (lines.replace("SECRET", PASSWORD).replace("STORES/", &stores.file("")))
            .replace("INLINE", &own.replace(' ', "~").replace('\n', r"\n"))
            .replace("JOINED", &own.replace(' ', "~").replace('\n', ""))
    };
    bench.folder.write("own.pem", &own)?;
    bench.folder.write("ed25519.pem", key_and_certificate(&rcgen::PKCS_ED25519)?)?;
    bench.folder.write("keys.json", crate::security::issuer::Issuer::new("key").key_set())?;
    bench
        .folder
        .write("values", format!("count=2\nusers={}", expand("USERS").replace('~', " ")))?;
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for (place, (case, _)) in CASES.iter().enumerate() {
        before.push(bench.write(&format!("{place}.before"), &expand(case))?);
    }
    let first = bench.check(&before).await?;
    for (place, (file, output)) in before.iter().zip(&first).enumerate() {
        let text = mended(&std::fs::read_to_string(file)?, &output.stdout);
        after.push(bench.folder.write(&format!("{place}.after"), text)?);
    }
    let second = bench.check(&after).await?;
    let refusals = bench.refusals(&[before, after].concat()).await?;

    let mut faults = Vec::new();
    for (place, (case, verdict)) in CASES.iter().enumerate() {
        let (first, second) = (&first[place], &second[place]);
        let kafka = [&refusals[place], &refusals[CASES.len() + place]];
        let found = match (first.code, second.code, kafka.map(Option::is_none)) {
            (0, 0, [true, true]) => Some(Ready),
            (1, 0, [false, true]) => Some(Mended),
            (1, 0, [true, true]) => Some(Differs),
            (1, 1, [false, _]) => Some(ByHand),
            _ => None,
        };
        let (first, second) = (first.text(), second.text());
        let is_discreet =
            [PASSWORD, "PRIVATE KEY"].iter().all(|it| !first.contains(it) && !second.contains(it));
        if found != Some(*verdict) || !is_discreet {
            faults.push(format!(
                "{case}: {found:?}, not {verdict:?}. Kafka: {kafka:?}{first}then{second}"
            ));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[tokio::test]
async fn no_value_of_any_key_passes_the_check_if_kafka_refuses_it() -> Result<()> {
    let keys =
        async |version| Java::new(version, "TryConfigs.java").args(["keys"]).run().await?.success();
    let (bench, older, newer) = tokio::try_join!(Bench::new(), keys(KAFKA_4_1), keys(KAFKA_4_4))?;
    let keys =
        std::collections::BTreeSet::from_iter(older.stdout.lines().chain(newer.stdout.lines()));
    ensure!(keys.len() > 300, "Kafka lists {} keys", keys.len());
    let lines =
        keys.iter().flat_map(|key| ["x", "-3", "0", "2000000000"].map(|it| format!("{key}={it}")));
    let lines = Vec::from_iter(lines);
    let files = lines.iter().map(|line| bench.write(line, line)).collect::<Result<Vec<_>>>()?;
    let refusals = bench.refusals(&files).await?;
    let (refused, causes): (Vec<_>, Vec<_>) =
        files.into_iter().zip(refusals).filter_map(|(file, cause)| Some((file, cause?))).unzip();
    let outputs = bench.check(&refused).await?;
    let passed = refused
        .iter()
        .zip(causes)
        .zip(outputs)
        .filter(|(_, output)| ![1, 2].contains(&output.code));
    let passed = Vec::from_iter(passed.map(|((file, cause), _)| format!("{file}: {cause}")));
    ensure!(passed.is_empty(), "{}", passed.join("\n"));
    ensure!((500..lines.len() - 300).contains(&refused.len()), "Kafka refuses {}", refused.len());
    Ok(())
}
