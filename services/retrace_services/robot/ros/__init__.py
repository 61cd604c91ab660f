"""ROS 2, through rclpy: Humble and Jazzy. It only carries messages; the Driver decides."""

from retrace.errors import RetraceError

try:
    from retrace_services.robot.ros.base import Base, subscribed_twists
    from retrace_services.robot.ros.bridge import Bridge
    from retrace_services.robot.ros.camera import INFO_WAIT_S, Camera, image_topics, live_recording
    from retrace_services.robot.ros.node import ros_node
except ImportError as error:
    raise RetraceError(
        f"ROS 2 is not set up here ({error}); run `source /opt/ros/$ROS_DISTRO/setup.bash` and use "
        "that ROS's Python, or drive the robot from Python with retrace.Driver"
    ) from None


__all__ = [
    "INFO_WAIT_S",
    "Base",
    "Bridge",
    "Camera",
    "image_topics",
    "live_recording",
    "ros_node",
    "subscribed_twists",
]
