"""The pass that finds regions in a traced walk, and gives each a kernel."""
