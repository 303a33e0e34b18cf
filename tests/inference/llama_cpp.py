"""The real llama.cpp, as a server on the loopback interface."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


class Server:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"

    def ask(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.address + path, data, {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=600) as response:
            return json.load(response)

    def tokens(self, text, add_special=False):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def prompt(self, chat):
        """The tokens that the model gets for a chat."""
        return self.tokens(self.ask("/apply-template", messages=chat)["prompt"], add_special=True)

    def greedy(self, prompt, count, **options):
        options |= {"temperature": 0, "return_tokens": True, "cache_prompt": False}
        return self.ask("/completion", prompt=prompt, n_predict=count, **options)

    def log_probability(self, ids, token):
        """A bias makes the server write `token`, and it reports the model's own number."""
        answer = self.greedy(ids, 1, n_probs=1, logit_bias=[[token, 1000]])
        return answer["completion_probabilities"][0]["logprob"]

    def log_probabilities(self, ids, size):
        """Of the token after `ids`. The server lists them only if it writes a whole character."""
        answer = self.greedy(ids, 1, n_probs=size, grammar='root ::= "a"')
        found = {
            t["id"]: t["logprob"] for t in answer["completion_probabilities"][0]["top_logprobs"]
        }
        return np.array([found[index] for index in range(size)])


@contextmanager
def serving(model, context=256):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --offline --no-webui --threads 1 --threads-http 1 "
        f"--parallel 1 --ctx-size {context} --fit off --no-warmup --device none --cache-ram 0 "
        "--flash-attn off --cache-type-k f32 --cache-type-v f32"
    )
    log, server = model.with_suffix(".log"), Server(port)
    command = [program("llama-server"), "--model", model, *options.split()]
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as child:
        try:
            deadline, is_ready = time.monotonic() + 120, False
            while not is_ready:
                assert child.poll() is None, log.read_text(errors="replace")[-3000:]
                assert time.monotonic() < deadline
                time.sleep(0.05)
                with suppress(OSError):
                    is_ready = server.ask("/health")["status"] == "ok"
            yield server
        finally:
            child.kill()
