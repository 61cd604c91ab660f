"""Repeating: the model's runtime, the localiser, the controller and the Navigator. No torch."""
