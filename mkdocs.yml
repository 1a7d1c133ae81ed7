site_name: rec
site_dir: build/site
# The pages then work when opened as files, and fetch nothing.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Start:
      - install.md
      - tutorial.md
      - init.md
      - jobs.md
      - check.md
  - Data:
      - data.md
      - csv.md
      - kafka.md
      - maxcompute.md
      - logs.md
  - Features:
      - features.md
      - feature-tables.md
      - feature-engine.md
  - Models:
      - models.md
      - retrieval.md
      - retrieval-models.md
      - samplers.md
      - recommend.md
  - Training:
      - training.md
      - optimizers.md
      - metrics.md
      - report.md
      - checkpoints.md
      - warm-starts.md
      - online.md
      - scaling.md
  - Extending:
      - plugins.md
      - reading.md
      - architecture.md
      - performance.md
  - Reference:
      - reference/job.md
      - reference/readers.md
      - reference/writers.md
      - reference/features.md
      - reference/fg_engines.md
      - reference/models.md
      - reference/encoders.md
      - reference/losses.md
      - reference/samplers.md
      - reference/metrics.md
      - reference/optimizers.md
      - reference/schedulers.md
