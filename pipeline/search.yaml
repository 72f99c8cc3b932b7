description: >
  A blind search for transients, on gains that are solved once for the whole band. The search vetoes
  interference itself, so it needs no subtract before it.
inputs: ../data_manifest.yaml
output: ../results/search
settings:
  dataset: cs501
stages:
  - calibrate
  - search:
      max_dm: 120
      longest: 32
      false_alarms: 0.02
