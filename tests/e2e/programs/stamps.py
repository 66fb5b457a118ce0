"""Times round trips to an echo server with SO_TIMESTAMPING: stamps.py tcp|udp ADDRESS PORT FLAGS ROUNDS.

Prints a line of JSON for each, with times in nanoseconds. It sleeps until a stamp of the send has come.
"""

import json
import select
import socket
import struct
import sys
import time

SO_TIMESTAMPING = 37
protocol, address, port, flags, rounds = sys.argv[1:]


def receive(flags):
    data, control, _, _ = sock.recvmsg(2000, 512, flags)
    found = {"len": len(data)}
    for level, kind, value in control:
        if level == socket.SOL_SOCKET:
            words = struct.unpack("6q", value)
            found["software"], _, found["hardware"] = (
                s * 10**9 + n for s, n in zip(words[::2], words[1::2])
            )
        else:
            found["id"] = struct.unpack_from("I", value, 12)[0]
    return found


family = socket.AF_INET6 if ":" in address else socket.AF_INET
sock = socket.socket(
    family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
)
sock.connect((address, int(port)))
sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, int(flags))
errors = select.poll()
errors.register(sock, 0)
for _ in range(int(rounds)):
    start = time.time_ns()
    sock.send(b"0123456789")
    errors.poll()
    received = receive(0)
    sent = []
    while errors.poll(0):
        sent.append(receive(socket.MSG_ERRQUEUE))
    print(
        json.dumps(
            {"start": start, "sent": sent, "received": received, "end": time.time_ns()}
        )
    )
