"""The sweep loop, and what feeds it: samplers and the planner."""
