# Build it with scripts/site, which gathers the pages.
site_name: tiled
docs_dir: !ENV TILED_SITE_PAGES
strict: true
use_directory_urls: false  # so that it can be read from a disk
theme: {name: readthedocs, highlightjs: false}  # which would come from the network
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_"]
            inherited_members: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - README.md
  - Start: [docs/choosing.md, docs/tutorial.md, docs/guides.md]
  - Programs:
      - docs/consumers.md
      - docs/feeds.md
      - docs/blocks.md
      - docs/captures.md
      - docs/handlers.md
      - docs/exec.md
      - docs/rpc.md
      - docs/segments.md
  - Hosts:
      - docs/install.md
      - docs/operations.md
      - docs/security.md
      - docs/mlx5.md
      - docs/xdp.md
      - docs/firewall.md
      - docs/routing.md
      - docs/neighbours.md
  - Reference:
      - docs/config.md
      - docs/api.md
      - docs/metrics.md
      - docs/performance.md
      - docs/protocol.md
      - docs/wire.md
      - CHANGELOG.md
  - Contributors: [CONTRIBUTING.md, docs/architecture.md, docs/testing.md]
