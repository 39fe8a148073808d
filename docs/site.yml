# Zensical's configuration. Paths are from the repository's root; build.py gathers the files and adds the reference.
site_name: lerobot_rl
docs_dir: pages
site_dir: html

nav:
  - Home: README.md
  - Guides:
      - docs/guides/pickle-to-policy.md
      - docs/guides/from-lerobot.md
      - docs/guides/curate.md
      - docs/guides/real-arm.md
      - docs/guides/own-robot.md
      - docs/guides/improve-a-clone.md
      - docs/guides/many-envs.md
      - docs/guides/offline-rl.md
      - docs/guides/own-agent.md
      - docs/guides/torchrl.md
  - Manual:
      - Data:
          - docs/datasets.md
          - docs/import-rules.md
          - docs/logs-and-bags.md
          - docs/labels.md
          - docs/meaning.md
          - docs/exporting.md
      - Replay:
          - docs/replay.md
          - docs/processes.md
          - docs/format.md
      - Learning:
          - docs/training.md
          - docs/agents.md
          - docs/imitation.md
          - docs/practice.md
          - docs/hil.md
          - docs/trials.md
          - docs/environments.md
          - docs/ray.md
      - Robots:
          - docs/robot.md
          - docs/any-robot.md
          - docs/console.md
          - docs/scene-check.md
          - docs/lerobot-policies.md
          - docs/emulator.md
  - Reference:
      - docs/api.md
  - Project:
      - docs/benchmarks.md
      - docs/architecture.md
      - docs/contributing.md
      - CHANGELOG.md

theme:
  font: false  # so that a page loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [docs/site.css]

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+'  # not the underscore, so that n_step is one word
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_style: google
            docstring_options: {warn_missing_types: false}  # of the keys of **options
            docstring_section_style: list
            heading_level: 1
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
