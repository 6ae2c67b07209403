"""The former name of `activity.py`."""

from sparselap.interpreter.activity import may_be_singular as may_be_singular
