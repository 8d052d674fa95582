"""python server.py PORT MODE: a small server that takes half a second to start."""

import itertools
import json
import os
import random
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

port, mode = int(sys.argv[1]), sys.argv[2]
with Path(os.environ["PIDS"]).open("a") as pids:
    pids.write(f"{os.getpid()}\n")
if mode == "crash":
    sys.exit("no weights were found")
time.sleep(0.2)
print("weights loaded")
time.sleep(600 if mode == "never" else 0.3)
print("engine ready")
# Only a process that was really restored still knows this.
secret, numbers = os.urandom(8).hex(), itertools.count()
if mode == "locks":
    lock = Path(os.environ["PIDS"] + ".lock")
    lock.touch(exist_ok=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(lock.unlink()))
if mode == "forks" and os.fork() == 0:
    with Path(os.environ["PIDS"]).open("a") as pids:
        pids.write(f"{os.getpid()}\n")
    signal.pause()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = random.random() if mode == "samples" else f"{asked['prompt']} {secret}"
        self.reply(200 if self.path == "/run" else 405, {"id": next(numbers), "text": text})

    def reply(self, status, answer):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


HTTPServer(("127.0.0.1", port), Handler).serve_forever()
