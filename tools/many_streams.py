"""Holds 1,000 streams open, half of them never read, then sends SIGTERM. HTTP, then gRPC.

python tools/many_streams.py [--model MODEL] [--streams 1000] [--seconds 20]

Fails if memory grows by more than docs/deployment.md says, or if the server ends late.
"""

import argparse
import asyncio
import json
import resource
import signal
import socket
import sys
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc
import psutil
from google.protobuf.message_factory import GetMessageClass

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.serving import COMPLETIONS, MODEL, start_server

from truetoken.api.caikit.descriptors import NLP_SERVICE, load_pool

CACHE_MIB, KIB_PER_STREAM = 256, 256
DRAIN_S, EXIT_S = 2, 5
LENGTH = 2000
STREAM = "ServerStreamingTextGenerationTaskPredict"
SMALL_WINDOW = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
SMALL_WINDOW += [("grpc.http2.lookahead_bytes", 2048), ("grpc.use_local_subchannel_pool", 1)]


async def open_http(server, stack):
    """Returns the coroutine function that reads the rest."""
    body = {"prompt": "Once", "max_tokens": LENGTH, "ignore_eos": True, "logprobs": 5}
    content = json.dumps(body | {"stream": True})
    loop, client = asyncio.get_running_loop(), stack.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    client.setblocking(False)
    await loop.sock_connect(client, ("127.0.0.1", server.http.base_url.port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n"
    await loop.sock_sendall(client, (head + content).encode())
    assert await loop.sock_recv(client, 12) == b"HTTP/1.1 200"

    async def read():
        with suppress(ConnectionError):
            while await loop.sock_recv(client, 1 << 16):
                pass

    return read


async def open_grpc(server, stack):
    method = load_pool().FindServiceByName(NLP_SERVICE).methods_by_name[STREAM]
    lengths = {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
    request = GetMessageClass(method.input_type)(text="Once", generated_tokens=True, **lengths)
    channel = grpc.aio.insecure_channel(server.grpc_address, SMALL_WINDOW)
    call = (await stack.enter_async_context(channel)).unary_stream(f"/{NLP_SERVICE}/{STREAM}")(
        request.SerializeToString(), metadata=[("mm-model-id", server.model)]
    )
    await call.read()

    async def read():
        with suppress(grpc.RpcError):
            while await call.read() != grpc.aio.EOF:
                pass

    return read


async def hold_and_stop(server, open_stream, num_streams, seconds):
    process = psutil.Process(server.process.pid)
    server.reply(COMPLETIONS, prompt="Once", max_tokens=2)
    start = peak = process.memory_info().rss
    async with AsyncExitStack() as stack:
        reads = await asyncio.gather(*(open_stream(server, stack) for _ in range(num_streams)))
        readers = [asyncio.create_task(read()) for read in reads[::2]]
        for _ in range(5 * seconds):
            await asyncio.sleep(0.2)
            peak = max(peak, process.memory_info().rss)
        metrics = await asyncio.to_thread(server.metrics)
        process.send_signal(signal.SIGTERM)
        signalled_at = time.monotonic()
        status = await asyncio.to_thread(server.process.wait, 60)
        took_s = time.monotonic() - signalled_at
        for reader in readers:
            reader.cancel()
    added_mib, most_mib = (peak - start) >> 20, CACHE_MIB + (num_streams * KIB_PER_STREAM >> 10)
    held = metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]
    print(
        f"{open_stream.__name__.removeprefix('open_')}: {held:.0f} sequences held, "
        f"{metrics['vllm:generation_tokens_total']:.0f} tokens; memory +{added_mib} MiB "
        f"(at most {most_mib}); status {status} after {took_s:.1f} s (at most {DRAIN_S + EXIT_S})"
    )
    is_clean = status == 0 and "Traceback" not in server.log()
    return is_clean and added_mib <= most_mib and took_s <= DRAIN_S + EXIT_S


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=20)
    args = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * args.streams + 256), hard))
    flags = f"--grpc-port 0 --kv-cache-memory {CACHE_MIB}MiB --shutdown-timeout {DRAIN_S}".split()
    flags += ["--max-model-len", "2048", "--client-timeout", "600"]  # no stream may be dropped
    passed = []
    for open_stream in (open_http, open_grpc):
        with start_server(args.model, *flags) as server:
            passed += [asyncio.run(hold_and_stop(server, open_stream, args.streams, args.seconds))]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
