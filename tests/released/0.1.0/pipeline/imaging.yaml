description: >
  Sky imaging for a transient search: fresh gains, interference removed, then snapshots with light curves.
  The data are read once, and pass from stage to stage in memory.
inputs: ../data_manifest.yaml
output: ../results/imaging
settings:
  dataset: cs501
stages:
  - calibrate
  - subtract
  - image:
      snapshots: true
      light_curve: [Cas A, Cyg A]
