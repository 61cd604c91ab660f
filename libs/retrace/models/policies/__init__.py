"""Policies that head for one subgoal picture. Each file is an architecture, with a `Policy`."""
