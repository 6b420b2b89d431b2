"""A gRPC server (`serve PORT`) or client (`call ADDRESS`). Its messages are plain bytes."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc


def echo(request, context):
    if request == b"missing":
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
    context.set_trailing_metadata([("trailer", "yes")])
    return request


def serve(port):
    methods = {
        "One": grpc.unary_unary_rpc_method_handler(echo),
        "Many": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
    }
    handler = grpc.method_handlers_generic_handler("Echo", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def slowly():
    yield b"a"
    time.sleep(1)
    yield b"b"


def call(address):
    channel = grpc.insecure_channel(address)
    one = channel.unary_unary("/Echo/One")
    answer, done = one.with_call(bytes(300_000), timeout=20)
    trailer = dict(done.trailing_metadata())["trailer"]
    remaining = dict(done.initial_metadata())["ratelimit-remaining"]
    print(f"unary {len(answer)} trailer={trailer} remaining={remaining}")
    answers = channel.stream_stream("/Echo/Many")(slowly(), timeout=20)
    print("stream", *(answer.decode() for answer in answers))
    for request in (b"missing", b"over the limit"):
        print(one.future(request, timeout=20).code().name)


{"serve": serve, "call": call}[sys.argv[1]](sys.argv[2])
