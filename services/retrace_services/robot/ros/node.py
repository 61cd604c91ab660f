"""A spinning node, and what its topics share."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions

# A reliable subscriber gets nothing from a best-effort publisher, but this one hears both kinds.
BEST_EFFORT = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
EVENTS = QoSProfile(depth=20, reliability=ReliabilityPolicy.BEST_EFFORT)
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
log = logging.getLogger("retrace")


@contextmanager
def ros_node(namespace: str = "", name: str = "retrace") -> Iterator[Any]:
    """A node that spins in its own thread. Signals stay ours, so zeros can be sent after one."""
    context = rclpy.Context()
    rclpy.init(args=[], context=context, signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node(name, context=context, namespace=f"/{namespace.strip('/')}")
    executor, done = SingleThreadedExecutor(context=context), threading.Event()
    executor.add_node(node)

    def spin() -> None:
        while not done.is_set():
            try:
                executor.spin_once(0.1)
            except Exception:  # One bad message must not deafen it to the stop topic.
                log.exception("A ROS callback failed")

    (thread := threading.Thread(target=spin, daemon=True)).start()
    try:
        yield node
    finally:
        done.set()
        thread.join(2)
        node.destroy_node()
        rclpy.shutdown(context=context)


def with_header(node: Any, message: Any) -> Any:
    message.header.stamp, message.header.frame_id = node.get_clock().now().to_msg(), "base_link"
    return message
