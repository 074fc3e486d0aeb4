site_name: hyperloss
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - toc:
      permalink: true
# `make docs` is strict, so each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start here:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Examples: examples.md
      - Moving over: migrating.md
      - FAQ: faq.md
  - Hypernetworks:
      - Evaluating sets: targets.md
      - Heads: heads.md
      - Large pretrained models: factored.md
  - Training many models:
      - The Trainer: training.md
      - Sweeps and early stopping: populations.md
      - Stale weights: history.md
  - Meta-learning:
      - Gradients through training: unrolling.md
  - Pruning:
      - Masks: pruning.md
      - Results for masks: pruning-results.md
      - Scoring training examples: attribution.md
      - Making a trained model smaller: structured.md
      - Results for smaller models: structured-results.md
  - Editing a model:
      - Freezing: freezing.md
      - Resizing: resizing.md
  - How your code runs:
      - Which modules work: modules.md
      - On the CPU: native.md
      - On a GPU: devices.md
      - In several processes: distributed.md
  - Reference:
      - API: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
