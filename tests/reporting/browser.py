"""Drives headless Chromium through its debugging pipe, which needs no port and no library."""

import base64
import contextlib
import json
import os
import subprocess

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
]


@contextlib.contextmanager
def open_tab(chromium, profile):
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", chromium, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    def __init__(self, process):
        self._process, self._session, self._calls, self._unread = process, {}, 0, b""
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._read()).get("id") != self._calls:
            pass
        return reply["result"]

    def open(self, path, width=1160):
        self.events.clear()
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._read()

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return reply["result"]["value"]

    def screenshot(self):
        page = self.call("Page.getLayoutMetrics")["cssContentSize"] | {"scale": 1}
        reply = self.call("Page.captureScreenshot", clip=page, captureBeyondViewport=True)
        return base64.b64decode(reply["data"])

    def _read(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium exited"
            self._unread += chunk
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message
