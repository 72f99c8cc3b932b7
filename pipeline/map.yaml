description: >
  A map of the sky in kelvin: fresh gains, interference removed, then one deconvolved map with its catalogue.
  As it stands it takes five seconds of IE613, spread over a day (add --download the first time). For your own
  day, name its folder after the recipe and add --station NAME.
inputs: ../data_manifest.yaml
output: ../results/map
settings:
  dataset: ie613
stages:
  - calibrate
  - subtract
  - map
