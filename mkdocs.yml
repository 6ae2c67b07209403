site_name: sparselap
site_description: The Laplacian of any JAX function in one forward pass
strict: true
validation:
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start: index.md
  - Tutorial:
      - tutorial/local-energies.md
      - tutorial/monte-carlo.md
  - How-to guides:
      - how-to/from-folx.md
      - how-to/other-packages.md
      - how-to/tuning.md
      - how-to/memory.md
      - how-to/devices.md
      - how-to/kernels.md
      - how-to/pde.md
      - how-to/sparse-matrices.md
      - how-to/graphs.md
      - how-to/custom-rules.md
      - how-to/jax-releases.md
  - Reference:
      - reference/options.md
      - reference/api.md
      - reference/coverage.md
      - reference/kernels.md
      - reference/performance.md
      - reference/jax-versions.md
      - reference/stored-files.md
      - reference/testing.md
  - Design: design.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
