"""HTTP, API dialects, prompt rendering, the loop detector and the command line."""
