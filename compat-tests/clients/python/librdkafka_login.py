"""Usage: librdkafka_login.py TOKEN KEY=VALUE...

Prints the first value of the topic `t`. TOKEN is for OAUTHBEARER.
"""

import sys
import time
from typing import Any

import confluent_kafka

TOKEN_LIFE_SECONDS = 3000
PATIENCE_SECONDS = 60


def main(token: str, *pairs: str) -> None:
    settings: dict[str, Any] = dict(pair.split("=", 1) for pair in pairs)
    if settings["sasl.mechanism"] == "OAUTHBEARER":
        settings["oauth_cb"] = lambda _: (token, time.time() + TOKEN_LIFE_SECONDS)
    consumer = confluent_kafka.Consumer(settings)
    consumer.assign([confluent_kafka.TopicPartition("t", 0, confluent_kafka.OFFSET_BEGINNING)])
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        message = consumer.poll(0.1)
        if message is None:
            continue
        if message.error():
            print(message.error(), file=sys.stderr)
            continue
        print((message.value() or b"").decode())
        consumer.close()
        return
    sys.exit("librdkafka read nothing")


if __name__ == "__main__":
    main(*sys.argv[1:])
