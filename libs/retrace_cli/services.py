"""Running the services: `retrace up`, `down`, `status`, `serve` and `certs`."""

import argparse
import importlib
from pathlib import Path

from retrace_cli.output import Commands, Output, table
from retrace_rpc.settings import PORTS, Settings


def add_commands(commands: Commands) -> None:
    up = commands.add_parser("up")
    up.add_argument(
        "--engine", choices=("compose", "supervisor"), help="default: Compose if Docker runs"
    )
    up.set_defaults(run=_up)
    commands.add_parser("down").set_defaults(run=_down)
    commands.add_parser("status").set_defaults(run=_status)

    serve = commands.add_parser("serve")
    serve.add_argument("service", choices=PORTS)
    serve.set_defaults(run=_serve)

    certs = commands.add_parser("certs")
    certs.add_argument(
        "hosts", nargs="*", metavar="HOST", help="every name or address that clients dial"
    )
    certs.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    certs.set_defaults(run=_certs)


def _up(options: argparse.Namespace) -> Output:
    from retrace_services.stack import control as stack

    stack.up(Settings.from_environment(), options.engine)
    return _status(options)


def _down(options: argparse.Namespace) -> Output:
    from retrace_services.stack import control as stack

    stack.down(settings := Settings.from_environment())
    return Output({"home": str(settings.home)}, f"Stopped. The data is in {settings.home}")


def _status(options: argparse.Namespace) -> Output:
    from retrace_services.stack import control as stack

    settings = Settings.from_environment()
    services, links = stack.status(settings), stack.dashboards(settings)
    rows = [(s.name, s.address, "healthy" if s.healthy else "DOWN", s.pid or "") for s in services]
    lines = [table(rows), "", *(f"{title} dashboard: {link}" for title, link in links.items())]
    values = {
        "services": [service._asdict() for service in services],
        "prometheus_url": stack.prometheus_url(settings),
        "dashboards": links,
    }
    return Output(values, "\n".join(lines))


def _serve(options: argparse.Namespace) -> Output:
    from retrace_rpc.server import start_logging

    start_logging()
    module = "trainer.service" if options.service == "trainer" else options.service
    importlib.import_module(f"retrace_services.{module}").serve(Settings.from_environment())
    return Output({}, "")


def _certs(options: argparse.Namespace) -> Output:
    from retrace_rpc.tls import make_certificates

    make_certificates(options.out, options.hosts)
    text = f"Wrote {options.out}. Copy it to each machine, and set RETRACE_TLS_DIR to it there."
    return Output({"folder": str(options.out)}, text)
