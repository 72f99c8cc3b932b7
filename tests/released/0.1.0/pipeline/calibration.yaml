description: >
  A station calibration run: raw files in, a CalTable and a health report out. As it stands it takes
  27 subbands of CS501 (add --download the first time). For your own run, name its folder after the recipe
  and add --station NAME --caltable OLD_TABLE.
inputs: ../data_manifest.yaml
output: ../results/calibration
settings:
  dataset: cs501
stages:
  - calibrate:
      average: 10
