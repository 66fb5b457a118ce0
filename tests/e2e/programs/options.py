"""options.py ROLE HOST PORT: sockets whose options the tests look at."""

import fcntl
import socket
import struct
import sys

NODELAY = socket.IPPROTO_TCP, socket.TCP_NODELAY
SIOCOUTQNSD = 0x894B
IP_MINTTL, TCP_SAVE_SYN, SO_ZEROCOPY, MSG_ZEROCOPY = 21, 27, 60, 0x4000000
ROUNDS = 10


def unsent(connection):
    return struct.unpack("i", fcntl.ioctl(connection, SIOCOUTQNSD, bytes(4)))[0]


def exchange(label, connection):
    """Sends a header and a body in each round, and counts the bodies that Nagle holds back."""
    held = 0
    for _ in range(ROUNDS):
        connection.sendall(b"head")
        connection.sendall(b"body")
        held += unsent(connection) > 0
        assert connection.recv(2, socket.MSG_WAITALL) == b"ok"
    print(label, "reads", connection.getsockopt(*NODELAY), "holds", held > 0, flush=True)


def nagle(make):
    connection = make()
    exchange("new", connection)
    # An option that the library lacks.
    connection.setsockopt(socket.IPPROTO_IP, IP_MINTTL, 1)
    exchange("handed off", connection)
    connection = make()
    connection.setsockopt(*NODELAY, 0)
    exchange("switched off", connection)


def unsupported(address):
    for option in (socket.SOL_SOCKET, socket.SO_MARK, 7), (socket.IPPROTO_TCP, TCP_SAVE_SYN, 1):
        socket.create_connection(address).setsockopt(*option)
    connection = socket.create_connection(address)
    connection.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    connection.send(b"x", MSG_ZEROCOPY)


role, address = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
if role == "call":
    nagle(lambda: socket.create_connection(address))
elif role == "serve":
    listener = socket.create_server(address)
    print("listening", flush=True)
    nagle(lambda: listener.accept()[0])
else:
    unsupported(address)
