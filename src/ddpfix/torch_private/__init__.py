"""Every private torch name that `prepare` relies on. Tests check that each still exists."""
