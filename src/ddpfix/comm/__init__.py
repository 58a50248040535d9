"""Process groups, the host channel and collectives. Knows no model."""
