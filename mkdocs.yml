site_name: jaxgibbs
site_description: Gibbs measures for neural networks, in JAX.
strict: true
use_directory_urls: false  # so that the built pages also open from disk
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - Measure information:
      - command.md
      - sweeps.md
      - figures.md
      - studies.md
      - models.md
      - layers.md
      - continuous.md
      - tasks.md
      - data.md
      - streams.md
      - estimators.md
      - trust.md
      - diagnostics.md
      - checkpoints.md
      - devices.md
  - Fit a posterior:
      - predictions.md
      - curvatures.md
      - sampling.md
      - certificates.md
      - multiscale.md
      - bounds.md
  - The papers:
      - papers/verdicts.md
      - experiments.md
      - information.md
      - notation.md
  - Reference:
      - results.md
      - performance.md
      - memory.md
      - API:
          - api/information.md
          - api/flow.md
          - api/networks.md
          - api/datasets.md
          - api/plot.md
          - api/posterior.md
          - api/multiscale.md
          - api/discrete.md
          - api/gaussian.md
          - api/bounds.md
          - api/errors.md
  - contributing.md
