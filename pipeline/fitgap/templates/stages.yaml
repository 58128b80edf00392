# The pipeline. What it trains is set in params.yaml; this file seldom needs an edit.
stages:
  source:
    desc: Check params.yaml, and fingerprint the data source and each stage's code
    cmd: fitgap stage source
    always_changed: true
    outs:
      - data/fingerprints

  download:
    desc: Fetch or read the source, and decode it once
    cmd: fitgap stage download
    deps:
      - data/fingerprints/download.json
    outs:
      - data/decoded

  split:
    desc: Assign each image to train, validation or test
    cmd: fitgap stage split
    deps:
      - data/fingerprints/split.json
      - data/decoded
    outs:
      - data/split

  train:
    foreach: ${studies}
    do:
      desc: Train one study's trials
      cmd: fitgap stage train --study ${key}
      deps:
        - data/fingerprints/train-${key}.json
        - data/decoded
        - data/split
      params:
        - studies.${key}
      outs:
        - models/${key}

  report:
    desc: Select, compute the statistics, and draw
    cmd: fitgap stage report
    deps:
      - data/fingerprints/report.json
      - data/decoded
      - data/split
      - models
    params:
      - studies
    outs:
      - reports:
          cache: false

  track:
    desc: Make MLflow agree with the files
    cmd: fitgap stage track
    always_changed: true
    deps:
      - reports

metrics:
  - reports/metrics.json

plots:
  - reports/figures/overview.svg
  - Test against train error:
      template: scatter
      x: train_error
      y:
        reports/trials.csv: test_error
