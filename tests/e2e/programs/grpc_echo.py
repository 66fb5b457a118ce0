"""grpc_echo.py serve ADDRESS | call ADDRESS CALLS: an echo service and its load, by gRPC's defaults."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

CALLERS = 4
# Large enough that gRPC reads it in pieces, guided by TCP_INQ.
LARGE = bytes(range(256)) * 4000


def serve(address):
    methods = {
        "Once": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Each": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
    }
    server = grpc.server(ThreadPoolExecutor(CALLERS))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("Echo", methods)]
    )
    server.add_insecure_port(address)
    server.start()
    print("serving", flush=True)
    server.wait_for_termination()


def load(channel, caller, calls):
    once = channel.unary_unary("/Echo/Once")
    for call in range(calls):
        request = f"{caller}:{call}".encode()
        assert once(request, timeout=60) == request
    requests = [LARGE, b"small", LARGE[1:]]
    assert (
        list(channel.stream_stream("/Echo/Each")(iter(requests), timeout=60))
        == requests
    )
    return calls


def call(address, calls):
    each = int(calls) // CALLERS
    with (
        grpc.insecure_channel(address) as channel,
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        print(
            sum(
                callers.map(lambda caller: load(channel, caller, each), range(CALLERS))
            ),
            "calls",
        )


{"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
