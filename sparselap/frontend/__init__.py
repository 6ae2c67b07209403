"""The front end checks a user's arguments, traces their function and starts the interpreter."""
