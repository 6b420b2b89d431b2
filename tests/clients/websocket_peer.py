"""An echo server (`serve PORT`), or a client that opens tunnels until refused (`call URL`)."""

import sys
import time

from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve


def echo(tunnel):
    for frame in tunnel:
        tunnel.send(frame)


def call(url):
    for opened in range(200):
        try:
            with connect(url, compression=None) as tunnel:
                time.sleep(1 if opened == 0 else 0)
                for frame in ("a", "b", bytes(200_000)):
                    tunnel.send(frame)
                    assert tunnel.recv(timeout=20) == frame
        except InvalidStatus as refusal:
            print(f"{opened} tunnels, then {refusal.response.status_code}")
            return


if sys.argv[1] == "serve":
    serve(echo, "127.0.0.1", int(sys.argv[2])).serve_forever()
else:
    call(sys.argv[2])
