"""Usage: kafka_python.py BOOTSTRAP CONTROL_PORT"""

import sys
from collections.abc import Iterable

import kafka
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.coordinator.assignors.range import RangePartitionAssignor
from kafka.errors import KafkaError

import driver

ASSIGNORS = {"eager": RangePartitionAssignor, "cooperative": CooperativeStickyAssignor}
KINDS: dict[str, dict[str, object]] = {
    "idempotent": {"enable_idempotence": True},
    "default": {},
    "acks1": {"enable_idempotence": False, "acks": 1, "retries": 0},
    "acks0": {"enable_idempotence": False, "acks": 0, "retries": 0},
}


class Listener(kafka.ConsumerRebalanceListener):
    def __init__(self, report: driver.Report) -> None:
        self.report = report

    def on_partitions_assigned(self, assigned: Iterable[kafka.TopicPartition]) -> None:
        self.report("assigned", [each.partition for each in assigned])

    def on_partitions_revoked(self, revoked: Iterable[kafka.TopicPartition]) -> None:
        self.report("revoked", [each.partition for each in revoked])


class Consumer:
    def __init__(self, bootstrap: str, membership: driver.Membership, report: driver.Report) -> None:
        self.topic = membership.topic
        self.client = kafka.KafkaConsumer(
            bootstrap_servers=bootstrap,
            group_id=membership.group,
            group_instance_id=membership.instance,
            partition_assignment_strategy=[ASSIGNORS[membership.protocol]],
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            isolation_level="read_committed",
            fetch_max_wait_ms=100,
            session_timeout_ms=300_000,
            heartbeat_interval_ms=200,
        )
        self.client.subscribe([self.topic], listener=Listener(report))
        # A leader that joins before it knows the topic rebalances the group when it learns of it.
        self.client.topics()

    def poll(self) -> driver.Record | None:
        # A join that ends between two short polls is sent again, which rebalances the group.
        self.client._coordinator.poll(timeout_ms=60_000)
        for [record] in self.client.poll(timeout_ms=50, max_records=1).values():
            return driver.Record(record.partition, record.offset, record.value.decode())
        return None

    def try_commit(self) -> bool:
        try:
            self.client.commit()
        except KafkaError as error:
            print("will commit again:", error, file=sys.stderr)
            return False
        return True

    def seek(self, offset: int) -> None:
        self.client.seek(kafka.TopicPartition(self.topic, 0), offset)

    def group_metadata(self) -> object:
        return self.client.group_metadata()

    def close(self) -> None:
        self.client.close()


class Producer:
    def __init__(self, bootstrap: str, kind: str, transactional_id: str | None) -> None:
        self.client = kafka.KafkaProducer(bootstrap_servers=bootstrap, transactional_id=transactional_id, **KINDS[kind])
        if transactional_id:
            self.client.init_transactions()

    def send(self, topic: str, partition: int, values: list[str]) -> list[int]:
        deliveries = [self.client.send(topic, value.encode(), partition=partition) for value in values]
        return [delivery.get().offset for delivery in deliveries]

    def begin(self) -> None:
        self.client.begin_transaction()

    def send_offset(self, topic: str, offset: int, group_metadata: object) -> None:
        offsets = {kafka.TopicPartition(topic, 0): kafka.OffsetAndMetadata(offset, "", -1)}
        self.client.send_offsets_to_transaction(offsets, group_metadata)

    def commit(self) -> None:
        self.client.commit_transaction()

    def abort(self) -> None:
        self.client.abort_transaction()


if __name__ == "__main__":
    driver.main(Producer, Consumer)
