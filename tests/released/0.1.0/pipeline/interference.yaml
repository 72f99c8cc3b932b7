description: Cleaned copies of the inputs, and a list of the interference that was removed.
inputs: ../data_manifest.yaml
output: ../results/interference
settings:
  dataset: cs501
stages:
  - subtract
