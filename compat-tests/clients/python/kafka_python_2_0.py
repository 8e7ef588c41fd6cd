"""Usage: kafka_python_2_0.py BOOTSTRAP TOPIC

Prints all that kafka-python 2.0 hands to an application from partition 0, as "OFFSET VALUE".
"""

import sys

from kafka import KafkaConsumer, TopicPartition

consumer = KafkaConsumer(bootstrap_servers=sys.argv[1], auto_offset_reset="earliest")
consumer.assign([TopicPartition(sys.argv[2], 0)])
for record in consumer:
    print(record.offset, record.value.decode(), flush=True)
