"""From what a user passes to what the interpreter walks."""
