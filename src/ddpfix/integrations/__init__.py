"""What ddpfix knows about other frameworks."""
