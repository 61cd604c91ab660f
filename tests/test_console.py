import json
import socket
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

import retrace
from drives import LiveRobot
from retrace import Driver, RetraceError
from retrace.robot.config import RobotConfig, metrics_key
from retrace_services.robot import console as consoles
from waiting import eventually


class Wiring:
    def wait_for_camera(self, seconds):
        pass

    def warnings(self):
        return ["<i>nothing</i> subscribes"]


@pytest.fixture
def served(drive, tmp_path, monkeypatch):
    """Opened to the network or not, it listens on loopback here."""
    site = consoles.web.TCPSite
    monkeypatch.setattr(consoles.web, "TCPSite", lambda r, _, port: site(r, "127.0.0.1", port))
    monkeypatch.setattr(consoles, "_address", lambda: "127.0.0.1")

    @contextmanager
    def serve(listen):
        with socket.create_server(("127.0.0.1", 0)) as free:
            config = RobotConfig(listen=listen, port=free.getsockname()[1])
        robot = LiveRobot(drive.frames)
        driver = Driver(robot.send, home=tmp_path)
        with consoles.console(config, driver, Wiring()), driver, robot.filming(driver.see):
            yield f"http://127.0.0.1:{config.port}", driver, robot

    return serve


def ask(url, body=None, **headers):
    request = urllib.request.Request(url, body, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_a_phone_records_a_route_drives_it_and_stops_it(served, browser, tmp_path):
    with served("network") as (url, driver, robot):
        page, asked = browser.new_page(viewport={"width": 390, "height": 780}), []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: asked.append(str(error)))
        page.goto(url)
        page.get_by_text("scan the QR code").wait_for()
        page.goto(f"{url}/#{(tmp_path / 'console-token').read_text()}")
        page.get_by_text("<i>nothing</i> subscribes").wait_for()
        assert "#" not in page.url

        page.fill("#name", "hall")
        page.click("#record")
        page.get_by_text("teaching (hall)").wait_for()
        for robot.index in range(0, 40, 3):
            seen_s = driver.seen_s
            eventually(lambda: driver.seen_s > seen_s)  # noqa: B023
        page.get_by_text("Save").click()
        page.get_by_text("saved hall").wait_for()
        assert len(retrace.Route.load(driver.route_path("hall"))) > 10

        robot.index = 0
        page.click("#go")
        page.get_by_text("following (hall)").wait_for()
        eventually(lambda: robot.is_moving() and page.evaluate("progress.value") > 0.1)
        assert page.evaluate("confidence.value > 0.5 && keyframe.naturalWidth > 0")
        page.screenshot(path=tmp_path / "console.png")
        stop = page.locator("#stop").bounding_box()
        assert (stop["width"], stop["y"] + stop["height"]) == (390, 780)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.click("#stop")
        page.get_by_text("someone pressed stop").wait_for()
        eventually(lambda: not robot.is_moving())
        assert all(each.startswith((url, "data:")) for each in asked)
    page.get_by_text("not connected").wait_for()


def test_waypoints_are_drawn_to_scale(served, browser):
    with served("loopback") as (url, *_):
        page = browser.new_page()
        page.goto(url)
        page.get_by_text("idle").wait_for()
        eventually(lambda: page.evaluate("current.live"))
        # From 0.5 m up with a 90 degree lens, a metre ahead is a quarter of the width below level.
        colours = page.evaluate("""async () => {
            const robot = {radius_m: 0.2, camera_height_m: 0.5};
            await drawLive({live: current.live, robot, hfov_deg: 90, waypoints: [[1, 0.3, 0]]});
            const at = (x) => [...live.getContext("2d").getImageData(x, 340, 1, 1).data].join();
            return [155, 165, 283, 293].map(at);
        }""")
    assert [colour == "255,159,67,255" for colour in colours] == [False, True, True, False]


def test_on_loopback_it_needs_no_token_and_refuses_other_origins(served):
    with served("loopback") as (url, driver, _):
        assert json.loads(ask(f"{url}/api/state")[1])["state"] == "idle"
        order = b'{"route": "hall"}'
        assert ask(f"{url}/api/record", order, Origin="http://other.test")[0] == 403
        assert ask(f"{url}/api/record", order, Origin="null")[0] == 403
        assert ask(f"{url}/api/state", Host="other.test:7605")[0] == 403
        assert driver.status.state == "idle"
        for body in (b"", b"[]", b'{"route": "../x"}', b'{"route": "none"}', b"[" * 4000):
            status, text = ask(f"{url}/api/go", body)
            assert (status, "error" in json.loads(text)) == (400, True)
        assert ask(f"{url}/api/go", b" " * 5000)[0] == 413
        config = RobotConfig(port=int(url.rpartition(":")[2]))
        with pytest.raises(RetraceError, match="another retrace"):
            consoles.console(config, driver, Wiring()).__enter__()


def test_on_the_network_the_metrics_key_reads_metrics_and_nothing_else(served, tmp_path):
    with served("network") as (url, *_):
        token = (tmp_path / "console-token").read_text()
        assert (tmp_path / "console-token").stat().st_mode & 0o077 == 0
        assert json.loads(ask(f"{url}/healthz")[1])["provider"].endswith("ExecutionProvider")
        assert ask(f"{url}/metrics")[0] == ask(f"{url}/api/stop", b"")[0] == 403
        assert "retrace_policy_state" in ask(f"{url}/metrics?key={metrics_key(token)}")[1]
        assert ask(f"{url}/api/state", Authorization=f"Bearer {metrics_key(token)}")[0] == 403
        assert ask(f"{url}/api/state", Authorization=f"Bearer {token}", Host="orin.local")[0] == 200
