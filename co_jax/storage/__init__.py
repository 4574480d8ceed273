"""Files, on a disk or at an address, written so that a kill loses nothing."""
