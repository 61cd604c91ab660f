"""`retrace repeat`, `robot` and `doctor`: the commands that run on a robot."""

import argparse
import logging
import os
import sys
import time
from contextlib import suppress

from retrace.robot.config import RobotConfig
from retrace.robot.driver import Driver
from retrace.routes.route import Route
from retrace.sim.sites import Sources
from retrace_cli.output import (
    Commands,
    Output,
    add_errand_options,
    add_record_options,
    record_values,
    table,
)


def add_commands(commands: Commands) -> None:
    repeat = commands.add_parser("repeat")
    repeat.add_argument("route", help="a route file")
    add_errand_options(repeat)
    repeat.set_defaults(run=_repeat)
    robot = commands.add_parser("robot")
    robot.set_defaults(run=_robot)
    doctor = commands.add_parser("doctor")
    doctor.add_argument("--route", help="a route file to check the lens against")
    add_record_options(doctor, Sources, "your own scenes")
    doctor.set_defaults(run=_doctor)
    for parser in (repeat, robot, doctor):
        add_record_options(parser, RobotConfig)


def _config(options: argparse.Namespace) -> RobotConfig:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    return RobotConfig(**record_values(options, RobotConfig))


def _repeat(options: argparse.Namespace) -> Output:
    from retrace_services.robot.station import station

    config, route = _config(options), Route.load(options.route)
    errand = {name: getattr(options, name) for name in ("start_frame", "goal_frame")}
    with station(config) as (driver, bridge), suppress(KeyboardInterrupt, SystemExit):
        bridge.wait_for_camera()
        name = os.path.splitext(os.path.basename(options.route))[0]
        driver.go(route, name=name, stops=0, reverse=bool(options.reverse), **errand)
        _narrate(driver, until_idle=True)
    status = driver.status
    state, reason = status.state, status.reason
    if state == "idle":
        state, reason = "stopped", "the program ended before the run began"
    values = {"state": state, "reason": reason, "log": driver.run and str(driver.run.log.path)}
    return Output(values, f"{state}: {reason}", code=int(state != "arrived"))


def _robot(options: argparse.Namespace) -> Output:
    from retrace_services.robot.station import station

    with station(_config(options)) as (driver, _), suppress(KeyboardInterrupt, SystemExit):
        _narrate(driver, until_idle=False)
    return Output({"state": driver.status.state, "reason": driver.status.reason}, "")


def _narrate(driver: Driver, *, until_idle: bool) -> None:
    told = ""
    while (status := driver.status).active or not until_idle:
        if told != (text := f"{status.state}: {status.reason}".removesuffix(": ")):
            print(told := text, file=sys.stderr)
        time.sleep(0.1)


def _doctor(options: argparse.Namespace) -> Output:
    from retrace_services.robot.doctor import examine, examine_scenes

    if (sources := Sources(**record_values(options, Sources))) != Sources():
        checks = list(examine_scenes(sources))
    else:
        route = Route.load(options.route) if options.route else None
        needs_ros = "camera" in options or bool(route)
        checks = list(examine(_config(options), route, needs_ros=needs_ros))
    marks = {True: "ok", False: "FAILED", None: "skipped"}
    lines = table((marks[check.ok], check.name, check.detail) for check in checks).splitlines()
    lines += [f"\nFix {check.name}: {check.fix}" for check in checks if check.fix and not check.ok]
    ok = all(check.ok is not False for check in checks)
    values = {"ok": ok, "checks": [check._asdict() for check in checks]}
    return Output(values, "\n".join(lines), code=int(not ok))
