"""Drives Chromium over the pipes of its DevTools protocol, with no port and no network."""

import base64
import json
import os
import subprocess
import tempfile
from pathlib import Path

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-background-networking",
    "--disable-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PROBLEMS = (
    "Runtime.exceptionThrown",
    "Runtime.consoleAPICalled",
    "Log.entryAdded",
    "Page.javascriptDialogOpening",
)


class Browser:
    def __init__(self, width: int = 1400, height: int = 900) -> None:
        self.folder = tempfile.TemporaryDirectory()
        os.chmod(self.folder.name, 0o777)
        # Chromium reads commands on descriptor 3 and answers on 4. Its sandbox refuses root.
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null', "sh", "chromium", *FLAGS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self.folder.name,
            env={"HOME": self.folder.name, "PATH": os.defpath},
            user="nobody" if os.geteuid() == 0 else None,
        )
        self.events, self.unread, self.count, self.session = [], b"", 0, {}
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Page", "Network"):
            self.send(f"{domain}.enable")
        self.send(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def close(self) -> None:
        self.process.communicate(timeout=30)  # It ends when its pipe does.
        self.folder.cleanup()

    def receive(self) -> dict:
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium has ended"
            self.unread += chunk
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method: str, **params) -> dict:
        self.count += 1
        command = {"id": self.count, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        self.process.stdin.flush()
        while (answer := self.receive()).get("id") != self.count:
            assert answer.get("method") != "Page.javascriptDialogOpening"
        assert "result" in answer, answer
        return answer["result"]

    def open(self, html: str) -> None:
        page = Path(self.folder.name) / f"{self.count}.html"
        page.write_text(html)
        page.chmod(0o644)
        self.events.clear()
        self.send("Page.navigate", url=page.as_uri())
        self.evaluate(
            "new Promise(done => document.readyState == 'complete' ? done() : onload = done)"
        )

    def evaluate(self, expression: str):
        answer = self.send(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def click(self, selector: str, index: int = 0) -> None:
        """Clicks with the mouse, so an element that is covered or has no size is missed."""
        element = f"Array.from(document.querySelectorAll({json.dumps(selector)})).at({index})"
        self.evaluate(element + ".scrollIntoView({block: 'nearest', inline: 'nearest'})")
        box = self.evaluate(element + ".getBoundingClientRect().toJSON()")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def texts(self, selector: str) -> list[str]:
        return self.evaluate(
            f"Array.from(document.querySelectorAll({json.dumps(selector)}), e => e.textContent)"
        )

    def problems(self) -> list[dict]:
        """Whatever reached the console, and any request but that for the page."""
        requests = [e for e in self.events if e.get("method") == "Network.requestWillBeSent"]
        return [e for e in self.events if e.get("method") in PROBLEMS] + requests[1:]

    def picture(self) -> bytes:
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])
