"""What Prometheus is told of a robot, by the policy service and by the console alike."""

from prometheus_client import Gauge

from retrace.navigation.navigator import State, Step

FRAME_AGE = Gauge("retrace_policy_frame_age_seconds", "Of the last frame, when it was taken up")
CONFIDENCE = Gauge("retrace_policy_confidence", "Of the last step")
STATE = Gauge("retrace_policy_state", "1 for the state of the last step", ["state"])
SILENCE = Gauge(
    "retrace_policy_camera_silence_seconds", "Since a run's last fresh frame; 0 with no run"
)


def observe(step: Step | None, age_s: float) -> None:
    FRAME_AGE.set(age_s)
    CONFIDENCE.set(step.confidence if step else 0)
    for state in State:
        STATE.labels(state.value).set(bool(step and state is step.state))
