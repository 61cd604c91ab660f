"""What runs on a robot round the Navigator: the safety gate, the driver and the run log."""
