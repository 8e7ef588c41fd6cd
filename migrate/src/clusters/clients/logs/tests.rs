use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use super::{BrokerLogs, LogLine};

fn text(api: &str, version: i16, client_id: &str, bodies: &str) -> String {
    format!(
        "[2025-03-04 05:06:07,089] DEBUG Completed request:RequestHeader(apiKey={api}, \
         apiVersion={version}, clientId={client_id}, correlationId=3) -- {bodies} from connection \
         10.0.0.1:9092-10.0.0.7:41000-2;totalTime:1.5,securityProtocol:SSL,\
         principal:User:CN=shop,O=Acme,listener:SSL (kafka.request.logger)"
    )
}

fn json(api: &str, version: i16, body: &str) -> String {
    format!(
        r#"[2025-03-04 05:06:08,000] DEBUG Completed request:{{"requestHeader":{{"requestApiVersion":{version},"clientId":"a \"b\"","requestApiKeyName":"{api}"}},"request":{body},"response":"","connection":"0:0:0:0:0:0:0:1:9092-0:0:0:0:0:0:0:2:5000-1","principal":"User:b","clientInformation":{{"softwareName":"sarama","softwareVersion":"1.2"}}}} (kafka.request.logger)"#
    )
}

fn samples() -> Vec<String> {
    let decided = "[2025-03-04 05:06:09,000] DEBUG Principal = User:this is me is";
    vec![
        text(
            "PRODUCE",
            2,
            "a, b (c)",
            "{acks=1,numPartitions=1},response:{responses=[{topic=t,partition_responses=[]}]}",
        ),
        text("PRODUCE", 7, "null", "{acks=0,partitionSizes=[a-b-0=9,c-1=9]},response:"),
        text("HEARTBEAT", 2, "m", "{group_id=g,1,generation_id=1,member_id=m},response:{}"),
        text("FETCH", 10, "f", "{replica_id=2,topics=[{topic=t,partitions=[]}]},response:{}"),
        json("PRODUCE", 9, r#"{"transactionalId":"x","topicData":[{"name":"t"}]}"#),
        json("FETCH", 16, r#"{"topics":[{"topicId":"abc"}]}"#),
        json("FETCH", 16, r#"{"replicaState":{"replicaId":1},"topics":[]}"#),
        format!(
            "{decided} Allowed Operation = Read from host = 10.0.0.8 on resource = Topic:LITERAL:t (kafka.authorizer.logger)"
        ),
        format!(
            "{decided} Denied operation = WRITE from host = ::1 on resource = Topic:LITERAL:t for request = Produce with resourceRefCount = 1 based on rule DefaultDeny"
        ),
    ]
}

fn entry(line: &str) -> LogLine {
    let request = line.split_once(request::START).map(|it| request::read(it.1));
    request.unwrap_or_else(|| authorizer::read(line)).expect(line)
}

#[test]
fn every_format_gives_who_did_what() {
    let entries: Vec<_> = samples().iter().map(|line| entry(line)).collect();
    let summaries = entries.iter().map(|it| {
        let uses: Vec<_> = it.uses.iter().map(|(kind, name)| format!("{kind} {name}")).collect();
        let ClientIdentity { client_id, host, principal, software_name, .. } = &it.identity;
        format!(
            "{client_id}|{host}|{principal}|{software_name}|{}|{}",
            uses.join(";"),
            it.is_broker
        )
    });
    assert_eq!(
        summaries.collect::<Vec<_>>(),
        [
            "a, b (c)|10.0.0.7|User:CN=shop,O=Acme||PRODUCE t|false",
            "|10.0.0.7|User:CN=shop,O=Acme||PRODUCE a-b;PRODUCE c|false",
            "m|10.0.0.7|User:CN=shop,O=Acme||GROUP g,1|false",
            "f|10.0.0.7|User:CN=shop,O=Acme||FETCH t|true",
            "a \"b\"|0:0:0:0:0:0:0:2|User:b|sarama|PRODUCE t;TRANSACTION x|false",
            "a \"b\"|0:0:0:0:0:0:0:2|User:b|sarama|FETCH id abc|false",
            "a \"b\"|0:0:0:0:0:0:0:2|User:b|sarama||true",
            "|10.0.0.8|User:this is me||FETCH t|false",
            "|::1|User:this is me||REFUSED_PRODUCE t|false",
        ]
    );
}

#[test]
fn only_a_connection_whose_session_opens_in_the_log_has_named_its_topics() {
    let fetch = |epoch: &str| {
        text("FETCH", 10, "c", &format!("{{replica_id=-1,session_id=1,{epoch},topics=[]}}"))
    };
    for (lines, expected) in [
        (vec![fetch("epoch=-1")], None),
        (vec![fetch("epoch=3")], Some(false)),
        (vec![fetch("session_epoch=3"), fetch("session_epoch=0")], Some(true)),
        (vec![json("FETCH", 12, r#"{"sessionEpoch":3}"#)], Some(false)),
    ] {
        let mut logs = BrokerLogs::default();
        logs.add(lines.join("\n").as_bytes()).unwrap();
        let mut sessions = logs.traces.values().flat_map(|it| it.sessions.values());
        assert_eq!(sessions.next().map(|it| it.is_named), expected, "{lines:?}");
    }
}

#[test]
fn just_the_versions_that_kafka_4_removed_are_too_old() {
    for (api, oldest) in [
        ("PRODUCE", 3),
        ("FETCH", 4),
        ("LIST_OFFSETS", 1),
        ("METADATA", 0),
        ("OFFSET_COMMIT", 2),
        ("OFFSET_FETCH", 1),
        ("JOIN_GROUP", 0),
        ("CREATE_TOPICS", 2),
        ("OFFSET_FOR_LEADER_EPOCH", 2),
        ("DESCRIBE_CONFIGS", 1),
    ] {
        for version in 0..6 {
            let removed = entry(&text(api, version, "c", "{},response:{}")).removed;
            assert_eq!(removed.is_some(), version < oldest, "{api} v{version}");
        }
    }
}

#[test]
fn damaged_lines_never_panic() {
    let mut random = StdRng::seed_from_u64(896);
    let samples = samples();
    let mut logs = BrokerLogs::default();
    let mut understood = 0;
    for _ in 0..20_000 {
        let mut line = samples[random.random_range(0..samples.len())].clone().into_bytes();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..line.len());
            let from = random.random_range(0..line.len());
            match random.random_range(0..3) {
                0 => line[at] = random.random(),
                1 => line.truncate(at + 1),
                _ => drop(line.splice(at..at, line[from..].to_vec())),
            }
        }
        understood += logs.add(&[&line[..], b"\n"].concat()[..]).unwrap();
    }
    assert!(understood > 1_000 && logs.broken_lines > 1_000);
}
