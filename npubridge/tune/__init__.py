"""The search for the best file: choices, what they build, their score, and the one loop."""
