"""This package models what a program costs on an H100, without needing one."""
