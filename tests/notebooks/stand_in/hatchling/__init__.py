"""pip would download the real build back end, and the tests have no network."""
