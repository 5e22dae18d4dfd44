"""All that runs on plain torch ops, for the calls that no kernel serves."""
