"""Usage: librdkafka.py BOOTSTRAP CONTROL_PORT"""

import sys
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

import driver

CLASSIC = {"session.timeout.ms": 300_000, "heartbeat.interval.ms": 200}
PROTOCOLS: dict[str, dict[str, Any]] = {
    "eager": {**CLASSIC, "partition.assignment.strategy": "range"},
    "cooperative": {**CLASSIC, "partition.assignment.strategy": "cooperative-sticky"},
    "consumer": {"group.protocol": "consumer"},
}
KINDS: dict[str, dict[str, Any]] = {
    "idempotent": {"enable.idempotence": True},
    "default": {},
    "acks1": {"acks": 1, "retries": 0},
    "acks0": {"acks": 0, "retries": 0},
}


def to_record(message: Message) -> driver.Record:
    if error := message.error():
        raise KafkaException(error)
    partition, offset, value = message.partition(), message.offset(), message.value()
    assert partition is not None and offset is not None and value is not None
    return driver.Record(partition, offset, value.decode())


class Consumer:
    def __init__(self, bootstrap: str, membership: driver.Membership, report: driver.Report) -> None:
        self.topic = membership.topic
        self.client = confluent_kafka.Consumer(
            {
                "bootstrap.servers": bootstrap,
                "group.id": membership.group,
                "group.instance.id": membership.instance,
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": 100,
                **PROTOCOLS[membership.protocol],
            }
        )
        self.client.subscribe(
            [self.topic],
            on_assign=lambda _, assigned: report("assigned", [each.partition for each in assigned]),
            on_revoke=lambda _, revoked: report("revoked", [each.partition for each in revoked]),
        )

    def poll(self) -> driver.Record | None:
        message = self.client.poll(0.05)
        return None if message is None else to_record(message)

    def try_commit(self) -> bool:
        try:
            self.client.commit(asynchronous=False)
        except KafkaException as error:
            print("will commit again:", error, file=sys.stderr)
            return False
        return True

    def seek(self, offset: int) -> None:
        self.client.seek(TopicPartition(self.topic, 0, offset))

    def group_metadata(self) -> object:
        return self.client.consumer_group_metadata()

    def close(self) -> None:
        self.client.close()


class Producer:
    def __init__(self, bootstrap: str, kind: str, transactional_id: str | None) -> None:
        self.client = confluent_kafka.Producer(
            {"bootstrap.servers": bootstrap, "transactional.id": transactional_id, **KINDS[kind]}
        )
        if transactional_id:
            self.client.init_transactions()

    def send(self, topic: str, partition: int, values: list[str]) -> list[int]:
        offsets: list[int] = []

        def delivered(error: KafkaError | None, message: Message) -> None:
            if error:
                raise KafkaException(error)
            offset = message.offset()
            offsets.append(-1 if offset is None else offset)

        for value in values:
            self.client.produce(topic, value.encode(), partition=partition, on_delivery=delivered)
        self.client.flush()
        return offsets

    def begin(self) -> None:
        self.client.begin_transaction()

    def send_offset(self, topic: str, offset: int, group_metadata: object) -> None:
        self.client.send_offsets_to_transaction([TopicPartition(topic, 0, offset)], group_metadata)

    def commit(self) -> None:
        self.client.commit_transaction()

    def abort(self) -> None:
        self.client.abort_transaction()


if __name__ == "__main__":
    driver.main(Producer, Consumer)
