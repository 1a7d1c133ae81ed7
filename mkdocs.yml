site_name: rec
site_dir: build/site
# The pages then work when opened as files, and fetch nothing.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false

plugins:
  - search
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [core/src]
          options:
            # The source is parsed and never imported, so that a build does not load torch.
            allow_inspection: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tutorials:
      - install.md
      - tutorial.md
      - recommender-tutorial.md
      - migrating-tutorial.md
  - Guides:
      - daily.md
      - cold-start.md
      - scaling-out.md
      - writing-a-plugin.md
  - "Reference: jobs and data":
      - jobs.md
      - init.md
      - notebooks.md
      - data.md
      - kafka.md
      - maxcompute.md
      - lakehouse.md
      - logs.md
  - "Reference: features":
      - features.md
      - feature-tables.md
      - feature-engine.md
  - "Reference: models":
      - models.md
      - hstu.md
      - retrieval.md
      - retrieval-models.md
      - tdm.md
      - semantic-ids.md
      - recommender.md
  - "Reference: training":
      - training.md
      - checkpoints.md
      - online.md
      - scaling.md
      - tuning.md
      - performance.md
  - "Reference: judging and serving":
      - metrics.md
      - report.md
      - comparing.md
      - drift.md
      - exports.md
      - recommend.md
      - serving.md
  - "Reference: TorchEasyRec":
      - migrating.md
      - fg.md
  - "Reference: contracts":
      - plugins.md
      - contracts/model.md
      - contracts/retrieval-model.md
      - contracts/encoder.md
      - contracts/loss.md
      - contracts/metric.md
      - contracts/optimizer.md
      - contracts/sampler.md
      - contracts/feature.md
      - contracts/hooks.md
      - tasks.md
      - reading.md
      - architecture.md
      - stability.md
  - "Reference: commands, options and API":
      - reference/commands.md
      - reference/job.md
      - reference/readers.md
      - reference/writers.md
      - reference/features.md
      - reference/fg_engines.md
      - reference/models.md
      - reference/tasks.md
      - reference/encoders.md
      - reference/losses.md
      - reference/samplers.md
      - reference/metrics.md
      - reference/optimizers.md
      - reference/schedulers.md
      - reference/api.md
      - reference/api-nn.md
      - reference/api-task.md
      - reference/api-testing.md
