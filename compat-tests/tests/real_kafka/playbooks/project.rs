//! A whole project: ten teams leave Kafka 2.1 in their own order, while all the others work on.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_client::{Cluster, CommittedOffset, Isolation, NewTopic};
use ferry_compat_tests::{
    Client, Ferry, KAFKA_2_1, KAFKA_4_4, Kafka, Output, Scratch, Writer, eventually,
};
use ferry_wire::batch::batches;
use ferry_wire::{Offset, TopicPartition};
use futures::future::try_join_all;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{events, migrate, spawn};

const TEAMS: usize = 10;
const TOPICS_OF_A_TEAM: usize = 30;
const TOPICS_OF_A_GROUP: usize = 3;
/// It writes in transactions, so its records get other offsets on the way back.
const WAVERING_TEAM: usize = 4;
/// Keeps the traffic light enough for a small machine. Nothing depends on it.
const PACE: Duration = Duration::from_millis(700);
const QUESTIONS: [&str; 3] = ["Begin this wave?", "Are they stopped?", "Are they running?"];

/// A team's applications. Each round writes its number to every topic, and the groups trail behind.
struct Team {
    number: usize,
    rounds: usize,
    /// What the groups have read, by topic.
    read: BTreeMap<String, Vec<String>>,
}

impl Team {
    fn places(&self) -> Vec<TopicPartition> {
        let name = |topic| format!("team{}-topic{topic}", self.number);
        (0..TOPICS_OF_A_TEAM).map(|topic| TopicPartition::new(name(topic), 0)).collect()
    }

    async fn write(&mut self, writer: &Writer) -> Result<()> {
        let places = self.places();
        try_join_all(places.iter().map(|it| writer.write(it, [self.rounds.to_string()]))).await?;
        self.rounds += 1;
        Ok(())
    }

    /// Each group goes on from where the cluster says that it stands.
    async fn read(&mut self, cluster: &Cluster) -> Result<()> {
        for (index, places) in self.places().chunks(TOPICS_OF_A_GROUP).enumerate() {
            let group = format!("team{}-group{index}", self.number);
            let committed = cluster.committed_offsets(std::slice::from_ref(&group)).await.all()?;
            let mut positions = BTreeMap::new();
            for place in places {
                let mut offset = committed[&group].get(place).map_or(Offset(0), |it| it.offset);
                let fetched =
                    cluster.fetch(place, offset, 1 << 20, Isolation::ReadCommitted).await?;
                for batch in batches(&fetched.records) {
                    let batch = batch?;
                    for record in &batch.records(usize::MAX)? {
                        let record = record?;
                        if record.offset >= offset && !batch.is_control() {
                            let value =
                                String::from_utf8(record.value.context("no value")?.into())?;
                            self.read.entry(place.topic.to_string()).or_default().push(value);
                        }
                    }
                    offset = batch.next_offset();
                }
                let position =
                    CommittedOffset { offset, leader_epoch: None, metadata: String::new() };
                positions.insert(place.clone(), position);
            }
            cluster.commit_offsets(&group, &positions).await?;
        }
        Ok(())
    }

    /// Returns once it has done two rounds on this cluster.
    async fn start(mut self, client: &Client) -> Result<Running> {
        let (cluster, writer) =
            (client.cluster()?, client.writer(&[("enable.idempotence", "true")])?);
        let mut transactor = None;
        if self.number == WAVERING_TEAM {
            transactor = Some(client.transactor("wavering").await?);
        }
        let ((stop, mut stopped), (tell, mut rounds)) = (watch::channel(()), watch::channel(0));
        let task = tokio::spawn(async move {
            loop {
                self.read(&cluster).await?;
                if let Some(transactor) = &transactor {
                    transactor.begin()?;
                    self.write(transactor).await?;
                    transactor.commit().await?;
                } else {
                    self.write(&writer).await?;
                }
                tell.send_modify(|rounds| *rounds += 1);
                if tokio::time::timeout(PACE, stopped.changed()).await.is_ok() {
                    return Ok(self);
                }
            }
        });
        // If the task has failed, stopping it tells why.
        drop(rounds.wait_for(|rounds| *rounds >= 2).await);
        Ok(Running { stop, task })
    }
}

struct Running {
    stop: watch::Sender<()>,
    task: JoinHandle<Result<Team>>,
}

impl Running {
    async fn stop(self) -> Result<Team> {
        drop(self.stop);
        self.task.await?
    }
}

/// The shipped playbook, with a wave for each team.
fn playbook(source: &str, destination: &str) -> Result<String> {
    let shipped = include_str!("../../../../playbooks/waves.yaml");
    let wave = |team| {
        format!("  - wave: {{name: team{team}, topics: ['team{team}-.*'], steps: *cutover}}\n")
    };
    let (head, tail) = shipped.split_once("  - wave:\n      name: rest").context("no last wave")?;
    let head = head.replace("name: orders", "name: team0").replace("orders.*", "team0-.*");
    let head = head.replace("${SOURCE}", source).replace("${DESTINATION}", destination);
    let end = &tail[tail.find("\n  - ").context("no last step")? + 1..];
    Ok(head + &String::from_iter((1..TEAMS).map(wave)) + end)
}

/// One team's cutover, signed off from another terminal.
async fn cut_over(folder: &Scratch, number: usize, team: Running, new: &Client) -> Result<Running> {
    let wave = format!("team{number}");
    let mut run = spawn(folder, &["run", "p.yaml", "--wave", &wave], &[])?;
    let mut asks = async |question: &str| {
        let has_asked = eventually(question, async || {
            let (is_running, has_asked) = (run.is_running()?, run.stderr().contains(question));
            ensure!(has_asked || !is_running);
            Ok(has_asked)
        });
        ensure!(has_asked.await?, "the run ended before {question:?}:\n{}", run.stderr());
        Ok(())
    };
    let approve =
        async || migrate(folder, &["approve", "p.yaml", "--wave", &wave]).await?.success();
    asks(QUESTIONS[0]).await?;
    approve().await?;
    asks(QUESTIONS[1]).await?;
    let team = team.stop().await?;
    approve().await?;
    asks(QUESTIONS[2]).await?;
    let team = team.start(new).await?;
    approve().await?;
    assert_clean(&run.wait().await?.success()?);
    Ok(team)
}

#[track_caller]
fn assert_clean(output: &Output) {
    let account = &events(output, "summary")[0]["account"];
    assert_eq!([&account["open"], &account["accepted"]], [0, 0], "{}", output.stderr);
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_teams_move_out_of_order_and_one_goes_back_and_forth() -> Result<()> {
    let open = ("allow.everyone.if.no.acl.found", "true");
    let kafka = Kafka::builder(KAFKA_2_1)
        .set_all(&[("authorizer.class.name", KAFKA_2_1.authorizer()), open]);
    let settings = [("authorizer.class.name", KAFKA_4_4.authorizer()), open];
    let (kafka, ferry) = tokio::try_join!(kafka.start(), Ferry::start_with(&settings))?;
    let (old, new, folder) = (kafka.client(), ferry.client(), Scratch::new()?);
    folder.write("p.yaml", playbook(&kafka.bootstrap(), &ferry.bootstrap())?)?;
    let teams =
        Vec::from_iter((0..TEAMS).map(|number| Team { number, rounds: 0, read: BTreeMap::new() }));
    let topics = teams.iter().flat_map(Team::places).map(|it| NewTopic::new(&*it.topic, 1, 1));
    old.cluster()?.create_topics(&Vec::from_iter(topics)).await?;
    let started = try_join_all(teams.into_iter().map(|team| team.start(&old))).await?;
    let mut teams: BTreeMap<_, _> = started.into_iter().enumerate().collect();

    let move_at_once = async |teams: &mut BTreeMap<usize, Running>, numbers: &[usize]| {
        let moving = numbers.iter().filter_map(|number| teams.remove_entry(number));
        let moving =
            Vec::from_iter(moving.map(|(number, team)| cut_over(&folder, number, team, &new)));
        teams.extend(numbers.iter().copied().zip(try_join_all(moving).await?));
        anyhow::Ok(())
    };
    move_at_once(&mut teams, &[7, WAVERING_TEAM]).await?;

    let (wave, team) =
        (format!("team{WAVERING_TEAM}"), teams.remove(&WAVERING_TEAM).context("no team")?);
    let back = async {
        let team = team.stop().await?;
        assert_clean(
            &migrate(&folder, &["rollback", "p.yaml", "--wave", &wave, "--yes"])
                .await?
                .success()?,
        );
        team.start(&old).await
    };
    let (team, ()) = tokio::try_join!(back, move_at_once(&mut teams, &[9, 0]))?;
    teams.insert(WAVERING_TEAM, team);
    move_at_once(&mut teams, &[2, 8, 5]).await?;
    move_at_once(&mut teams, &[6, WAVERING_TEAM, 1, 3]).await?;

    assert_clean(&migrate(&folder, &["run", "p.yaml"]).await?.success()?);
    let verified = migrate(&folder, &["verify", "p.yaml"]).await?.success()?;
    assert_clean(&verified);
    let count = |kind: &str| {
        let lines = events(&verified, "accounted").into_iter();
        lines.filter(|it| it["kind"] == kind && it["status"] == "moved").count()
    };
    assert_eq!([count("topic"), count("group")], [TEAMS * TOPICS_OF_A_TEAM; 2]);

    // Each group has read every round once and in order, whichever cluster it was written to.
    for mut team in try_join_all(teams.into_values().map(Running::stop)).await? {
        let expected = Vec::from_iter((0..team.rounds).map(|round| round.to_string()));
        eventually("the last round to be read", async || {
            team.read(&new.cluster()?).await?;
            ensure!(team.read.values().all(|values| values.last() == expected.last()));
            Ok(())
        })
        .await?;
        for place in team.places() {
            assert_eq!(team.read[&*place.topic], expected, "{place}");
        }
    }
    Ok(())
}
