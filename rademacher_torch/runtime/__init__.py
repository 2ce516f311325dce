"""Runs the user's model without touching it: the replica, its step, random state, ranks and cost."""
