"""The robot's base, on its velocity topic."""

import os
import threading
from typing import Any

from geometry_msgs.msg import Twist, TwistStamped

from retrace.robot.config import RobotConfig
from retrace_services.robot.ros.node import with_header


class Base:
    """Velocities out. The wrong message type moves nothing, so it takes the subscriber's."""

    def __init__(self, node: Any, config: RobotConfig) -> None:
        self._node, self._choice, self._lock = node, config.twist, threading.Lock()
        self.topic = node.resolve_topic_name(config.cmd_vel)
        self._publisher: Any = None
        self._match()
        node.create_timer(0.5, self._match)

    @property
    def fault(self) -> str:
        with self._lock:
            if self._publisher.get_subscription_count():
                return ""
            return f"nothing subscribes to {self.topic} as {self._publisher.msg_type.__name__}"

    def send(self, speed_m_s: float, yaw_rate_rad_s: float) -> None:
        message = twist = Twist()
        twist.linear.x, twist.angular.z = speed_m_s, yaw_rate_rad_s
        with self._lock:
            if self._publisher.msg_type is TwistStamped:
                message = with_header(self._node, TwistStamped(twist=twist))
            self._publisher.publish(message)

    def _match(self) -> None:
        heard = subscribed_twists(self._node, self.topic) if self._choice == "auto" else set()
        if self._publisher and (not heard or self._publisher.msg_type in heard):
            return
        usual = "plain" if os.environ.get("ROS_DISTRO") == "humble" else "stamped"
        plain = (usual if self._choice == "auto" else self._choice) == "plain"
        kind = next(iter(heard), Twist if plain else TwistStamped)
        with self._lock:
            if self._publisher:
                self._node.destroy_publisher(self._publisher)
            self._publisher = self._node.create_publisher(kind, self.topic, 1)


def subscribed_twists(node: Any, topic: str) -> set[Any]:
    names = {each.topic_type for each in node.get_subscriptions_info_by_topic(topic)}
    return {kind for kind in (Twist, TwistStamped) if f"geometry_msgs/msg/{kind.__name__}" in names}
