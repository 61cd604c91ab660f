"""The robot itself: the ROS 2 bridge, the console and the doctor."""
