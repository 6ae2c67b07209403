"""Where `import folx.api` lands once the name is changed."""

from sparselap.from_folx import pointer

raise ImportError(pointer("api"))
