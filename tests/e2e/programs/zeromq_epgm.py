"""ZeroMQ over PGM in UDP: `publish ENDPOINT` until the input ends, or `subscribe ENDPOINT COUNT`."""

import itertools
import select
import sys

import zmq

role, endpoint = sys.argv[1:3]
socket = zmq.Context().socket(zmq.PUB if role == "publish" else zmq.SUB)
socket.setsockopt(zmq.RATE, 100_000)
socket.setsockopt(zmq.LINGER, 0)
socket.connect(endpoint)
if role == "publish":
    for number in itertools.count():
        socket.send(b"%1000d" % number)
        if select.select([sys.stdin], [], [], 0.001)[0]:
            break
else:
    socket.subscribe(b"")
    numbers = [int(socket.recv()) for _ in range(int(sys.argv[3]))]
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers))), numbers
