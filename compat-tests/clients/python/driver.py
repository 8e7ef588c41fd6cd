"""Obeys the commands of tests/real_kafka/clients/driver.rs with whichever library it is given."""

import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, Protocol


class Record(NamedTuple):
    partition: int
    offset: int
    value: str


class Membership(NamedTuple):
    group: str
    topic: str
    protocol: str
    instance: str | None


# Takes an event's name and its details.
Report = Callable[[str, Iterable[object]], None]


class Consumer(Protocol):
    def poll(self) -> Record | None: ...
    def try_commit(self) -> bool: ...
    def seek(self, offset: int) -> None: ...
    def group_metadata(self) -> object: ...
    def close(self) -> None: ...


class Producer(Protocol):
    def send(self, topic: str, partition: int, values: list[str]) -> list[int]: ...
    def begin(self) -> None: ...
    def send_offset(self, topic: str, offset: int, group_metadata: object) -> None: ...
    def commit(self) -> None: ...
    def abort(self) -> None: ...


def print_event(member: str, event: str, details: Iterable[object]) -> None:
    # One write, so that the lines of two threads never mix.
    os.write(1, f"{member} {event} {' '.join(map(str, details))}\n".encode())


class Member(threading.Thread):
    def __init__(self, consumer: Consumer, report: Report) -> None:
        super().__init__()
        self.consumer = consumer
        self.report = report
        self.leaving = False

    def run(self) -> None:
        uncommitted = False
        while not self.leaving:
            if record := self.consumer.poll():
                self.report("read", [record.partition, record.value])
                uncommitted = True
            if uncommitted:
                uncommitted = not self.consumer.try_commit()
        self.report("left", [])
        self.consumer.close()

    def leave(self) -> None:
        self.leaving = True
        self.join()


class Copier(NamedTuple):
    consumer: Consumer
    producer: Producer
    source: str
    destination: str

    def copy(self, count: int, commit: bool) -> None:
        records: list[Record] = []
        while len(records) < count:
            if record := self.consumer.poll():
                records.append(record)
        self.producer.begin()
        self.producer.send(self.destination, 0, [record.value for record in records])
        self.producer.send_offset(self.source, records[-1].offset + 1, self.consumer.group_metadata())
        if commit:
            self.producer.commit()
        else:
            self.producer.abort()
            self.consumer.seek(records[0].offset)


def die(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    os._exit(1)


def main(
    new_producer: Callable[[str, str, str | None], Producer],
    new_consumer: Callable[[str, Membership, Report], Consumer],
) -> None:
    logging.basicConfig()
    threading.excepthook = die
    bootstrap, port = sys.argv[1:]
    control = socket.create_connection(("127.0.0.1", int(port)))
    producers: dict[str, Producer] = {}
    kind = "idempotent"
    members: dict[str, Member] = {}
    copier = None
    for line in control.makefile():
        answer = ""
        match line.split():
            case ["producer", chosen]:
                kind = chosen
            case ["send", topic, partition, values]:
                if kind not in producers:
                    producers[kind] = new_producer(bootstrap, kind, None)
                answer = " ".join(map(str, producers[kind].send(topic, int(partition), values.split(","))))
            case ["join", name, group, topic, protocol, instance]:
                membership = Membership(group, topic, protocol, None if instance == "-" else instance)
                report = partial(print_event, name)
                members[name] = Member(new_consumer(bootstrap, membership, report), report)
                members[name].daemon = True
                members[name].start()
            case ["leave", name]:
                members.pop(name).leave()
            case ["start-copier", group, source, destination, protocol]:
                consumer = new_consumer(bootstrap, Membership(group, source, protocol, None), lambda *_: None)
                copier = Copier(consumer, new_producer(bootstrap, "idempotent", group), source, destination)
            case ["copy", count, ending] if copier:
                copier.copy(int(count), ending == "commit")
            case _:
                raise ValueError(line)
        control.sendall(f"{answer}\n".encode())
