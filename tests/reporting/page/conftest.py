"""Real browsers, driven over WebDriver BiDi, that cannot reach any network.

A page that asks for anything outside itself, or raises an error, fails its test.
"""

import base64
import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import psutil
import pytest
from websockets.sync.client import connect

# Told of each request that the page's own policy stops before the browser makes it.
REPORT_VIOLATIONS = """() => addEventListener("securitypolicyviolation",
    event => console.error("blocked " + event.blockedURI))"""
KEYS = {"Down": "\ue015", "Home": "\ue011"}
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Browser:
    def __init__(self, connection, capabilities):
        self.connection, self.numbers, self.faults = connection, count(1), []
        self.send("session.new", capabilities={"alwaysMatch": capabilities})
        self.context = self.send("browsingContext.create", type="tab")["context"]
        events = ["log.entryAdded", "network.beforeRequestSent"]
        self.send("session.subscribe", events=events, contexts=[self.context])
        self.send("script.addPreloadScript", functionDeclaration=REPORT_VIOLATIONS)

    def send(self, method, **params):
        number = next(self.numbers)
        self.connection.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self.connection.recv(timeout=180))).get("id") != number:
            event = message.get("params", {})
            url = event.get("request", {}).get("url", "data:")
            if not url.startswith(("data:", "blob:", "file:")):
                self.faults.append(f"request for {url}")
            elif event.get("level") == "error":
                self.faults.append(event["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, path, width=1366):
        self.resize(width)
        self.send("browsingContext.navigate", context=self.context, url="about:blank")
        url = path.absolute().as_uri()
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")
        self.evaluate(TWO_FRAMES)

    def evaluate(self, expression):
        done = self.send(
            "script.evaluate",
            expression=f"Promise.resolve({expression}).then(it => JSON.stringify(it ?? null))",
            target={"context": self.context},
            awaitPromise=True,
        )
        assert done["type"] == "success", done["exceptionDetails"]["text"]
        return json.loads(done["result"]["value"])

    def wait_for(self, expression):
        deadline = time.monotonic() + 30
        while not (value := self.evaluate(expression)):
            assert time.monotonic() < deadline, f"never true: {expression}"
            time.sleep(0.05)
        return value

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)"
        )

    def boxes(self, selector):
        """Of the elements that are shown, in the window's pixels."""
        every = f"[...document.querySelectorAll({selector!r})].map(e => e.getBoundingClientRect())"
        return [box for box in self.evaluate(every) if box["height"]]

    def reveal(self, selector):
        self.evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: 'center'}})")
        return self.boxes(selector)[0]

    def resize(self, width):
        viewport = {"width": width, "height": 900}
        self.send("browsingContext.setViewport", context=self.context, viewport=viewport)
        self.evaluate(TWO_FRAMES)

    def mouse(self, *steps):
        """Each is a place to move to, "down" or "up"."""
        actions = [
            {"type": f"pointer{step.title()}", "button": 0}
            if isinstance(step, str)
            else {"type": "pointerMove", "x": round(step[0]), "y": round(step[1])}
            for step in steps
        ]
        self._perform("pointer", actions)

    def click(self, selector):
        box = self.reveal(selector)
        self.mouse((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2), "down", "up")

    def press(self, selector, key):
        self.evaluate(f"document.querySelector({selector!r}).focus()")
        self._perform("key", [{"type": kind, "value": KEYS[key]} for kind in ("keyDown", "keyUp")])

    def screenshot(self, path):
        shot = self.send(
            "browsingContext.captureScreenshot", context=self.context, origin="document"
        )
        path.write_bytes(base64.b64decode(shot["data"]))

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self.send("input.performActions", context=self.context, actions=[source])
        self.evaluate(TWO_FRAMES)


def chromium(folder, proxy_port):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--proxy-server=127.0.0.1:{proxy_port}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={folder}", "--remote-debugging-pipe"]
    options = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}
    return ["chromedriver", "--port=0"], r"successfully on port (\d+)", options


def firefox(folder, proxy_port):
    preferences = {"network.proxy.type": 1, "network.proxy.failover_direct": False}
    preferences |= {"network.proxy.allow_bypass": False, "network.dns.disabled": True}
    for scheme in ("http", "ssl"):
        preferences[f"network.proxy.{scheme}"] = "127.0.0.1"
        preferences[f"network.proxy.{scheme}_port"] = proxy_port
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in preferences.items())
    (folder / "user.js").write_text("".join(lines))
    command = ["firefox-esr", "--headless", "--profile", folder, "--remote-debugging-port=0"]
    return command, r"BiDi listening on ws://127.0.0.1:(\d+)", {}


@contextmanager
def running(launcher, folder):
    with ExitStack() as stack:
        # All traffic goes to a port that we hold and do not listen on.
        dead_end = stack.enter_context(socket.socket())
        dead_end.bind(("127.0.0.1", 0))
        command, announcement, capabilities = launcher(folder, dead_end.getsockname()[1])
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        log = folder / "log"
        process = subprocess.Popen(
            command, stdout=stack.enter_context(log.open("w")), stderr=subprocess.STDOUT
        )
        stack.callback(_stop, process)
        deadline = time.monotonic() + 120
        while not (port := re.search(announcement, log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        address = f"ws://127.0.0.1:{port[1]}/session"
        connection = connect(address, max_size=None, proxy=None, ping_interval=None)
        yield Browser(stack.enter_context(connection), capabilities)


def _stop(process):
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


@pytest.fixture(scope="module", params=[chromium, firefox])
def session(request, tmp_path_factory):
    with running(request.param, tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def browser(session):
    session.faults.clear()
    yield session
    session.evaluate(TWO_FRAMES)
    assert not session.faults
