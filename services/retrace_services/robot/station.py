"""Everything that runs on a robot, wired together in one process."""

from collections.abc import Iterator
from contextlib import contextmanager

from retrace.robot.config import RobotConfig
from retrace.robot.driver import Driver
from retrace_services.robot.console import console
from retrace_services.robot.ros import Base, Bridge, ros_node


@contextmanager
def station(config: RobotConfig) -> Iterator[tuple[Driver, Bridge]]:
    """The order matters: ROS outlives the driver, whose last act is to send zeros through it."""
    with ros_node(config.namespace) as node:
        base = Base(node, config)
        driver = Driver(
            base.send, config.robot, config.hfov, model=config.model, log_gb=config.log_gb
        )
        bridge = Bridge(node, config, driver, base)
        # The console comes first, so that a second copy is refused before it sends anything.
        with console(config, driver, bridge), driver:
            yield driver, bridge
