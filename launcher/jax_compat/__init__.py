"""Every private name of JAX that the launcher uses."""
