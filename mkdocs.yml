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
  - Guide:
      - Transforms and options: api.md
      - Memory and precision: memory.md
      - Fused GPU kernels: kernels.md
      - Devices and hosts: devices.md
      - Operators for PDEs and SDEs: pde.md
      - Neighbour lists and graphs: graphs.md
      - Finding and fixing slow code: tuning.md
      - Custom rules: custom-rules.md
      - A Monte Carlo calculation: vmc.md
  - In your code:
      - From folx: from-folx.md
      - DeepQMC: deepqmc.md
      - JaQMC: jaqmc.md
      - NetKet: netket.md
      - FermiNet: ferminet.md
      - Flax, Equinox and Haiku: libraries.md
  - Reference:
      - API: reference.md
      - Coverage: coverage.md
      - Performance: performance.md
      - Speed across JAX releases: versions.md
  - Development:
      - Design: design.md
      - Testing: testing.md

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
