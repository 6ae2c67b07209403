"""Where `import folx.experimental` lands once the name is changed."""

from sparselap.from_folx import pointer

raise ImportError(pointer("experimental"))
