site_name: bayes_uq
use_directory_urls: false  # so that the built pages also open from the disk
theme:
  font: false  # nothing is loaded from elsewhere
  features: [content.code.copy, navigation.sections]
nav:
  - Start:
      - index.md
      - concepts.md
      - choosing.md
      - Moving over: migrating.md
      - limits.md
  - Answers: [scoring.md, scores.md, endpoints.md, evaluating.md, Calibration: calibration.md]
  - Posteriors:
      - decompositions.md
      - dropout.md
      - fine_tuning.md
      - fitting.md
      - variational.md
      - laplace.md
      - gaussian_processes.md
  - Applications: [ood.md, label_errors.md, active_learning.md, entities.md, clarification.md]
  - Reference: [reference.md, survey.md, files.md, models.md, Devices: devices.md]
  - Figures: [speed.md, posterior_speed.md, uci.md, experiments.md]
  - Developing: [architecture.md, Extending: extending.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
