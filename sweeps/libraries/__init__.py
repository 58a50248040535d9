"""Models from PyPI packages, built at toy size and trained as their manuals show."""
