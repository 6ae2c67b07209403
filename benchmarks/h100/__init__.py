"""A model of what a program costs on an H100, made without one."""
