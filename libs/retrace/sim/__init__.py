"""The simulator: scenes, rendering, planning, motion and the oracle. Metres, z up, floor at 0."""
