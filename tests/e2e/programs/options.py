"""options.py ROLE HOST PORT: sockets whose options the tests look at."""

import os
import socket
import struct
import sys

NODELAY = socket.IPPROTO_TCP, socket.TCP_NODELAY
IP_MINTTL, TCP_SAVE_SYN, SO_ZEROCOPY, MSG_ZEROCOPY = 21, 27, 60, 0x4000000
ROUNDS = 10


def in_flight(connection):
    """`tcpi_unacked`."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 28)
    return struct.unpack_from("I", info, 24)[0]


def exchange(label, connection):
    """Counts the segments that leave at once. By Nagle's rule, a body waits for its header's ACK."""
    most = 1
    for _ in range(ROUNDS):
        connection.sendall(b"head")
        connection.sendall(b"body")
        most = max(most, in_flight(connection))
        connection.sendall(b"?")
        assert connection.recv(2, socket.MSG_WAITALL) == b"ok"
    print(f"{label}: reads {connection.getsockopt(*NODELAY)}, sends {most}", flush=True)


def nagle(make):
    connection = make()
    # After the hand-off, BBR's pacing would hold small segments too.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    exchange("new", connection)
    # An option that the library lacks.
    connection.setsockopt(socket.IPPROTO_IP, IP_MINTTL, 1)
    exchange("handed off", connection)
    connection = make()
    connection.setsockopt(*NODELAY, 0)
    exchange("switched off", connection)


def unsupported(address):
    for option in (
        (socket.SOL_SOCKET, socket.SO_MARK, 7),
        (socket.IPPROTO_TCP, TCP_SAVE_SYN, 1),
    ):
        socket.create_connection(address).setsockopt(*option)
    connection = socket.create_connection(address)
    connection.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    connection.send(b"x", MSG_ZEROCOPY)


role, address = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
if role == "call":
    nagle(lambda: socket.create_connection(address))
elif role == "pass-on":
    listener = socket.create_server(address)
    listener.set_inheritable(True)
    os.environ.update(WARMWIRE_TCP_NODELAY="1", LISTENER=str(listener.fileno()))
    os.execv(sys.executable, [sys.executable, sys.argv[0], "serve", *sys.argv[2:]])
elif role == "serve":
    if "LISTENER" in os.environ:
        listener = socket.socket(fileno=int(os.environ["LISTENER"]))
    else:
        listener = socket.create_server(address)
    print("listening", flush=True)
    nagle(lambda: listener.accept()[0])
else:
    unsupported(address)
